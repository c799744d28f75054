"""A run's saved scores as tables and figures, and at other operating points."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import pandas as pd

from frnn.evaluate import outcomes, roc, shot_metrics, tune_threshold
from frnn.evaluate.thresholds import with_tuning
from frnn.predictor.folder import RunFolder
from frnn.predictor.report import horizon_of
from frnn.primitives.errors import InputError
from frnn.primitives.shot import ScoredShot
from frnn.studies.outputs import mark_simulated

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Views:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._metrics = folder, folder.read_metrics() or {}
        self._design = folder.read_record().design
        self._held_out = ["validation", "test"] if "test" in self._metrics else ["validation"]

    def roc(self, split: str) -> pd.DataFrame:
        curve = asdict(roc(self._shots(split), self._design.alarm))
        return pd.DataFrame(curve).rename(columns={"thresholds": "threshold"})

    def outcomes(self, split: str) -> pd.DataFrame:
        results = outcomes(self._shots(split), self._metrics["threshold"], self._design.alarm)
        rows = [
            (*r.id, r.outcome.value, r.alarm_time, r.warning_time, r.label.cause) for r in results
        ]
        columns = ["machine", "shot", "outcome", "alarm_time", "warning_time", "cause"]
        table = pd.DataFrame(rows, columns=columns)
        return table.astype({"alarm_time": float, "warning_time": float})

    def operating_point(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        alarm = with_tuning(self._design.alarm, keys)
        splits = {name: self._shots(name) for name in self._held_out}
        threshold = tune_threshold(splits["validation"], alarm)
        judged = {name: shot_metrics(shots, threshold, alarm) for name, shots in splits.items()}
        return {"threshold": threshold, "simulated": self._design.simulated, **judged}

    def figure(self, name: str, split: str) -> "Figure":
        from frnn.evaluate import plots  # matplotlib is slow to load
        from frnn.evaluate.plots import warning_area_figure  # matplotlib is slow to load

        point = self._metrics["threshold"], self._design.alarm
        figures = {
            "roc": lambda: plots.roc_figure(self._shots(split), *point),
            "warning": lambda: plots.warning_figure(self._shots(split), *point),
            "auc_by_warning": lambda: warning_area_figure({f"{split} shots": self._shots(split)}),
        }
        if horizon := horizon_of(self._design):
            figures["reliability"] = lambda: plots.reliability_figure(self._shots(split), horizon)
        if history := pd.read_csv(self._folder.history).to_dict("records"):
            figures["loss"] = lambda: plots.loss_figure(history, self._metrics["best_epoch"])
            figures["areas"] = lambda: plots.area_figure(history, self._metrics["best_epoch"])
        if name not in figures:
            raise InputError(f"this run's figures are {', '.join(figures)}, not '{name}'")
        return mark_simulated(figures[name](), self._design.simulated)

    def _shots(self, split: str) -> Sequence[ScoredShot]:
        if split not in (splits := ["train", *self._held_out]):
            raise InputError(f"this run's splits are {', '.join(splits)}, not '{split}'")
        return self._folder.read_scores(split)
