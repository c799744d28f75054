"""Inferring what a recipe leaves open, from a sample of the source's shots."""

import contextlib
import graphlib
import logging
from collections.abc import Container, Iterable, Mapping, Sequence

import numpy as np

from frnn.preprocess.calibrate import calibrate_series, find_all
from frnn.preprocess.derive import look_back
from frnn.preprocess.layers import in_use, speller
from frnn.preprocess.recipe import MAX_CHANNELS, Recipe, ResolvedRecipe, SignalRecipe
from frnn.preprocess.resample import ordinary_step
from frnn.primitives.errors import InputError, suggest
from frnn.primitives.shot import RawShot, Series
from frnn.sources.source import Source

log = logging.getLogger(__name__)

_SAMPLE = 32
_MAX_DERIVED = 256
_MOST_REPEATS, _HARMLESS_BYTES = 100, 2.5e8

Signals = Mapping[str, SignalRecipe]


def resolve(recipe: Recipe, source: Source, place: str) -> ResolvedRecipe:
    """Raises InputError, naming the source as `place`, if the recipe does not fit it."""
    if not source.shots:
        raise InputError(f"{place}: holds no shots")
    sample = _sample(source, recipe.signals and wanted_names(in_use(recipe)))
    try:
        signals: Signals = in_use(recipe, offered=_names(sample))
        if recipe.window and signals[speller(signals)(recipe.window.signal)].derive:
            raise InputError("window.signal should be a measured signal, not a derived one")
        seen = _examples(source, sample, signals)
        signals = _available(signals, seen)
        steps = {name: _typical_step(examples) for name, examples in seen.items()}
        dt = recipe.dt or _middle([step for step in steps.values() if step])
        if dt is None:
            raise InputError("no shot has two samples to take the time step from; set dt")
        _doubt_milliseconds(dt, steps.values())
        done = {
            name: _complete(name, signals[name], examples, max(dt, steps[name] or dt))
            for name, examples in seen.items()
        }
        for name in _derivation_order(signals):
            done[name] = _complete_derived(name, signals[name], done, dt)
        if (
            not 0
            < sum(signal.channels or 1 for signal in done.values() if signal.keep)
            <= MAX_CHANNELS
        ):
            raise InputError(f"should have from 1 to {MAX_CHANNELS:,} channels; choose `signals`")
        _refuse_oversampling(dt, steps.values(), seen, done, len(source.shots))
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    given = {key: getattr(recipe, key) for key in Recipe.model_fields}
    window = recipe.window and recipe.window.but(signal=speller(signals)(recipe.window.signal))
    found = {"dt": dt, "signals": {name: done[name] for name in signals}, "window": window}
    return ResolvedRecipe(**given | found | {"adjust": {}, "workers": None})


def wanted_names(signals: Signals) -> Container[str]:
    """What to ask a reader for."""
    measured = ((name, signal) for name, signal in signals.items() if not signal.derive)
    return frozenset(key.casefold() for name, signal in measured for key in (name, *signal.aliases))


def _sample(source: Source, wanted: Container[str] | None) -> list[RawShot]:
    shots = []
    for shot in source.shots[:: -(-len(source.shots) // _SAMPLE)]:
        with contextlib.suppress(InputError):  # reported when the shot's own turn comes
            shots.append(source.read(shot, wanted))
    return shots or [source.read(source.shots[0], wanted)]


def _names(shots: Sequence[RawShot]) -> Iterable[str]:
    """Each signal once, in the spelling that came first."""
    names: dict[str, str] = {}
    for shot in shots:
        for name, series in shot.series.items():
            if len(series.time):
                names.setdefault(name.casefold(), name)
    return names.values()


def _examples(
    source: Source, sample: Sequence[RawShot], signals: Signals
) -> dict[str, list[Series]]:
    """Some series of each measured signal. A rare one is looked for beyond the sample."""
    sampled = [find_all(shot, signals) for shot in sample]
    measured = (name for name, signal in signals.items() if not signal.derive)
    seen = {name: [shot[name] for shot in sampled if name in shot] for name in measured}
    for shot in source.shots:
        absent = {name: signals[name] for name, examples in seen.items() if not examples}
        if not absent:
            break
        with contextlib.suppress(InputError):
            raw = source.read(shot, wanted_names(absent))
            seen |= {name: [series] for name, series in find_all(raw, absent).items()}
    if lacking := [name for name in seen if not seen[name] and not signals[name].optional]:
        offered = source.read(sample[0].id).series
        hint = suggest(lacking[0], offered) or f"; signals.{lacking[0]}.optional=true does without"
        raise InputError(f"has no signal named {', '.join(map(repr, lacking))}{hint}")
    if lacking := [name for name in seen if not seen[name] and signals[name].channels]:
        log.warning("no shot has %s, which will be missing throughout", ", ".join(lacking))
    seen = {name: found for name, found in seen.items() if found or signals[name].channels}
    if not any(seen.values()):
        raise InputError("holds no signals")
    return seen


def _available(signals: Signals, measured: Container[str]) -> Signals:
    """Without the optional signals that the source lacks. Those that it has are now required."""
    names = {name for name in signals if name in measured}
    for name in _derivation_order(signals):
        signal = signals[name]
        assert signal.derive is not None
        if not (lacking := set(signal.derive.of) - names):
            names.add(name)
        elif not signal.optional:
            raise InputError(f"has no signal named '{min(lacking)}', from which '{name}' derives")
    return {name: signal.but(optional=False) for name, signal in signals.items() if name in names}


def _typical_step(examples: Sequence[Series]) -> float | None:
    steps = (ordinary_step(series.time) for series in examples)
    step = _middle([step for step in steps if np.isfinite(step)])
    return step and float(f"{step:.4g}")


def _doubt_milliseconds(dt: float, steps: Iterable[float | None]) -> None:
    usual = _middle([step for step in steps if step])
    if usual and dt >= max(0.5, 10 * usual):
        log.warning(
            "dt is %g seconds, where samples come every %g s; for %g ms, set dt=%g",
            *(dt, usual, dt, dt / 1000),
        )


def _refuse_oversampling(
    dt: float,
    steps: Iterable[float | None],
    examples: Mapping[str, Sequence[Series]],
    signals: Signals,
    shots: int,
) -> None:
    """Refuse a time step so far below the source's that it fills memory with repeated samples."""
    finest = min(filter(None, steps), default=dt)
    durations = [np.ptp(series.time) for found in examples.values() for series in found]
    row_bytes = 8 + sum(4 * (s.channels or 1) + 1 for s in signals.values() if s.keep)
    size = shots * float(np.median(durations)) / dt * row_bytes
    if finest > _MOST_REPEATS * dt and size > _HARMLESS_BYTES:
        raise InputError(
            f"is sampled every {finest:g} s at most, so dt={dt:g} would repeat each sample "
            f"{finest / dt:,.0f} times, in about {size / 1e9:,.1f} GB; raise dt"
        )


def _middle(values: Sequence[float]) -> float | None:
    return sorted(values)[len(values) // 2] if values else None


def _complete(
    name: str, signal: SignalRecipe, examples: Sequence[Series], step: float
) -> SignalRecipe:
    if not examples:
        return signal.filled(unit="", max_age=step)
    example = calibrate_series(examples[0], name, signal)
    return signal.filled(unit=example.unit, max_age=step, channels=example.values.shape[1])


def _derivation_order(signals: Signals) -> list[str]:
    operands = {name: signal.derive.of for name, signal in signals.items() if signal.derive}
    if len(operands) > _MAX_DERIVED:
        raise InputError(f"the recipe derives over {_MAX_DERIVED} signals")
    try:
        order = list(graphlib.TopologicalSorter(operands).static_order())
    except graphlib.CycleError as error:
        raise InputError(f"signals derive from each other: {', '.join(error.args[1])}") from None
    return [name for name in order if name in operands]


def _complete_derived(name: str, signal: SignalRecipe, done: Signals, dt: float) -> SignalRecipe:
    assert signal.derive is not None
    look_back(signal.derive, dt)
    channels = {done[operand].channels or 1 for operand in signal.derive.of}
    if len(channels - {1}) > 1:
        raise InputError(f"'{name}' derives from profiles with different numbers of channels")
    return signal.filled(unit="", max_age=dt, channels=max(channels, default=1))
