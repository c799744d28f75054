"""What can be asked of a predictor about shots' signals: its run's own, or a source's."""

import logging
from contextlib import AbstractContextManager
from dataclasses import replace

import jax
import pandas as pd
from matplotlib.figure import Figure

from frnn.evaluate.alarms import TIME_TOLERANCE
from frnn.evaluate.shot_plot import shot_figure
from frnn.predictor.folder import RunFolder
from frnn.predictor.predictor import Predictor
from frnn.predictor.replay import choose_shot, own_store
from frnn.preprocess.layers import Data
from frnn.preprocess.pipeline import temporary_store
from frnn.preprocess.recipe import Recipe
from frnn.preprocess.store import Store
from frnn.primitives.errors import InputError
from frnn.primitives.shot import Label, Shot
from frnn.studies.explain_plots import freezing_figure, importance_figure
from frnn.studies.importance import freeze_each, importance, raw_scores, ruled
from frnn.studies.outputs import FIGURE_SUFFIXES, Out, Outputs, mark_simulated

log = logging.getLogger(__name__)

_SUFFIXES = (".csv", *FIGURE_SUFFIXES)
_OVERALL = Outputs("frnn explain", ("signal", "auc_loss"), _SUFFIXES)
_OF_A_SHOT = Outputs("frnn explain", ("signal", "drop", "since"), _SUFFIXES)


class Questions:
    """Without a recipe for `source`, they are about the run's own shots."""

    def __init__(self, folder: RunFolder, recipe: Recipe | None, source: Data | None) -> None:
        self._folder, self._recipe, self._source = folder, recipe, source
        self._predictor = Predictor.load(folder.predictor)
        self._design = self._predictor.design

    def importance(self, out: Out) -> pd.DataFrame:
        paths = _OVERALL.check(out)
        split_of = {shot: split for shot, (split, _) in self._folder.read_splits().items()}
        with self._open() as store:
            entries = [entry for entry in store.entries if entry.label]
            if self._recipe is None:
                entries = [entry for entry in entries if split_of.get(entry.id) == "validation"]
            if not entries:
                raise InputError(f"{store.provenance.source}: has no labels; name a shot instead")
            shots, simulated = list(map(store.read, entries)), self._is_simulated(store)
        if seen := sum(split_of.get(shot.id) == "train" for shot in shots):
            log.warning("%d of these %d shots were used to train this predictor", seen, len(shots))
        table = importance(self._predictor, shots)
        _OVERALL.write(paths, table, lambda: mark_simulated(importance_figure(table), simulated))
        return table

    def alarm(self, name: int | str, out: Out) -> pd.DataFrame:
        paths = _OF_A_SHOT.check(out)
        shot, simulated = self._read(name)
        found, threshold = freeze_each(self._predictor, shot), self._predictor.threshold
        table = found.table()
        _OF_A_SHOT.write(
            paths, table, lambda: mark_simulated(freezing_figure(found, threshold), simulated)
        )
        return table

    def shot_figure(self, name: int | str) -> Figure:
        shot, simulated = self._read(name)
        shot = replace(shot, label=shot.label or Label())  # drawn alike: with no disruption
        scored = ruled(self._predictor, raw_scores(self._predictor, [shot])[0], shot)
        rule = self._predictor.threshold, self._design.alarm
        return mark_simulated(
            shot_figure(shot, scored, self._design.recipe.layout, *rule), simulated
        )

    def similar(self, name: int | str, time: float, count: int) -> pd.DataFrame:
        from frnn.models.baselines.fitting import similar_moments  # loads scikit-learn

        shot, _ = self._read(name)
        start, end = shot.time[[0, -1]]
        if not start - TIME_TOLERANCE <= time < end + self._design.recipe.dt:
            raise InputError(f"{shot.id}: runs from {start:g} to {end:g} s, and not at {time:g} s")
        step = int(shot.time.searchsorted(time + TIME_TOLERANCE, side="right")) - 1
        task, inputs = self._design.task, self._design.normaliser(shot)
        weights = self._predictor.weights
        return similar_moments(task, weights, inputs, step, count, jax.local_devices())

    def _read(self, name: int | str) -> tuple[Shot, bool]:
        """The shot, and whether it or the predictor is simulated."""
        with self._open() as store:
            entries = {entry.id: entry for entry in store.entries}
            excluded = {shot.id: shot for shot in store.excluded}
            shot = choose_shot(name, [*entries, *excluded], store.provenance.source)
            if shot in excluded:
                raise InputError(f"{shot}: was left out: {excluded[shot].reason}")
            return store.read(entries[shot]), self._is_simulated(store)

    def _open(self) -> AbstractContextManager[Store]:
        if self._recipe is None:
            return own_store(self._folder)
        return temporary_store(self._recipe, self._source)

    def _is_simulated(self, store: Store) -> bool:
        return self._design.simulated or store.provenance.simulated
