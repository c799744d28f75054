"""A store as a source, for when a recipe asks more of it than it already holds."""

from collections.abc import Container, Sequence

import numpy as np

from frnn.preprocess.recipe import Recipe, ResolvedRecipe, SignalRecipe, with_supports
from frnn.preprocess.store import Store
from frnn.primitives.errors import InputError
from frnn.primitives.shot import UNNAMED_MACHINE, RawShot, Series, ShotId

_ONCE_ONLY = ("derive", "channel", "grid", "source_unit", "scale", "latency")
"""Steps that would change a signal again if they were repeated."""


class StoreSource:
    """Held values become gaps again, so that holding them anew gives the same shot."""

    def __init__(self, store: Store, machine: str | None) -> None:
        def named(shot: ShotId) -> ShotId:
            unnamed = shot.machine == UNNAMED_MACHINE
            return ShotId(machine, shot.number) if machine and unnamed else shot

        self._store = store
        self._entries = {named(entry.id): entry for entry in store.entries}
        self.format, self.notes = store.provenance.format, store.provenance.notes
        self.shots: Sequence[ShotId] = sorted(self._entries)

    def read(self, shot: ShotId, wanted: Container[str] | None = None) -> RawShot:
        stored, layout = self._store.read(self._entries[shot]), self._store.recipe.layout
        series = {}
        for (signal, values, missing), cadence in zip(
            stored.by_signal(layout), stored.cadence, strict=True
        ):
            if wanted is None or signal.name.casefold() in wanted:
                values = np.where(missing[:, None], np.nan, values)
                series[signal.name] = Series(stored.time, values, signal.unit, cadence=cadence)
        return RawShot(shot, stored.label, series, stored.date)


def holds(store: Store, recipe: Recipe) -> bool:
    """Whether the store already holds the recipe's signals just as the recipe would make them."""
    done, wanted = store.recipe, store.recipe.updated(recipe)
    keys = ("machine", "dt", "window", "min_duration", "max_missing")
    kept = {name: how for name, how in (wanted.signals or {}).items() if how.keep}
    return all(getattr(done, key) == getattr(wanted, key) for key in keys) and all(
        done.signals.get(name) == how for name, how in kept.items()
    )


def remaining(recipe: Recipe, store: Store) -> Recipe:
    """What is left to do of `recipe` for the shots of a store."""
    done, signals = store.recipe, dict(recipe.signals or {})
    for name in signals.keys() & done.kept:
        how = signals[name]
        if is_transformed(done.signals[name]):
            if any(getattr(how, key) != getattr(done.signals[name], key) for key in _ONCE_ONLY):
                raise InputError(
                    f"{store.path}: holds '{name}' already made by another recipe; "
                    "preprocess its source again"
                )
            how = SignalRecipe(**{key: value for key, value in how if key not in _ONCE_ONLY})
        # A stored gap has had its grace already.
        signals[name] = how.model_copy(update={"max_age": done.dt})
    window = None if recipe.window == done.window else recipe.window
    kept = {name: how for name, how in signals.items() if how.keep}
    left = with_supports(kept, signals, window)
    return recipe.model_copy(update={"signals": left, "window": window})


def overall(recipe: Recipe, rest: ResolvedRecipe) -> ResolvedRecipe:
    """`recipe` as from the store's own source, completed by what was inferred for the `rest`."""
    wanted = dict(recipe.signals or {})
    signals = {
        name: wanted.get(name, how)
        .filled(unit=how.unit, max_age=how.max_age, channels=how.channels)
        .model_copy(update={"optional": False})
        for name, how in rest.signals.items()
    }
    signals = with_supports(signals, wanted, recipe.window)
    return rest.model_copy(update={"signals": signals, "window": recipe.window})


def is_transformed(how: SignalRecipe) -> bool:
    return any(getattr(how, key) != getattr(SignalRecipe(), key) for key in _ONCE_ONLY)
