"""A run's report: one self-contained web page on how well its predictor warns."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import matplotlib.style

from frnn.evaluate import plots
from frnn.evaluate.alarms import AlarmSettings, Outcome, ShotOutcome, outcomes, steps_ahead
from frnn.evaluate.curves import GOAL_FPR, GOAL_TPR, roc
from frnn.evaluate.drift.plot import drift_figure
from frnn.evaluate.drift.wording import move_table
from frnn.evaluate.intervals import paired_difference
from frnn.evaluate.metrics import calibration, headline, shot_metrics
from frnn.evaluate.rules import UNARMED, describe_rule
from frnn.evaluate.shot_plot import all_fit, shot_figure
from frnn.evaluate.style import inline_svg
from frnn.evaluate.verdicts import reliance, verdicts
from frnn.primitives.errors import errors_named
from frnn.primitives.files import write_text
from frnn.primitives.formatting import counted, milliseconds, percent
from frnn.primitives.shot import ScoredShot, Shot, ShotId, Signal


@dataclass(frozen=True)
class Report:
    title: str
    alarm: AlarmSettings
    threshold: float
    splits: Mapping[str, Sequence[ScoredShot]]
    """The page leads with the last split. The threshold was tuned on the one named validation."""
    signals: Sequence[Signal]
    read_shot: Callable[[ShotId], Shot] | None
    """This is called for the few example shots only. Without it there are none."""
    history: Sequence[Mapping[str, float]]
    """A row for each epoch. It is empty for a predictor that has no epochs."""
    best_epoch: int | None
    simulated: bool
    cautions: Sequence[str]
    """What a reader must know before relying on the result."""
    facts: Mapping[str, str]
    """How the run was made."""
    configuration: str
    """The configuration as YAML."""
    horizon: float | None = None
    """If set, a score is the probability of a disruption within this many seconds."""
    others: Mapping[str, Sequence[ScoredShot]] = field(default_factory=dict)
    """Other predictors' scores on the last split's shots, by name."""
    baseline: Mapping[str, Any] | None = None
    """The comparison with trees, as metrics.json records it."""
    choices: Sequence[tuple[str, str]] = ()
    """What the preset chose, in groups of `key=value` words, and the reason for each group."""
    cross_fitted: bool = False
    """Whether the validation scores are out-of-fold scores of the training shots."""
    importance: Mapping[str, Any] | None = None
    """Which signals matter, as metrics.json records it."""
    drift: Mapping[str, Any] | None = None
    """How new shots have moved from training, as `drift_json` gives it."""
    provenance: str = ""
    measured: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The `shot_metrics` of any splits for which they have been computed already."""


class Failure(NamedTuple):
    """A disruption that was not warned of, or a false alarm."""

    result: ShotOutcome
    peak: float | None
    """The highest score at which an alarm would count, or None if there is no such time step."""
    end: float
    """The time of the shot's last step, in seconds."""
    run: str = ""


# A user's matplotlibrc may ask for LaTeX, a dark theme or images in separate files.
@matplotlib.style.context("default")
def write_report(path: Path, report: Report) -> None:
    """Write the page. The same report always gives the same bytes."""
    threshold, alarm, horizon = report.threshold, report.alarm, report.horizon
    splits = list(report.splits.items())[::-1]
    split, shots = splits[0]
    by_split, others = {}, {}
    for name, scored in report.splits.items():
        with errors_named(f"{name} shots"):
            by_split[name] = report.measured.get(name) or shot_metrics(scored, threshold, alarm)
    for name, other in report.others.items():
        with errors_named(f"this run against {name}"):
            difference = paired_difference([shots], [other], alarm)
        others[name] = {"curve": roc(other, alarm), "difference": difference}
    results = outcomes(shots, threshold, alarm)
    names = {name: name for name in by_split}
    if report.cross_fitted:
        names["validation"] = "out-of-fold"
    predictors = {"this run": shots, **report.others}
    disrupts = by_split[split]["disruptive"]
    calibrated = calibration(shots, horizon) if horizon else {}
    contents = {
        "report": report,
        "alarm": alarm,
        "split": names[split],
        "is_tuning_split": split == "validation",
        "split_names": [names[name] for name in by_split],
        "metrics": by_split[split],
        "by_split": by_split,
        "headline": headline(by_split[split], alarm),
        "verdicts": verdicts({**by_split, "baseline": report.baseline}, alarm),
        "outcomes": list(Outcome),
        "by_cause": _count_outcomes((r.label.cause, r) for r in results if r.label.disruptive),
        "by_machine": _count_outcomes((r.id.machine, r) for r in results),
        "failures": {names[name]: failures(own, threshold, alarm) for name, own in splits},
        "reliance": reliance,
        "goal": {"tpr": GOAL_TPR, "fpr": GOAL_FPR},
        "rule": describe_rule(alarm, report.signals),
        "others": others,
        "comparison_figure": plots.comparison_figure(predictors, alarm) if others else None,
        "warning_area_figure": disrupts and plots.warning_area_figure(predictors),
        "calibration": calibrated,
        "reliability_figure": plots.calibration_figure(calibrated, horizon) if horizon else None,
        "roc_figure": disrupts and plots.roc_figure(shots, threshold, alarm),
        "warning_figure": disrupts and plots.warning_figure(shots, threshold, alarm),
        "learning_figures": {
            name: draw(report.history, report.best_epoch)
            for name, draw in (("Loss", plots.loss_figure), ("Areas", plots.area_figure))
            if report.history
        },
        "examples": [
            (result, shot_figure(report.read_shot(shot.id), shot, report.signals, threshold, alarm))
            for shot, result in typical_shots(shots, threshold, alarm)
            if report.read_shot
        ],
        "all_signals_shown": all_fit(report.signals),
    }
    write_page(path, "report.html", **contents)


@matplotlib.style.context("default")
def write_page(path: Path, template: str, **contents: Any) -> None:
    """Write one of this package's pages, which may draw a figure and a table of drift."""
    drift = {"drift_figure": drift_figure, "move_table": move_table}
    write_text(path, render_page("frnn.evaluate", template, **contents, **drift))


def render_page(package: str, template: str, /, **values: Any) -> str:
    """Fill a template from a package's `page` folder. It may use this report's shared parts."""
    folders = [jinja2.PackageLoader(name, "page") for name in (package, "frnn.evaluate")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(folders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent=percent, ms=milliseconds, counted=counted, svg=inline_svg)
    return environment.get_template(template).render(values)


def failures(shots: Sequence[ScoredShot], threshold: float, alarm: AlarmSettings) -> list[Failure]:
    """Every miss, late alarm and false alarm, from the highest peak down."""
    found = []
    for shot, result in zip(shots, outcomes(shots, threshold, alarm), strict=True):
        if result.outcome in (Outcome.MISSED, Outcome.LATE, Outcome.FALSE_ALARM):
            score, disruption = shot.score, result.label.disruption
            if disruption is not None:
                score = score[: steps_ahead(shot.time, disruption, alarm.min_warning)]
            peak = float(score.max(initial=UNARMED))
            found.append(Failure(result, peak if peak > UNARMED else None, float(shot.time[-1])))
    return sorted(found, key=lambda one: (one.peak is None, -(one.peak or 0), one.result.id))


def typical_shots(
    shots: Sequence[ScoredShot], threshold: float, alarm: AlarmSettings
) -> list[tuple[ScoredShot, ShotOutcome]]:
    """The median shot of each outcome that occurs: by warning time, or else by peak score."""

    def rank(pair: tuple[ScoredShot, ShotOutcome]) -> tuple[float, ShotId]:
        shot, result = pair
        warning = result.warning_time
        return float(shot.score.max()) if warning is None else warning, shot.id

    ranked = sorted(zip(shots, outcomes(shots, threshold, alarm), strict=True), key=rank)
    groups = ([pair for pair in ranked if pair[1].outcome is outcome] for outcome in Outcome)
    return [group[(len(group) - 1) // 2] for group in groups if group]


def _count_outcomes(results: Iterable[tuple[str, ShotOutcome]]) -> dict[str, Counter[Outcome]]:
    """Count (group, result) pairs by group and outcome, largest group first."""
    counts: dict[str, Counter[Outcome]] = defaultdict(Counter)
    for group, result in results:
        counts[group][result.outcome] += 1
    return dict(sorted(counts.items(), key=lambda item: (-item[1].total(), item[0])))
