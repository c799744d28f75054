"""How a predictor reads new shots: each by the recipe that its own machine had in training.

`recipe_for` is the one place that chooses a recipe. Tables, stores, streams and exports all get
theirs from it, which is why they give the same scores.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from frnn.preprocess.layers import Data, Layer, expand, layer_of, load_recipe, speller
from frnn.preprocess.pipeline import Part, Prepared, Selection, open_if_store, open_raw
from frnn.preprocess.recipe import Recipe, Recording, ResolvedRecipe, SignalRecipe
from frnn.preprocess.transfer import transfer
from frnn.primitives.errors import InputError, suggest
from frnn.primitives.formatting import listed
from frnn.primitives.settings import Overrides
from frnn.primitives.shot import UNNAMED_MACHINE
from frnn.sources.source import ReadOptions, Source
from frnn.sources.tables.table import bare

if TYPE_CHECKING:
    from frnn.predictor.predictor import PredictorSpec

log = logging.getLogger(__name__)

_CHANGE_VALUES = {"channel", "source_unit", "scale", "latency"}
"""The keys of a signal's recording that change what the model is fed."""
_FILE_OPTIONS = ReadOptions.model_fields.keys() - {"machine", "labels"}
_WHOLE_SHOTS = {"min_duration": 0, "max_missing": 1, "quench": None}
"""In prediction, how a shot ends must not decide whether it is scored, or how far."""


def machine_for(spec: PredictorSpec, name: str, given: Layer) -> str:
    """Return the name under which the predictor knows a machine, or `name` if it is a new one.

    Case and punctuation do not matter. Shots that name no machine are of the one that the user
    has `given`, or that their file was trained as, or else of the first source's.
    """
    known = spec.machines
    if name == UNNAMED_MACHINE:
        name = given.get("machine") or _trained_as(spec, given) or _assumed_machine(spec)
    if name in known:
        return name
    return next((machine for machine in known if bare(machine) == bare(name)), name)


def recipe_for(
    spec: PredictorSpec, machine: str, given: Layer, stored: Recording | None = None
) -> Layer:
    """Return the recipe for one machine's shots, with what the user has `given` on top.

    `stored` is what the shots have been through already, if they come from a store. A machine
    that the predictor has no recording of gets only the definitions of the signals.
    """
    own = _recording(spec, machine, given, stored)
    done = stored.recipe if stored else None
    if machine not in spec.normaliser.machines:
        log.warning(
            "machine '%s' is new to this run, which knows %s: using pooled statistics%s",
            machine,
            ", ".join(spec.normaliser.machines),
            suggest(machine, spec.normaliser.machines),
        )
    if own and own.known and (not stored or stored.known):
        recipe = transfer(own.recipe, given, done)
        if done:
            _warn_if_made_otherwise(done, own.recipe, recipe)
        return recipe

    recipe = transfer(spec.recipe, given, done, other_machines=[machine])
    if own and not own.known:
        log.warning(
            "this run was stored without the recipe of '%s', so its scores are right only if the "
            "source or the overrides give the scales, latencies, units and window of its training "
            "shots. Training again from the run's config.yaml adds the recipe, and trains nothing",
            machine,
        )
    if left := _left_behind(spec.recipe, recipe):
        log.warning(
            "the run's %s may be another machine's, so '%s' gets none of that; "
            "give as overrides whatever holds for it too",
            ", ".join(left),
            machine,
        )
    return recipe


@contextmanager
def open_new_shots(
    spec: PredictorSpec, data: Data, overrides: Overrides, whole: bool = False
) -> Iterator[Prepared]:
    """Open a source of new shots, in one part for each machine.

    With `whole`, no shot is left out or cut short for how it ends.
    """
    given = _given(spec, data, overrides)
    if whole:
        given |= _WHOLE_SHOTS
    parts = []
    with open_if_store(given.get("source")) as store:
        if store:
            for k, name in sorted({(entry.recording, entry.id.machine) for entry in store.entries}):
                machine = machine_for(spec, name, given)
                recipe = recipe_for(spec, machine, given, store.recordings[k])
                recipe.pop("machine", None)
                parts.append(Part.of_store(store, k, recipe, {name: machine}))
        else:
            source, place, machines = _open_file(spec, given, data)
            for name, machine in machines.items():
                recipe = recipe_for(spec, machine, given)
                shots = Selection(source, source.shots, {name: machine})
                parts.append(Part.of_source(shots, place, Recipe.model_validate(recipe)))
        used = {name.casefold(): name for part in parts for name in part.recording.recipe.signals}
        for name in load_recipe(None, overrides).adjust:
            if name.casefold() not in used:
                hint = suggest(name, used.values())
                log.warning("the run has no use for the signal '%s'%s", name, hint)
        for part in parts:
            _warn_of_unchecked_units(spec, part.recording)
        yield Prepared.of(parts, store)


def live_recording(spec: PredictorSpec, machine: str | None, overrides: Overrides) -> Recording:
    """Return the machine and recipe of a stream or an export, which have no source to look at.

    What a source would have shown, such as how often it is sampled, is taken from training.
    """
    if not spec.recordings:  # A control job of format 1 keeps a predictor without its run.
        spec = spec.but(recordings=(Recording(machines=tuple(spec.machines), recipe=spec.recipe),))
    given = _given(spec, None, overrides)
    if machine:
        given["machine"] = machine
    with open_if_store(given.get("source")) as store:  # A store lends its recipe.
        recordings = store.recordings if store else ()
    held = [name for recording in recordings for name in recording.machines]
    if len(held) == 1 and held != [UNNAMED_MACHINE]:
        given.setdefault("machine", held[0])
    trained_on = list(spec.normaliser.machines)
    name = given.get("machine") or _trained_as(spec, given)
    if not name and len(trained_on) > 1:
        raise InputError(
            f"the run has statistics for {', '.join(trained_on)}; name one as the machine"
        )
    machine = machine_for(spec, name or trained_on[0], given)
    stored = next((one for one in recordings if machine in one.machines), None)
    layer = recipe_for(spec, machine, given, stored or next(iter(recordings), None))

    recipe, trained = ResolvedRecipe.model_validate(layer), spec.recipe
    spelt, signals = speller(recipe.signals), {}
    for name in load_recipe(None, overrides).adjust:
        if spelt(name) not in recipe.signals:
            raise InputError(f"'{name}' is not among the signals{suggest(name, recipe.signals)}")
    for name, signal in recipe.signals.items():
        before = trained.signals.get(name, SignalRecipe())
        if (
            signal.derive
            and signal.derive != before.derive
            and not _derived_in_training(spec, name, signal)
        ):
            raise InputError(f"'{name}' was not derived so in training; feed it ready-made")
        signals[name] = signal.filled(
            unit=signal.source_unit or "", max_age=before.max_age or trained.dt
        )
    window = recipe.window and recipe.window.but(signal=spelt(recipe.window.signal))
    if window and signals[window.signal].derive:
        raise InputError("window.signal should be a measured signal, not a derived one")
    recording = Recording(machines=(machine,), recipe=recipe.but(signals=signals, window=window))
    _warn_of_unchecked_units(spec, recording)
    return recording


def _derived_in_training(spec: PredictorSpec, name: str, signal: SignalRecipe) -> bool:
    """Say whether a further source of training shots derived what the first one measured."""
    theirs = (recording.recipe.signals.get(name) for recording in spec.recordings)
    return any(own and own.derive == signal.derive for own in theirs)


def _given(spec: PredictorSpec, data: Data, overrides: Overrides) -> Layer:
    given = layer_of(expand(load_recipe(data, overrides)))
    if given.get("dt", spec.recipe.dt) != spec.recipe.dt:
        log.warning("using the run's time step of %g s, not %g s", spec.recipe.dt, given["dt"])
    return given


def _trained_as(spec: PredictorSpec, given: Layer) -> str | None:
    """Return the machine of the given file, if it is one that training read as a single machine."""
    source = given.get("source")
    same = (one for one in spec.recordings if source and one.known and one.recipe.source == source)
    machines = {machine for recording in same for machine in recording.machines}
    return machines.pop() if len(machines) == 1 else None


def _assumed_machine(spec: PredictorSpec) -> str:
    first = spec.recordings[0].machines
    trained_on = [machine for machine in first if machine in spec.normaliser.machines]
    machine = spec.recipe.machine or (trained_on[0] if len(trained_on) == 1 else UNNAMED_MACHINE)
    if len(spec.machines) > 1:
        log.warning(
            "the shots name no machine, and are read like those of %s; set machine= to one of %s",
            listed(first),
            ", ".join(spec.machines),
        )
    return machine


def _recording(
    spec: PredictorSpec, machine: str, given: Layer, stored: Recording | None
) -> Recording | None:
    """Return how training read a machine, or None if it is a new one."""
    own = [recording for recording in spec.recordings if machine in recording.machines]
    if not own:
        # If either side has no name they may be one machine, unless the user has said otherwise.
        declared = given.get("machine") or (stored and stored.recipe.machine)
        anonymous = spec.machines == [UNNAMED_MACHINE] and not declared
        return spec.recordings[0] if anonymous or machine == UNNAMED_MACHINE else None
    sources = {given.get("source"), stored and stored.recipe.source} - {None}
    if same_source := [recording for recording in own if recording.recipe.source in sources]:
        return same_source[0]
    if any(_value_keys(other.recipe) != _value_keys(own[0].recipe) for other in own[1:]):
        log.warning(
            "training read '%s' from several sources in different ways; using the way of %s",
            machine,
            own[0].recipe.source,
        )
    return own[0]


def _open_file(spec: PredictorSpec, given: Layer, data: Data) -> tuple[Source, str, dict[str, str]]:
    """Open a source that is no store, with the file options of the machine that it holds.

    Which machine that is shows only once the file is open, so it may be opened a second time.
    Returns the source, its name in messages, and the predictor's name for each of its machines.
    """

    def options(recording: Recording | None) -> Recipe:
        recipe = recording.recipe if recording else spec.recipe
        layer = transfer(
            recipe, given, other_machines=() if recording and recording.known else ["new"]
        )
        own = {key: layer[key] for key in _FILE_OPTIONS if key in layer}
        named = {key: given[key] for key in ("source", "labels", "machine") if key in given}
        default = {"machine": recipe.machine} if len(spec.machines) == 1 else {}
        return Recipe.model_validate(default | own | named)

    def recording_of(machine: str) -> Recording | None:
        return next((one for one in spec.recordings if machine in one.machines), None)

    expected = given.get("machine") or _trained_as(spec, given)
    candidates = [recording_of(machine_for(spec, expected, given))] if expected else spec.recordings
    errors = []
    for tried in dict.fromkeys(map(options, candidates)):
        try:
            source, place = open_raw(tried, data)
            break
        except InputError as error:
            errors.append(error)
    else:
        raise errors[0]
    if not source.shots:
        raise InputError(f"{place}: holds no shots")

    names = sorted({shot.machine for shot in source.shots})
    machines = {name: machine_for(spec, name, given) for name in names}
    recordings = filter(None, map(recording_of, machines.values()))
    wanted = [options(recording) for recording in recordings] or [tried]
    if len({recipe.time_unit or "s" for recipe in wanted}) > 1:
        raise InputError(
            f"{place}: training read the times of {listed(names)} in different units; set time_unit"
        )
    if wanted[0] != tried:
        source, place = open_raw(wanted[0], data)
    return source, place, machines


def _value_keys(recipe: ResolvedRecipe) -> dict[str, object]:
    """Return, as overrides, the keys of a recipe that change what the model is fed."""
    keys: dict[str, object] = {
        f"signals.{name}.{key}": value
        for name, signal in recipe.signals.items()
        for key, value in signal.model_dump(include=_CHANGE_VALUES, exclude_defaults=True).items()
    }
    return keys | ({"window": recipe.window} if recipe.window else {})


def _left_behind(trained: ResolvedRecipe, recipe: Layer) -> list[str]:
    """List the keys of the first source that did not carry over, and that nobody has replaced."""
    left = [
        f"signals.{name}.{key}={value}"
        for name, signal in trained.signals.items()
        for key, value in signal.model_dump(include=_CHANGE_VALUES, exclude_defaults=True).items()
        if name in recipe["signals"] and key not in recipe["signals"][name]
    ]
    return [*left, "window"] if trained.window and "window" not in recipe else left


def _warn_if_made_otherwise(stored: ResolvedRecipe, trained: ResolvedRecipe, recipe: Layer) -> None:
    """Name the keys that a store has applied, though neither training nor the user set them."""
    spelt, keys = speller(recipe["signals"]), _CHANGE_VALUES | {"valid", "absolute"}
    applied = [
        f"signals.{name}.{key}={value}"
        for name, signal in stored.signals.items()
        for key, value in signal.model_dump(include=keys, exclude_defaults=True).items()
        if spelt(name) in recipe["signals"] and key not in recipe["signals"][spelt(name)]
    ]
    if stored.window not in (None, trained.window):
        applied.append("its own window")
    if applied:
        log.warning(
            "%s: was made with %s, unlike the shots that this run was trained on",
            recipe["source"],
            listed(applied),
        )


def _warn_of_unchecked_units(spec: PredictorSpec, new: Recording) -> None:
    """Name the signals that now have a unit, where training had none to convert it to."""
    own = (one.recipe for one in spec.recordings if new.machines[0] in one.machines)
    for name, trained in next(own, spec.recipe).signals.items():
        signal = new.recipe.signals.get(name)
        if signal and signal.unit and not trained.unit:
            log.warning(
                "'%s' is in %s, which the run cannot check, since its training shots stated no "
                "unit. The values are not converted; if they need to be, set signals.%s.scale",
                name,
                signal.unit,
                name,
            )
