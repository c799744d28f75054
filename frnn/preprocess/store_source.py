"""A store as a source, for when a recipe asks more of it than it already holds."""

import logging
import math
from collections.abc import Container, Sequence

import numpy as np

from frnn.preprocess.layers import Signals, in_use, spelling
from frnn.preprocess.recipe import Recipe, ResolvedRecipe, SignalRecipe
from frnn.preprocess.store import Store
from frnn.primitives.errors import InputError
from frnn.primitives.shot import UNNAMED_MACHINE, RawShot, Series, ShotId

log = logging.getLogger(__name__)

_ONCE_ONLY = ("channel", "grid", "source_unit", "scale", "latency")
"""Steps that would change a signal again if they were repeated."""
_SHAPING = ("machine", "dt", "window", "min_duration", "max_missing", "labels", "quench")


class StoreSource:
    def __init__(self, store: Store, rest: Recipe) -> None:
        """`rest` is what is `remaining` to be done."""

        def named(shot: ShotId) -> ShotId:
            unnamed = shot.machine == UNNAMED_MACHINE
            return ShotId(rest.machine, shot.number) if rest.machine and unnamed else shot

        self._store, self._entries = store, {named(entry.id): entry for entry in store.entries}
        self._held_anew = {
            _stored_name(name, how, store.recipe)
            for name, how in (rest.signals or {}).items()
            if _outlasts(how, _stored(name, how, store.recipe))
        }
        self.format, self.notes = store.provenance.format, store.provenance.notes
        self.shots: Sequence[ShotId] = sorted(self._entries)

    def read(self, shot: ShotId, wanted: Container[str] | None = None) -> RawShot:
        stored, series = self._store.read(self._entries[shot]), {}
        signals = stored.by_signal(self._store.recipe.layout)
        for (signal, values, missing), cadence in zip(signals, stored.cadence, strict=True):
            if signal.name in self._held_anew:
                values, missing = np.where(missing[:, None], np.nan, values), missing & False
            if wanted is None or signal.name.casefold() in wanted:
                series[signal.name] = Series(
                    stored.time, values, signal.unit, None, cadence, missing
                )
        return RawShot(shot, stored.label, series, stored.date)


def held_as_wanted(store: Store, recipe: Recipe) -> list[str] | None:
    """The recipe's signals, if the store holds them just as the recipe would make them."""
    done, signals = store.recipe, in_use(recipe)
    kept = [name for name, how in signals.items() if how.keep]
    same = all(getattr(done, key) == getattr(recipe, key) for key in _SHAPING)
    unchanged = all(_is_unchanged(name, signals, done) for name in signals)
    return kept if same and unchanged and kept and set(kept) <= set(done.kept) else None


def remaining(recipe: Recipe, store: Store) -> Recipe:
    """What is left to do of `recipe` for the shots of a store. Refuses what cannot be undone."""
    done, signals = store.recipe, in_use(recipe)
    if done.window and recipe.window != done.window:
        raise InputError(f"{store.path}: is already cut to a window; preprocess its source again")
    rest = {}
    for name, how in signals.items():
        made = _stored(name, how, done)
        if how.derive and made and recipe.dt == done.dt and _is_unchanged(name, signals, done):
            how = how.but(derive=None)
        rest[name] = how if how.derive or not made else _rest_of(name, how, made, store)
    return recipe.but(
        signals=rest,
        adjust={},
        window=None if done.window else recipe.window,
        labels=() if recipe.labels == done.labels else recipe.labels,
        quench=None if recipe.quench == done.quench else recipe.quench,
    )


def overall(recipe: Recipe, rest: ResolvedRecipe) -> ResolvedRecipe:
    """`recipe` as from the store's own source, completed by what was inferred for the `rest`."""
    signals = {name: how.but(keep=False) for name, how in in_use(recipe).items()}
    for name, how in rest.signals.items():
        inferred = {key: getattr(how, key) for key in ("unit", "max_age", "channels", "optional")}
        signals[name] = signals[name].but(**inferred, keep=how.keep)
    window = rest.window or recipe.window
    whole = rest.but(signals=signals, window=window, labels=recipe.labels, quench=recipe.quench)
    return whole.but(signals=in_use(whole))


def _stored_name(name: str, how: SignalRecipe, done: ResolvedRecipe) -> str | None:
    names = (spelling(key, done.kept) for key in (name, *how.aliases))
    return next((key for key in names if key in done.kept), None)


def _stored(name: str, how: SignalRecipe, done: ResolvedRecipe) -> SignalRecipe | None:
    return done.signals.get(_stored_name(name, how, done) or "")


def _is_unchanged(name: str, signals: Signals, done: ResolvedRecipe) -> bool:
    """Whether the store made this signal, and all that it derives from, by the same definitions."""
    made = done.signals.get(name)
    if made is None or made != signals[name].but(keep=made.keep, optional=made.optional):
        return False
    return all(_is_unchanged(of, signals, done) for of in (made.derive.of if made.derive else ()))


def _outlasts(how: SignalRecipe, made: SignalRecipe | None) -> bool:
    return bool(made and (how.max_age or 0) > (made.max_age or 0))


def _rest_of(name: str, how: SignalRecipe, made: SignalRecipe, store: Store) -> SignalRecipe:
    plain = SignalRecipe()
    done = [key for key in _ONCE_ONLY if getattr(made, key) != getattr(plain, key)]
    if any(getattr(how, key) != getattr(made, key) for key in done) or _undoes(how, made):
        raise InputError(
            f"{store.path}: holds '{name}' already made by another recipe; "
            "preprocess its source again"
        )
    # Only where every held step was marked can the marks be set afresh.
    afresh = _outlasts(how, made) and (made.max_age or 0) <= store.recipe.dt
    if not afresh and how.max_age not in (None, made.max_age):
        log.warning("%s: has marked the gaps of '%s' by its own max_age", store.path, name)
    max_age = how.max_age if afresh else made.max_age
    return how.but(**{key: getattr(plain, key) for key in done}, max_age=max_age)


def _undoes(how: SignalRecipe, made: SignalRecipe) -> bool:
    """Whether a sign or samples that the store has dropped would be wanted back."""
    if made.valid == (None, None):
        return made.absolute and not how.absolute
    (low, high), (floor, ceiling) = _bounds(how), _bounds(made)
    looser = how.unit == made.unit and (low < floor or high > ceiling)
    return looser or (how.absolute, how.scale) != (made.absolute, made.scale)


def _bounds(how: SignalRecipe) -> tuple[float, float]:
    low, high = how.valid
    return -math.inf if low is None else low, math.inf if high is None else high
