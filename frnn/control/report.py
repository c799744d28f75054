"""report.html: one self-contained page on what each controller did."""

from collections.abc import Mapping
from typing import Any

import jinja2
import matplotlib.style
import numpy as np
import pandas as pd

from frnn.control import plots, summary
from frnn.control.environment import Environment, Seeds
from frnn.control.flights import Controller, Outcomes, trace
from frnn.control.folder import ControlFolder, as_yaml
from frnn.control.settings import ControlConfig
from frnn.evaluate.style import inline_svg
from frnn.plant import CAUSES
from frnn.primitives import wording
from frnn.primitives.files import write_text


def write_report(
    folder: ControlFolder,
    config: ControlConfig,
    metrics: Mapping[str, Any],
    environment: Environment,
    controllers: Mapping[str, Controller],
    outcomes: Mapping[str, Outcomes],
) -> None:
    system, examples = environment.system, _examples(outcomes)
    assert system.lookout
    predictor, keys = (
        system.lookout.predictor,
        Seeds.TEST.keys(config.seed, np.array([*examples.values()])),
    )
    traces = {name: trace(environment, each, keys) for name, each in controllers.items()}
    # A user's matplotlibrc may ask for LaTeX, a dark theme or images in separate files.
    with matplotlib.style.context("default"):
        page = _template().render(
            config=config,
            metrics=metrics,
            summary=summary,
            delay=system.period * environment.delay,
            model=predictor.design.model.type,
            configuration=as_yaml(config),
            trade_off=plots.trade_off_figure(metrics),
            learning=plots.learning_figure(pd.read_csv(folder.history)),
            examples=[
                (title, shot, plots.shot_figure(traces, row, system.period, predictor.threshold))
                for row, (title, shot) in enumerate(examples.items())
            ],
        )
    write_text(folder.report, page)


def _examples(outcomes: Mapping[str, Outcomes]) -> dict[str, int]:
    """The first test shot of each kind, so that none is chosen for its looks."""
    alone, steered = outcomes["none"].cause, outcomes["policy"].cause
    kinds = {f"Saved: {CAUSES[k]}": (alone == k) & (steered == 0) for k in range(1, len(CAUSES))}
    kinds["Disrupted under the policy"] = steered > 0
    kinds["Clean without help"] = alone == 0
    return {title: int(shots.argmax()) for title, shots in kinds.items() if shots.any()}


def _template() -> jinja2.Template:
    """The head and the stylesheet are those of a run's report."""
    folders = [
        jinja2.PackageLoader(package, "page") for package in ("frnn.control", "frnn.evaluate")
    ]
    pages = jinja2.Environment(
        loader=jinja2.ChoiceLoader(folders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update(
        percent=wording.percent, ms=wording.milliseconds, counted=wording.counted, svg=inline_svg
    )
    return pages.get_template("control.html")
