"""A finished run, as users meet it."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from frnn.evaluate import headline, shot_metrics
from frnn.predictor.applying import Applier, refuse_alarm_keys
from frnn.predictor.folder import RunFolder
from frnn.preprocess.layers import Data
from frnn.primitives.errors import InputError
from frnn.primitives.settings import Overrides

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from frnn.predictor.step import StepSpec
    from frnn.predictor.stream import Stream
    from frnn.studies.explain import Questions
    from frnn.studies.outputs import Out
    from frnn.studies.views import Views


class Run:
    """A trained predictor with its results. `frnn.fit` and `frnn.load_run` give one."""

    def __init__(self, path: Path) -> None:
        if (path / "crossval.json").exists():
            raise InputError(f"{path}: is a cross-validation; name one of its runs, fold*-seed*")
        self._folder = RunFolder(path)
        self._applier = Applier(self._folder)
        self._design = self._applier.design
        metrics = self._folder.read_metrics()
        if metrics is None:
            raise InputError(f"{path}: has not finished; train into it again to resume")
        self.path, self.report = path, self._folder.report
        self.metrics: dict[str, Any] = metrics
        self.threshold: float = metrics["threshold"]

    @property
    def history(self) -> pd.DataFrame:
        """One row an epoch."""
        return pd.read_csv(self._folder.history)

    @property
    def scores(self) -> pd.DataFrame:
        """machine, shot, time, score and split, for every step of the run's own shots."""
        return pd.read_parquet(self._folder.scores)

    def predict(self, source: Data, overrides: Overrides = ()) -> pd.DataFrame:
        """shot, time, score and alarm at every step, and machine too if there are several.

        The alarm stays on once raised. Shots need no labels. Overrides are keys of a recipe.
        """
        return self._applier.predict(source, overrides, self.threshold)

    def evaluate(
        self,
        source: Data | None = None,
        overrides: Overrides = (),
        report: str | PathLike[str] | None = None,
    ) -> dict[str, Any]:
        """Judge the run's threshold, which is never tuned again.

        Without a source: on the saved scores, giving `validation` and `test`. With one: on its
        labelled shots, giving `evaluated`, and under `seen` how many of those the run was trained
        or tuned on; `report` then names a page to write.
        """
        refuse_alarm_keys(overrides)
        result: dict[str, Any] = {"threshold": self.threshold, "simulated": self._design.simulated}
        if source is not None:
            page = Path(report) if report else None
            return result | self._applier.evaluate(
                source, overrides, self.threshold, self.metrics, page
            )
        if overrides or report:
            raise InputError(
                f"overrides and a report need a source; the run's own is {self.report}"
            )
        for split in filter(self.metrics.__contains__, ("validation", "test")):
            shots = self._folder.read_scores(split)
            result[split] = shot_metrics(shots, self.threshold, self._design.alarm)
        return result

    def roc(self, split: str = "test") -> pd.DataFrame:
        """threshold, fpr, tpr and strict_tpr, at every point of both curves."""
        return self._views.roc(split)

    def outcomes(self, split: str = "test") -> pd.DataFrame:
        """machine, shot, outcome, alarm_time, warning_time and cause, a row a shot."""
        return self._views.outcomes(split)

    def operating_point(self, **alarm: Any) -> dict[str, Any]:
        """As `evaluate`, at a threshold tuned on the validation shots by other `alarm` keys.

        The keys are tune, false_alarms, detection, confidence and miss_cost. The run is unchanged.
        """
        return self._views.operating_point(alarm)

    def figure(self, name: str, split: str = "test") -> "Figure":
        """roc, warning or auc_by_warning, and where the run has them reliability, loss or areas."""
        return self._views.figure(name, split)

    def shot_figure(
        self, shot: int | str, source: Data | None = None, overrides: Overrides = ()
    ) -> "Figure":
        """One shot's score and alarm over its signals. `shot` is a number or "MACHINE:NUMBER"."""
        return self._about(source, overrides).shot_figure(shot)

    def explain(
        self,
        source: Data | None = None,
        overrides: Overrides = (),
        *,
        shot: int | str | None = None,
        out: "Out" = (),
    ) -> pd.DataFrame:
        """A row a measured signal: the area lost without it, or its part in one shot's alarm.

        The areas are those of the validation shots, or of the labelled shots of `source`. `out`
        names files to write: the table as .csv, its figure as .pdf, .svg or .png.
        """
        about = self._about(source, overrides)
        return about.importance(out) if shot is None else about.alarm(shot, out)

    def similar(
        self,
        shot: int | str,
        time: float,
        count: int = 5,
        source: Data | None = None,
        overrides: Overrides = (),
    ) -> pd.DataFrame:
        """For a `neighbours` run: the training shots that came closest to this moment of a shot.

        machine, shot, time, time_until_disrupt and distance, nearest first.
        """
        return self._about(source, overrides).similar(shot, time, count)

    def stream(
        self, overrides: Overrides = (), *, machine: str | None = None, delay: bool = False
    ) -> "Stream":
        """The predictor, to be fed a raw sample at a time. Overrides are keys of a recipe.

        With `delay` it holds samples back by their latency, as recorded ones have not been.
        """
        from frnn.predictor.stream import Stream

        return Stream(self._wiring(machine, overrides, delay))

    def replay(
        self, shot: int | str, source: Data | None = None, overrides: Overrides = ()
    ) -> pd.DataFrame:
        """As `predict`, but of one shot, whose samples go through a stream one by one."""
        from frnn.predictor.replay import own_source, replay

        source = own_source(self._folder) if source is None else source
        recipe = self._applier.whole_shots(source, overrides)
        return replay(self._applier.predictor, recipe, source, shot)

    def export(
        self,
        out: str | PathLike[str],
        overrides: Overrides = (),
        *,
        format: str = "c",
        name: str = "frnn",
        machine: str | None = None,
        delay: bool = False,
    ) -> Path:
        """Write the `stream` into a folder as `c` or `onnx`. Gives the header, or the model."""
        from frnn.export.folder import export

        return export(self._wiring(machine, overrides, delay), Path(out), format, name)

    def describe(self, metrics: dict[str, Any] | None = None) -> str:
        """A sentence for each split of the run's metrics, or of what `evaluate` gave."""
        metrics = metrics or self.metrics
        kind = "simulated " * metrics["simulated"]
        return "\n".join(
            f"{kind}{split} shots: {headline(metrics[split], self._design.alarm)}"
            for split in ("validation", "test", "evaluated")
            if split in metrics
        )

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})\n{self.describe()}"

    @property
    def _views(self) -> "Views":
        from frnn.studies.views import Views

        return Views(self._folder)

    def _about(self, source: Data | None, overrides: Overrides) -> "Questions":
        from frnn.studies.explain import Questions

        if source is None and overrides:
            raise InputError("overrides say how to read a source, so they need one")
        recipe = None if source is None else self._applier.recipe(source, overrides)
        return Questions(self._folder, recipe, source)

    def _wiring(self, machine: str | None, overrides: Overrides, delay: bool) -> "StepSpec":
        from frnn.predictor.applying import wire

        return wire(self._applier, machine, overrides, delay)
