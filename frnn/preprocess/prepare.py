"""Following a recipe for one shot."""

from dataclasses import dataclass, replace

import numpy as np

from frnn.preprocess.calibrate import calibrate, calibrate_series, find
from frnn.preprocess.derive import derive
from frnn.preprocess.recipe import ResolvedRecipe, Window
from frnn.preprocess.resample import cadence, grid, hold, least_regular, rounding
from frnn.primitives.errors import InputError
from frnn.primitives.shot import Label, RawShot, Series, Shot, ShotId


@dataclass(frozen=True)
class Exclusion:
    """A shot that was left out. Its class is kept, since exclusions can bias a result."""

    id: ShotId
    kind: str
    """clean, disruptive or unlabelled; unknown if the shot could not be read."""
    reason: str
    """The same words for every shot left out for the same cause."""
    detail: str = ""


def class_of(label: Label | None) -> str:
    return "unlabelled" if label is None else "disruptive" if label.disruptive else "clean"


def prepare(raw: RawShot, recipe: ResolvedRecipe) -> Shot | Exclusion:
    """Put a shot on the grid, from its first sample to its last or to its disruption."""

    def exclude(reason: str, detail: str = "") -> Exclusion:
        return Exclusion(raw.id, class_of(raw.label), reason, detail)

    measured = {
        name: calibrate_series(series, name, how)
        for name, how in recipe.signals.items()
        if not how.derive and (series := find(raw, name, how))
    }
    if not measured:
        return exclude("has none of the signals")
    spans = np.array([series.time[[0, -1]] for series in measured.values()])
    if spans[:, 0].max() > spans[:, 1].min():
        return exclude("signals share no time span")
    start, end = spans[:, 0].min(), spans[:, 1].max()
    if recipe.window:
        watched = measured.get(recipe.window.signal)
        inside = _inside(recipe.window, watched, raw.id.machine)
        if not len(inside):
            reason = f"'{recipe.window.signal}' never reaches the window's threshold"
            return exclude(reason, _peak(watched))
        start, end = inside[0], inside[-1]
    if raw.label and raw.label.disruption is not None:
        end = min(end, raw.label.disruption)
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


def _inside(window: Window, series: Series | None, machine: str) -> np.ndarray:
    """Times of the samples that reach the threshold."""
    threshold = window.threshold
    if isinstance(threshold, dict):
        if machine not in threshold:
            raise InputError(f"window.threshold has no value for the machine '{machine}'")
        threshold = threshold[machine]
    if series is None:
        return np.empty(0)
    size = np.abs(series.values[:, 0])
    return series.time[np.isfinite(size) & (size >= threshold)]


def _peak(series: Series | None) -> str:
    """With its unit, since a threshold in another one is the usual cause."""
    if series is None or not np.isfinite(size := np.abs(series.values[:, 0])).any():
        return "(it has no valid sample)"
    peak = f"{size[np.isfinite(size)].max():.4g} {series.unit}"
    return f"(it peaks at {peak.strip()})"


class _OnGrid(dict[str, tuple[np.ndarray, np.ndarray]]):
    """Each signal's held values and gaps, worked out when first asked for."""

    def __init__(self, measured: dict[str, Series], recipe: ResolvedRecipe, time: np.ndarray):
        self._measured, self._recipe, self._time = measured, recipe, time

    def __missing__(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        how, time, dt = self._recipe.signals[name], self._time, self._recipe.dt
        if how.derive and how.derive.op == "time":
            series = Series(time, calibrate(time[:, None], how))
        elif how.derive:
            operands, gaps = zip(*(self[operand] for operand in how.derive.of), strict=True)
            values = calibrate(derive(how.derive, operands, dt), how)
            series = Series(time, np.where(np.any(gaps, axis=0)[:, None], np.nan, values))
        else:
            absent = Series(time[:1], np.full((1, how.channels or 1), np.nan, np.float32))
            series = self._measured.get(name, absent)
        if how.latency:
            series = replace(series, time=series.time + how.latency)
        self[name] = hold(series, time, dt, how.max_age or dt)
        return self[name]
