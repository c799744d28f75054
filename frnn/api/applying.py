"""A run's predictor applied to a source: how its shots are read, scored and judged."""

import logging
from collections.abc import Container, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from frnn.evaluate import alarmed, judge
from frnn.preprocess.adapt import adapt
from frnn.preprocess.overlay import spelling
from frnn.preprocess.pipeline import open_shots, temporary_store
from frnn.preprocess.prepare import Exclusion
from frnn.preprocess.recipe import Recipe
from frnn.preprocess.recipe_files import Data, expand, recipe_for
from frnn.preprocess.store import STORE, Store
from frnn.preprocess.summary import describe_exclusions, summarise_store
from frnn.primitives.errors import InputError, suggest
from frnn.primitives.settings import Overrides, as_changes
from frnn.primitives.shot import ScoredShot, Shot, among
from frnn.run.folder import RunFolder
from frnn.run.predictor import Predictor
from frnn.run.reporting import write_run_report
from frnn.run.score_table import score_table
from frnn.run.scoring import score_shots

log = logging.getLogger(__name__)


class Applier:
    """Takes a finished run to shots other than those whose scores it saved."""

    def __init__(self, folder: RunFolder) -> None:
        record = folder.read_record()
        self._folder, self._joined = folder, bool(record.config.data.others)
        self.design = record.design

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor.load(self._folder.predictor)

    def recipe(self, source: Data, overrides: Overrides) -> Recipe:
        """The predictor's signals at its time step, read as the user says this source must be."""
        refuse_alarm_keys(overrides)
        trained, given = self.design.recipe, expand(recipe_for(source, overrides))
        if given.dt not in (None, trained.dt):
            log.warning("using the run's time step of %g s, not %g s", trained.dt, given.dt)
        recipe = adapt(trained, given, self._home(given))
        used = recipe.signals or {}
        for name in recipe_for(None, overrides).adjust if source is not None else ():
            if spelling(name, used) not in used:
                log.warning("the run has no use for the signal '%s'%s", name, suggest(name, used))
        return recipe

    @property
    def home_in_doubt(self) -> bool:
        """Whether the run fails to say which of its machines were read by its recipe."""
        return self._joined and not self.design.recipe.machine and not self._folder.home.exists()

    def lends_recipe_to(self, machine: str) -> bool:
        """Whether the run's recipe serves this machine, though its store read it by another."""
        recorded = self._folder.read_home()
        return recorded is not None and machine not in recorded and machine in self._home(Recipe())

    def _home(self, given: Recipe) -> Container[str]:
        """The machines for which the run's ways of reading carry over to this source."""
        if named := self.design.recipe.machine:
            return {named}
        if not self._joined:  # the recipe is that of all the shots of the run's one source
            return self.design.normaliser.machines.keys()
        if given.source and STORE.describes(given.source):
            return ()  # it has been read already, by a recipe that may rightly differ
        return self._folder.read_home() or ()

    def whole_shots(self, source: Data, overrides: Overrides) -> Recipe:
        """How a shot ends must not decide whether it is scored, or how far."""
        return self.recipe(source, overrides).but(min_duration=0, max_missing=1, quench=None)

    def predict(self, source: Data, overrides: Overrides, threshold: float) -> pd.DataFrame:
        """The table of `Run.predict`."""
        with open_shots(self.whole_shots(source, overrides), source) as prepared:
            scored = self._score(_kept(prepared.shots))
        table = score_table(scored).to_pandas().astype({"machine": str})
        table["alarm"] = np.concatenate([alarmed(shot.score, threshold) for shot in scored])
        for name in scored[0].extras:
            table[name] = np.concatenate([shot.extras[name] for shot in scored])
        several = len({shot.id.machine for shot in scored}) > 1
        return table if several else table.drop(columns="machine")

    def evaluate(
        self,
        source: Data,
        overrides: Overrides,
        threshold: float,
        metrics: dict[str, Any],
        report: Path | None,
    ) -> dict[str, Any]:
        """`evaluated`, `seen` and `simulated`. A report also quotes the run's own `metrics`."""
        if report and (report.exists() or report.suffix not in (".html", ".htm")):
            raise InputError(f"{report}: should be a new .html file; it was left alone")
        with temporary_store(self.recipe(source, overrides), source) as store:
            return self._evaluate_on(store, threshold, metrics, report)

    def _evaluate_on(
        self, store: Store, threshold: float, metrics: dict[str, Any], report: Path | None
    ) -> dict[str, Any]:
        labelled = [entry for entry in store.entries if entry.label]
        if not labelled:
            raise InputError(f"{store.provenance.source}: has no labels to be judged by")
        if left_out := summarise_store(store)["excluded"]:
            log.warning("left out: %s", describe_exclusions(left_out))
        scored = self._score(map(store.read, labelled))
        seen = len(among((shot.id for shot in scored), self._folder.read_seen()))
        cautions = []
        if seen:
            cautions.append(
                f"{seen:,} of these {len(scored):,} shots were used to train or tune this "
                "predictor, so the figures are optimistic."
            )
            log.warning("%s", cautions[0])
        figures = judge(scored, threshold, self.design.alarm)
        if report:
            write_run_report(report, self._folder, metrics, {"evaluated": scored}, store, cautions)
        simulated = self.design.simulated or store.provenance.simulated
        return {"evaluated": figures, "seen": seen, "simulated": simulated}

    def _score(self, shots: Iterable[Shot]) -> list[ScoredShot]:
        scored = score_shots(self.design, self.predictor.weights, shots, jax.local_devices())
        if not scored:
            raise InputError("no shot could be scored")
        known = self.design.normaliser.machines
        for machine in sorted({shot.id.machine for shot in scored} - known.keys()):
            log.warning(
                "machine '%s' is new to this run, which knows %s: using pooled statistics",
                *(machine, ", ".join(known)),
            )
        return scored


def refuse_alarm_keys(overrides: Overrides) -> None:
    """They are the first thing that one tries on a finished run, and a recipe has none."""
    for key in as_changes(overrides):
        if key.split(".")[0] == "alarm":
            raise InputError(
                f"{key}: a finished run keeps its alarm; train with this key into another out, "
                "or try other thresholds with run.operating_point in Python"
            )


def _kept(shots: Iterable[Shot | Exclusion]) -> Iterator[Shot]:
    for shot in shots:
        if isinstance(shot, Exclusion):
            log.warning("%s is left out: %s %s", shot.id, shot.reason, shot.detail)
        else:
            yield shot
