"""Following a recipe for one shot."""

from dataclasses import dataclass, replace

import numpy as np

from frnn.preprocess.recipe import ResolvedRecipe, SignalRecipe
from frnn.preprocess.resample import grid, hold, rounding
from frnn.preprocess.survey import find, wanted_names
from frnn.primitives.errors import InputError
from frnn.primitives.shot import Label, RawShot, Series, Shot, ShotId
from frnn.sources.source import Source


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


def read_and_prepare(
    source: Source, shot: ShotId, recipe: ResolvedRecipe, place: str
) -> Shot | Exclusion:
    raw = None
    try:
        raw = source.read(shot, wanted_names(recipe))
        return prepare(raw, recipe)
    except InputError as error:
        if recipe.unreadable == "skip":
            kind = class_of(raw.label) if raw else "unknown"
            return Exclusion(shot, kind, "unreadable", str(error))
        cause = f"{place}, {shot}: {error}" if raw else error  # a reader names the place itself
        raise InputError(f"{cause} (unreadable=skip would leave this shot out)") from error


def prepare(raw: RawShot, recipe: ResolvedRecipe) -> Shot | Exclusion:
    """Put a shot on the grid, from its first sample to its last or to its disruption."""
    series = {name: _condition(raw, name, how) for name, how in recipe.signals.items()}
    return _resample(raw, series, recipe)


def _condition(raw: RawShot, name: str, how: SignalRecipe) -> Series | None:
    """A signal as float32, with NaN for every sample that is not to be believed."""
    series = find(raw, name, how)
    if series is None:
        return None
    if series.values[0].size != how.channels:
        raise InputError(f"'{name}' has {series.values[0].size} channels, not {how.channels}")
    with np.errstate(over="ignore"):  # too large for float32 becomes infinite, and so a gap
        values = series.values.astype(np.float32, copy=False)
    if how.absolute:
        values = np.abs(values)
    low, high = how.valid
    if low is not None:
        values = np.where(values < low, np.nan, values)
    if high is not None:
        values = np.where(values > high, np.nan, values)
    return replace(series, values=values)


def _resample(
    raw: RawShot, signals: dict[str, Series | None], recipe: ResolvedRecipe
) -> Shot | Exclusion:
    def exclude(reason: str, detail: str = "") -> Exclusion:
        return Exclusion(raw.id, class_of(raw.label), reason, detail)

    spans = np.array([series.time[[0, -1]] for series in signals.values() if series])
    if not len(spans):
        return exclude("has none of the signals")
    if spans[:, 0].max() > spans[:, 1].min():
        return exclude("signals share no time span")
    start, end = spans[:, 0].min(), spans[:, 1].max()
    if raw.label and raw.label.disruption is not None:
        end = min(end, raw.label.disruption)
    time = grid(start, end, recipe.dt)
    if not len(time) or end - start < recipe.min_duration - rounding(end, recipe.dt):
        return exclude("too short", f"{max(end - start, 0):.4g} s")

    values, missing = [], []
    for name, how in recipe.signals.items():
        series = signals[name] or Series(time[:1], np.full((1, how.channels or 1), np.nan, "f4"))
        held, gaps = hold(series, time, recipe.dt, how.max_age or recipe.dt)
        if gaps.mean() > recipe.max_missing:
            return exclude("too much is missing", f"{gaps.mean():.0%} of '{name}'")
        values.append(held)
        missing.append(gaps)
    return Shot(raw.id, raw.label, time, np.hstack(values), np.stack(missing, axis=1), raw.date)
