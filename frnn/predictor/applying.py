"""A run's predictor applied to a source: how its shots are read, scored and judged.

A run keeps the recipe of its first source alone. Where that may be another machine's, only the
signals' meaning carries over, and the keys for reading them are left unset until a user sets them.
"""

import logging
from collections.abc import Container, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from frnn.evaluate import alarmed, shot_metrics
from frnn.predictor.folder import RunFolder, score_table
from frnn.predictor.predictor import Predictor
from frnn.predictor.report import write_run_report
from frnn.predictor.scoring import score_shots
from frnn.predictor.step import StepSpec
from frnn.preprocess.layers import Data, expand, load_recipe, spelling
from frnn.preprocess.pipeline import open_shots, temporary_store
from frnn.preprocess.prepare import Exclusion
from frnn.preprocess.recipe import Recipe, ResolvedRecipe
from frnn.preprocess.store import STORE, Store
from frnn.preprocess.summary import describe_exclusions, summarise_store
from frnn.preprocess.transfer import transfer
from frnn.primitives.errors import InputError, suggest
from frnn.primitives.formatting import listed
from frnn.primitives.settings import Overrides, as_changes
from frnn.primitives.shot import ScoredShot, Shot, among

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
        trained, given = self.design.recipe, expand(load_recipe(source, overrides))
        if given.dt not in (None, trained.dt):
            log.warning("using the run's time step of %g s, not %g s", trained.dt, given.dt)
        recipe = transfer(trained, given, self._home(given))
        used = recipe.signals or {}
        for name in load_recipe(None, overrides).adjust if source is not None else ():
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
        figures = shot_metrics(scored, threshold, self.design.alarm)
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


_PLAIN = {"source_unit": "null", "scale": "1", "latency": "0", "channel": "null"}


def warn_of_reading(
    trained: ResolvedRecipe, recipe: ResolvedRecipe, machine: str, in_doubt: bool
) -> None:
    """A machine's statistics hold only for samples that are read as its training shots were.

    `in_doubt` means that the run does not say for which machines `trained` was followed.
    """
    measured = {name: how for name, how in recipe.signals.items() if not how.derive}
    unset = {name: _PLAIN.keys() - how.model_fields_set for name, how in measured.items()}
    if not any(unset.values()):
        return
    if in_doubt and (choices := _choices(trained, recipe, unset)):
        as_trained, plain = (" ".join(each) for each in zip(*choices, strict=True))
        log.warning(
            "SCORES MAY BE WRONG: the run has several sources, and does not record whether '%s' "
            "was read by the first one's recipe, so that is not applied. If it was, add the "
            "overrides %s; if it came from a further recipe or store, give the values of that, "
            "which by default are %s",
            *(machine, as_trained, plain),
        )
    elif not recipe.source and all(keys == _PLAIN.keys() for keys in unset.values()):
        log.warning(
            "the run keeps only its first source's recipe; if '%s' had a scale, latency, unit or "
            "window of its own, name its recipe or store as the override source=FILE",
            machine,
        )


def _choices(
    trained: ResolvedRecipe, recipe: ResolvedRecipe, unset: dict[str, set[str]]
) -> list[tuple[str, str]]:
    """For each key that is in doubt, the override that sets it as trained, and that for none."""
    choices = [
        (f"signals.{name}.{key}={getattr(how, key)}", f"signals.{name}.{key}={plain}")
        for name, how in trained.signals.items()
        for key, plain in _PLAIN.items()
        if key in unset.get(name, ()) and getattr(how, key) != getattr(recipe.signals[name], key)
    ]
    window = None if recipe.window else trained.window
    if window and not isinstance(window.threshold, dict):  # a map says whose it is
        keys = f"window.signal={window.signal} window.threshold="
        choices.append((f"{keys}{window.threshold}", f"{keys}0"))
    return choices


def wire(applier: Applier, machine: str | None, overrides: Overrides, delay: bool) -> StepSpec:
    """By the recipe that `predict` would follow under these overrides."""
    predictor = applier.predictor
    known = list(predictor.design.normaliser.machines)
    changes = as_changes(overrides) | ({"machine": machine} if machine else {})
    recipe = _completed(applier.recipe(None, changes), predictor.design.recipe)
    given = load_recipe(None, changes)
    for name in given.adjust:
        if spelling(name, recipe.signals) not in recipe.signals:
            raise InputError(f"'{name}' is not among the signals{suggest(name, recipe.signals)}")
    named = expand(given).machine
    if not named and len(known) > 1:
        raise InputError(f"the run has statistics for {', '.join(known)}; name one as the machine")
    machine = named or known[0]
    if machine not in known:
        log.warning(
            "machine '%s' is new to this run, which knows %s: using pooled statistics%s",
            *(machine, ", ".join(known), suggest(machine, known)),
        )
    elif applier.lends_recipe_to(machine):
        log.warning(
            "SCORES MAY BE WRONG: the run's store joins several sources, and '%s' gets the first "
            "one's scale, latency, unit and window; give as overrides those that differ for it",
            machine,
        )
    else:
        warn_of_reading(predictor.design.recipe, recipe, machine, applier.home_in_doubt)
    if left := _left_behind(predictor.design.recipe, recipe, given):
        log.warning(
            "the run's %s may be another machine's, so '%s' gets none of that; "
            "give as overrides whatever holds for it too",
            *(", ".join(left), machine),
        )
    wiring = StepSpec(predictor, recipe, machine, delay)
    if not delay and (late := [name for name, how in wiring.measured.items() if how.latency]):
        log.warning("%s must be fed late by the recipe's latency, or else set delay", listed(late))
    return wiring


def _left_behind(trained: ResolvedRecipe, recipe: ResolvedRecipe, given: Recipe) -> list[str]:
    """The ways of reading in training that did not carry over, and that nobody has replaced."""
    left = [
        f"signals.{name}.{key}={getattr(how, key)}"
        for name, how in trained.signals.items()
        for key in ("source_unit", "scale", "latency")
        if name in recipe.signals
        and key not in recipe.signals[name].model_fields_set
        and getattr(how, key) != getattr(recipe.signals[name], key)
    ]
    dropped = trained.window and not recipe.window and "window" not in given.model_fields_set
    return [*left, "window"] if dropped else left


def _completed(recipe: Recipe, trained: ResolvedRecipe) -> ResolvedRecipe:
    """What a source would have shown is taken to be as it was in training."""
    signals = {
        name: how.filled(max_age=trained.signals.get(name, how).max_age or trained.dt)
        for name, how in (recipe.signals or {}).items()
    }
    window = recipe.window and recipe.window.but(signal=spelling(recipe.window.signal, signals))
    if window and signals[window.signal].derive:
        raise InputError("window.signal should be a measured signal, not a derived one")
    for name, how in signals.items():
        if how.derive and how.derive != trained.signals.get(name, how.but(derive=None)).derive:
            raise InputError(f"'{name}' was not derived so in training; feed it ready-made")
    return ResolvedRecipe(**dict(recipe) | {"signals": signals, "window": window})
