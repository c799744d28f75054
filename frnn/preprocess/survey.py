"""Filling in what a recipe leaves open, from a sample of the source's shots."""

import contextlib
from collections.abc import Container, Iterable, Sequence

import numpy as np

from frnn.preprocess.recipe import MAX_CHANNELS, Recipe, ResolvedRecipe, SignalRecipe
from frnn.primitives.errors import InputError, suggest
from frnn.primitives.shot import RawShot, Series
from frnn.sources.source import Source

_SAMPLE = 32


def resolve(recipe: Recipe, source: Source, place: str) -> ResolvedRecipe:
    """Raises InputError, naming the source as `place`, if no shot has a signal of the recipe."""
    if not source.shots:
        raise InputError(f"{place}: holds no shots")
    found = _sample(source, wanted_names(recipe))
    signals = recipe.signals or dict.fromkeys(_names(found), SignalRecipe())
    if not signals:
        raise InputError(f"{place}: holds no signals")
    seen = {name: _examples(source, found, name, how) for name, how in signals.items()}
    if absent := [name for name, examples in seen.items() if not examples]:
        offered = source.read(found[0].id).series
        hint = suggest(absent[0], offered)
        raise InputError(f"{place}: has no signal named {', '.join(map(repr, absent))}{hint}")
    steps = {name: ordinary_step(examples) for name, examples in seen.items()}
    known_steps = sorted(step for step in steps.values() if step)
    if recipe.dt is None and not known_steps:
        raise InputError(f"{place}: no shot has two samples to take the time step from; set dt")
    dt = recipe.dt or known_steps[len(known_steps) // 2]
    completed = {
        name: _complete(how, seen[name][0], max(dt, steps[name] or dt))
        for name, how in signals.items()
    }
    if sum(how.channels or 1 for how in completed.values()) > MAX_CHANNELS:
        raise InputError(f"{place}: holds over {MAX_CHANNELS:,} channels; choose some with signals")
    given = {key: getattr(recipe, key) for key in Recipe.model_fields}
    return ResolvedRecipe(**given | {"dt": dt, "signals": completed})


def wanted_names(recipe: Recipe) -> Container[str] | None:
    """What to ask a reader for."""
    if recipe.signals is None:
        return None
    return {key.casefold() for name, how in recipe.signals.items() for key in (name, *how.aliases)}


def find(shot: RawShot, name: str, how: SignalRecipe) -> Series | None:
    """The shot's series for a signal: by its name, else by the first alias that the shot has."""
    by_name = {key.casefold(): series for key, series in shot.series.items() if len(series.time)}
    names = (key.casefold() for key in (name, *how.aliases))
    return next((by_name[key] for key in names if key in by_name), None)


def ordinary_step(examples: Sequence[Series]) -> float | None:
    """The spacing of samples over most of the time, to four figures.

    Weighing by time rather than by rows ignores the dense sampling that some databases add
    before a disruption; a grid that fine would show the label in how often values change.
    """
    steps = []
    for series in examples:
        gaps = np.sort(np.diff(series.time))
        if len(gaps):
            # A few long pauses must not outweigh the sampling either.
            covered = np.cumsum(np.minimum(gaps, gaps[int(0.95 * (len(gaps) - 1))]))
            usual = gaps[np.searchsorted(covered, covered[-1] / 2)]
            steps.append(gaps[np.abs(gaps - usual) <= 0.1 * usual].mean())
    return float(f"{sorted(steps)[len(steps) // 2]:.4g}") if steps else None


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
        for name in shot.series:
            names.setdefault(name.casefold(), name)
    return names.values()


def _examples(
    source: Source, sample: Sequence[RawShot], name: str, how: SignalRecipe
) -> list[Series]:
    if examples := [series for shot in sample if (series := find(shot, name, how))]:
        return examples
    wanted = wanted_names(Recipe(signals={name: how}))
    for shot in source.shots:  # a rare signal may have escaped the sample
        with contextlib.suppress(InputError):
            if series := find(source.read(shot, wanted), name, how):
                return [series]
    return []


def _complete(how: SignalRecipe, example: Series, step: float) -> SignalRecipe:
    inferred = {"unit": example.unit, "max_age": step, "channels": example.values[0].size}
    return how.model_copy(
        update={key: value for key, value in inferred.items() if getattr(how, key) is None}
    )
