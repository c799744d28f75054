"""A store as a source, for when a recipe asks more of it than it already holds."""

from collections.abc import Container

import numpy as np

from frnn.preprocess.recipe import Recipe, ResolvedRecipe
from frnn.preprocess.store import Store
from frnn.primitives.shot import UNNAMED_MACHINE, RawShot, Series, ShotId


class StoreSource:
    """Held values become gaps again, so that holding them anew gives the same shot."""

    def __init__(self, store: Store, machine: str | None) -> None:
        def named(shot: ShotId) -> ShotId:
            unnamed = shot.machine == UNNAMED_MACHINE
            return ShotId(machine, shot.number) if machine and unnamed else shot

        self._store = store
        self._entries = {named(entry.id): entry for entry in store.entries}
        self.format, self.notes = store.provenance.format, store.provenance.notes
        self.shots = sorted(self._entries)

    def read(self, shot: ShotId, wanted: Container[str] | None = None) -> RawShot:
        stored, layout = self._store.read(self._entries[shot]), self._store.recipe.layout
        series = {}
        for signal, values, missing in stored.by_signal(layout):
            if wanted is None or signal.name.casefold() in wanted:
                values = np.where(missing[:, None], np.nan, values)
                flat = values[:, 0] if signal.channels == 1 else values
                series[signal.name] = Series(stored.time, flat, signal.unit)
        return RawShot(shot, stored.label, series, stored.date)


def holds(store: Store, recipe: Recipe) -> bool:
    """Whether the store is already what the recipe would make of it, signals aside."""
    done, wanted = store.recipe, store.recipe.updated(recipe)
    return all(
        getattr(done, key) == getattr(wanted, key)
        for key in ("machine", "dt", "min_duration", "max_missing")
    ) and all(done.signals.get(name) == how for name, how in (wanted.signals or {}).items())


def remaining(recipe: ResolvedRecipe, done: ResolvedRecipe) -> ResolvedRecipe:
    """What is left to do of `recipe` for shots that have been through `done`."""
    # A stored gap has had its grace already.
    signals = {
        name: how.model_copy(update={"max_age": max(recipe.dt, done.dt)})
        for name, how in recipe.signals.items()
    }
    return recipe.model_copy(update={"signals": signals})
