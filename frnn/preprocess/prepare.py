"""Following a recipe for one whole shot: calibrate, cut to the window, hold and derive."""

from dataclasses import dataclass, replace
from types import ModuleType

import numpy as np

from frnn.preprocess.calibrate import calibrate, calibrate_shot
from frnn.preprocess.derive import make_op
from frnn.preprocess.recipe import ResolvedRecipe, Window
from frnn.preprocess.resample import (
    cadence,
    grid,
    hold,
    least_regular,
    refuse_empty_grid,
    rounding,
)
from frnn.primitives.errors import InputError
from frnn.primitives.shot import Label, RawShot, Series, Shot, ShotId
from frnn.primitives.step import Array, Stage


@dataclass(frozen=True)
class Exclusion:
    """A shot that was left out. Its class is kept, since exclusions can bias a result."""

    id: ShotId
    kind: str
    """clean, disruptive or unlabelled; unknown if the shot could not be read."""
    reason: str
    """These words are the same for every shot that is left out for the same cause."""
    detail: str = ""


def class_of(label: Label | None) -> str:
    return "unlabelled" if label is None else "disruptive" if label.disruptive else "clean"


def prepare(raw: RawShot, recipe: ResolvedRecipe) -> Shot | Exclusion:
    """Put a shot on the grid, from its first sample to its last or to its disruption."""

    def exclude(reason: str, detail: str = "") -> Exclusion:
        return Exclusion(raw.id, class_of(raw.label), reason, detail)

    measured = calibrate_shot(raw, recipe.signals)
    if not measured:
        return exclude("has none of the signals")
    spans = np.array([series.time[[0, -1]] for series in measured.values()])
    if spans[:, 0].max() > spans[:, 1].min():
        return exclude("signals share no time span")
    start, end = spans[:, 0].min(), spans[:, 1].max()
    if recipe.window:
        watched = measured.get(recipe.window.signal)
        inside = _inside(watched, window_level(recipe.window, raw.id.machine))
        if not len(inside):
            reason = f"'{recipe.window.signal}' never reaches the window's threshold"
            return exclude(reason, _peak(watched))
        start, end = inside[0], inside[-1]
    if raw.label and raw.label.disruption is not None:
        end = min(end, raw.label.disruption)
    refuse_empty_grid({name: one.time for name, one in measured.items()}, start, end, recipe.dt)
    time = grid(start, end, recipe.dt)
    if not len(time) or end - start < recipe.min_duration - rounding(end, recipe.dt):
        return exclude("too short", f"{max(end - start, 0):.4g} s")

    names = recipe.kept
    on_grid = _OnGrid(measured, recipe, time)
    values, missing = zip(*(on_grid[name] for name in names), strict=True)
    for name, gaps in zip(names, missing, strict=True):
        if gaps.mean() > recipe.max_missing:
            return exclude("too much is missing", f"{gaps.mean():.0%} of '{name}'")
    sampled = {name: cadence(series, end) for name, series in measured.items()}
    origins = ([sampled[of] for of in recipe.origins(name) if of in sampled] for name in names)
    sampling = np.array(list(map(least_regular, origins)), np.float32)
    gaps = np.stack(missing, axis=1)
    return Shot(raw.id, raw.label, time, np.hstack(values), gaps, raw.date, sampling)


def window_level(window: Window, machine: str) -> float:
    """The magnitude that the window's signal must reach on this machine."""
    if not isinstance(window.threshold, dict):
        return window.threshold
    if machine not in window.threshold:
        raise InputError(f"window.threshold has no value for the machine '{machine}'")
    return window.threshold[machine]


def _inside(series: Series | None, level: float) -> np.ndarray:
    """The times of the samples that reach the window's level."""
    if series is None:
        return np.empty(0)
    size = np.abs(series.values[:, 0])
    return series.time[np.isfinite(size) & (size >= level)]


def window_stage(
    xp: ModuleType, window: Window | None, machine: str, places: dict[str, slice]
) -> Stage:
    """The one-step form of the window. It never closes, since only hindsight knows when to.

    It takes a calibrated sample, in which the signals lie at `places`. It gives whether the shot
    has begun, and whether this may be its first time step, as is true of every one until then.
    """

    def advance(before: Array, sample: Array) -> tuple[Array, tuple[Array, Array]]:
        begun = xp.array(True)
        if window:
            size = abs(sample[places[window.signal].start])
            begun = before | (size >= np.float32(window_level(window, machine)))
        return begun, (begun, ~before)

    return Stage(np.False_, advance)


def _peak(series: Series | None) -> str:
    """Say how high a signal gets, and in which unit, since a wrong unit is a common mistake."""
    if series is None or not np.isfinite(size := np.abs(series.values[:, 0])).any():
        return "(it has no valid sample)"
    peak = f"{size[np.isfinite(size)].max():.4g} {series.unit}"
    return f"(it peaks at {peak.strip()})"


class _OnGrid(dict[str, tuple[np.ndarray, np.ndarray]]):
    """Each signal's held values and gaps, worked out when first asked for."""

    def __init__(self, measured: dict[str, Series], recipe: ResolvedRecipe, time: np.ndarray):
        self._measured, self._recipe, self._time = measured, recipe, time

    def __missing__(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        signal, time, dt = self._recipe.signals[name], self._time, self._recipe.dt
        if signal.derive:
            held = [self[operand] for operand in signal.derive.of]
            operands = (values.astype(np.float64) for values, _ in held)
            with np.errstate(all="ignore"):
                values = calibrate(make_op(signal.derive, dt).apply(time, *operands), signal)
            for _, missing in held:
                values = np.where(missing[:, None], np.nan, values)
            series = Series(time, values)
        else:
            absent = Series(time[:1], np.full((1, signal.channels or 1), np.nan, np.float32))
            series = self._measured.get(name, absent)
        if signal.latency:
            series = replace(series, time=series.time + signal.latency)
        self[name] = hold(series, time, dt, signal.max_age or dt)
        return self[name]
