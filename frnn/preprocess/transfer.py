"""Making a predictor's signals out of another source than the one it was trained on."""

from collections.abc import Container

from frnn.preprocess.layers import Signals, in_use, merged, overlay, spelling
from frnn.preprocess.recipe import Recipe, ResolvedRecipe, SignalRecipe
from frnn.preprocess.store import STORE, Store
from frnn.primitives.shot import UNNAMED_MACHINE

_MEANING = {"derive", "grid", "unit", "absolute", "valid", "channels", "keep"}
"""The keys that say what a signal is. The rest say how one machine records it."""
_READING = {"source_unit", "scale", "latency", "channel"}


def transfer(trained: ResolvedRecipe, given: Recipe, home: Container[str]) -> Recipe:
    """The trained signals, units and time step, read from a source as `given` says.

    `home` holds the machines that the trained recipe was written for. Their ways of reading carry
    over, key by key under what is given; for another machine only the signals' meaning does.
    """
    stored, foreign = _about(given, home)
    theirs = merged(given.signals or {}, given.adjust)
    if foreign:
        base = _portable(trained, foreign)
        theirs = merged(_as_written(stored.signals), theirs) if stored else theirs
    else:
        base = trained.but(source=None, labels=())  # those label the shots that training used
    changes = {"window": stored.window} if stored and stored.window else {}
    signals = _signals(trained.signals, theirs, bool(foreign))
    recipe = overlay(base, given, **changes, signals=signals, adjust={}, dt=trained.dt)
    return recipe.but(signals=in_use(recipe))


def follows(
    trained: ResolvedRecipe, given: Recipe, home: Container[str], made: ResolvedRecipe
) -> bool:
    """Whether a source is read just as the trained one was."""

    def reading(recipe: ResolvedRecipe) -> object:
        signals = {name: how.model_dump(include=_READING) for name, how in recipe.signals.items()}
        return recipe.window, signals

    _, foreign = _about(given, home)
    return not foreign and reading(made) == reading(trained)


def _about(given: Recipe, home: Container[str]) -> tuple[ResolvedRecipe | None, list[str]]:
    """The source's recipe if it is a store, and the machines that it names beyond `home`."""
    stored, machines = _about_a_store(given)
    if given.machine:
        machines = {
            given.machine if name == UNNAMED_MACHINE else name
            for name in machines or {given.machine}
        }
    return stored, [name for name in machines - {UNNAMED_MACHINE} if name not in home]


def _about_a_store(given: Recipe) -> tuple[ResolvedRecipe | None, set[str]]:
    """If the source is one, its recipe and its machines."""
    if not (given.source and STORE.describes(given.source)):
        return None, set()
    with Store(given.source) as store:
        return store.recipe, {entry.id.machine for entry in store.entries}


def _as_written(signals: Signals) -> Signals:
    """A store spells out every key, but only those off their defaults were its recipe's wish."""
    return {
        name: SignalRecipe.model_validate(how.model_dump(exclude_defaults=True))
        for name, how in signals.items()
    }


def _portable(trained: Recipe, machines: list[str]) -> Recipe:
    """The limits on shots, and the window if it has a threshold for these machines."""
    thresholds = trained.window.threshold if trained.window else None
    windowed = isinstance(thresholds, dict) and set(machines) <= thresholds.keys()
    keys = {"min_duration", "max_missing", "unreadable"} | ({"window"} if windowed else set())
    return Recipe.model_validate(trained.model_dump(include=keys))


def _signals(ours: Signals, theirs: Signals, foreign: bool) -> Signals:
    signals = {}
    for name, how in ours.items():
        given = theirs.get(spelling(name, theirs), SignalRecipe())
        if how.derive and given.derive != how.derive:  # a mere namesake is another signal
            given = SignalRecipe()
        base = how
        if foreign and not how.derive:
            base = SignalRecipe.model_validate(how.model_dump(include=_MEANING))
        fixed = {"channels": how.channels, "keep": how.keep} | (
            {"unit": how.unit} if how.unit else {}
        )
        signals[name] = merged({name: base}, {name: given})[name].but(**fixed)
    others = {name: how for name, how in theirs.items() if spelling(name, ours) not in ours}
    return signals | {name: how.but(keep=False) for name, how in others.items()}
