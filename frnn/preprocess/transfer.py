"""Making the signals of one source out of another: a further one in training, or new shots."""

from collections.abc import Collection

from frnn.preprocess.layers import Layer, layer_of, merge, merge_signals, speller, used_signals
from frnn.preprocess.recipe import ResolvedRecipe, SignalDefinition, SignalRecipe


def transfer(
    trained: ResolvedRecipe,
    given: Layer,
    stored: ResolvedRecipe | None = None,
    other_machines: Collection[str] = (),
) -> Layer:
    """Return the recipe that makes the `trained` signals, at their time step, from a new source.

    `given` is what the user says about that source, and lies on top. `stored` is the recipe that
    the source has been through already, if it is a store. If its shots are of `other_machines`,
    only the definitions of the signals carry over, and how they were recorded does not.
    """
    theirs = merge_signals(given.get("signals", {}), given.get("adjust", {}))
    base = layer_of(trained.but(source=None, labels=()))  # The lists label the training shots.
    if other_machines:
        base = _for_any_machine(base, other_machines)
        if stored:
            done = {name: _departures(signal) for name, signal in stored.signals.items()}
            theirs = merge_signals(done, theirs)

    spelt = speller([*trained.signals, *theirs])
    theirs = {spelt(name): keys for name, keys in theirs.items()}
    signals = {
        name: _transfer_signal(signal, theirs.pop(name, {}), bool(other_machines))
        for name, signal in trained.signals.items()
    }
    signals |= {name: keys | {"keep": False} for name, keys in theirs.items()}

    layer = merge(base, given) | {"signals": signals, "adjust": {}, "dt": trained.dt}
    if stored and stored.window:  # The shots have been cut to it.
        layer["window"] = stored.window.model_dump()
    return layer | {"signals": used_signals(layer)}


def _transfer_signal(trained: SignalRecipe, given: Layer, other_machine: bool) -> Layer:
    if trained.derive:
        keys = trained.model_dump()
        if SignalRecipe.model_validate(given).derive != trained.derive:
            given = {}  # It is another signal of the same name.
    elif other_machine:
        keys = trained.model_dump(include=set(SignalDefinition.model_fields))
    else:
        keys = _departures(trained)
    if not trained.unit and not trained.derive:
        keys.pop("unit", None)  # The source's unit is then inferred, and shows in the result.
    fixed: Layer = {"channels": trained.channels, "keep": trained.keep}
    if trained.unit:
        fixed["unit"] = trained.unit
    return keys | given | fixed


def _departures(signal: SignalRecipe) -> Layer:
    """Return the keys that are off their defaults, which are the ones that someone asked for."""
    return signal.model_dump(exclude_defaults=True)


def _for_any_machine(trained: Layer, machines: Collection[str]) -> Layer:
    """Keep the limits on shots, and the window if it has a threshold for these machines."""
    keys = ["min_duration", "max_missing", "unreadable"]
    thresholds = (trained["window"] or {}).get("threshold")
    if isinstance(thresholds, dict) and thresholds.keys() >= {*machines}:
        keys.append("window")
    return {key: trained[key] for key in keys}
