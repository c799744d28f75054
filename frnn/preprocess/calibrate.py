"""One raw signal as its recipe wants it, sample by sample and still on its own time base."""

import functools
import re
from dataclasses import replace
from typing import Any

import numpy as np

from frnn.preprocess.recipe import Grid, SignalRecipe
from frnn.primitives.errors import InputError
from frnn.primitives.shot import RawShot, Series

_POWER_OF_TEN = re.compile(r"^[x*]?\s*10\s*(?:\^|\*\*)\s*\{?([-+]?\d{1,2})\}?|^1e([-+]?\d{1,2})")
_BARE_EXPONENT = re.compile(r"(?<=[A-Za-z])(-?\d)")
_NO_UNIT = {"-", "1", "none", "dimensionless", "unitless"}
# Names, each with at most one small exponent: the library would compute 9**9**9 if asked.
_PLAIN = re.compile(r"(?:[\s*/.·()]|[^\W\d]|%|\b1\b|(?<=[^\W\d]|\))\s*\^-?\d\b){0,64}")


@functools.cache
def conversion(source: str, target: str) -> float:
    """The factor from `source` to `target`. Where either is unknown, values pass unchanged."""
    if source == target or not source or not target:
        return 1.0
    import pint  # slow to load, and seldom needed

    try:
        return float(_quantity(source).m_as(_quantity(target).units) / _quantity(target).magnitude)
    except (pint.PintError, ValueError, TypeError, AssertionError, SyntaxError, OverflowError):
        raise InputError(
            f"'{source}' cannot be converted to '{target}'; "
            "correct its unit, or overrule the source's with source_unit"
        ) from None


def _quantity(unit: str) -> Any:
    """Understands "10^19 m-3" and "1e19/m^3" as well as "kA"."""
    unit, factor = unit.strip(), 1.0
    if power := _POWER_OF_TEN.match(unit):
        unit, factor = unit[power.end() :].strip(" *"), 10.0 ** int(power[1] or power[2])
    unit = _BARE_EXPONENT.sub(r"^\1", re.sub(r"\s*(\*\*|\^)\s*", "^", re.sub("[{}]", "", unit)))
    if unit.casefold() in _NO_UNIT:
        unit = ""
    if not _PLAIN.fullmatch(unit) or unit.count("(") != unit.count(")"):
        raise ValueError(unit)
    unit = unit.replace(".", " ")
    return _registry().Quantity(factor, f"1{unit}" if unit.startswith("/") else unit)


@functools.cache
def _registry() -> Any:
    import pint

    return pint.UnitRegistry()


_FEWEST_PROFILE_POINTS = 3


def find(shot: RawShot, name: str, how: SignalRecipe) -> Series | None:
    """The shot's series for a signal: by its name, else by the first alias that the shot has."""
    by_name = {key.casefold(): series for key, series in shot.series.items() if len(series.time)}
    names = (key.casefold() for key in (name, *how.aliases))
    return next((by_name[key] for key in names if key in by_name), None)


def calibrate_series(series: Series, name: str, how: SignalRecipe) -> Series:
    """(samples, channels) float32 in the recipe's unit, NaN where not to be believed."""
    values = series.values.reshape(len(series.time), -1)
    if how.channel is not None:
        if how.channel >= values.shape[1]:
            raise InputError(f"'{name}' has {values.shape[1]} channels, so none is {how.channel}")
        values = values[:, how.channel, None]
    try:
        _check_overruling(series.unit, how.source_unit)
        factor = conversion(how.source_unit or series.unit, how.unit or "")
    except InputError as error:
        raise InputError(f"'{name}': {error}") from None
    values = calibrate(values, how, factor)
    if how.grid:
        values = _regrid(values, series.coordinates, how.grid)
    if how.channels not in (None, values.shape[1]):
        raise InputError(
            f"'{name}' has {values.shape[1]} channels where {how.channels} are expected; "
            "give it a grid or a channel"
        )
    return replace(series, values=values, unit=how.unit or how.source_unit or series.unit)


def _check_overruling(stated: str, assumed: str | None) -> None:
    """A recipe may correct a unit that is nonsense, but a file in A is not silently one in kA."""
    try:
        clash = conversion(stated, assumed or "") != 1
    except InputError:
        return
    if clash:
        raise InputError(
            f"the source says {stated} and source_unit says {assumed}; set source_unit to null, "
            "and use scale if the source is wrong"
        )


def calibrate(values: np.ndarray, how: SignalRecipe, factor: float = 1.0) -> np.ndarray:
    """Scaled, signed and checked against the valid range, in that order."""
    with np.errstate(over="ignore", invalid="ignore"):  # too large for float32 becomes a gap
        if factor * how.scale != 1:
            values = values.astype(np.float64) * (factor * how.scale)
        values = values.astype(np.float32, copy=False)
        if how.absolute:
            values = np.abs(values)
        low, high = how.valid
        if low is not None:
            values = np.where(values < low, np.nan, values)
        if high is not None:
            values = np.where(values > high, np.nan, values)
    return values


def _regrid(values: np.ndarray, coordinates: np.ndarray | None, grid: Grid) -> np.ndarray:
    """Interpolate each time slice alone, holding its edge values.

    Channels without coordinates are taken to span the grid evenly.
    """
    wanted = np.linspace(grid.start, grid.stop, grid.points)
    if coordinates is None:
        coordinates = np.linspace(grid.start, grid.stop, values.shape[1])
    usable = np.isfinite(coordinates) & np.isfinite(values)
    positions = np.where(usable, coordinates, np.inf)
    order = np.argsort(positions, axis=1, kind="stable")
    positions, values = (np.take_along_axis(part, order, axis=1) for part in (positions, values))
    distinct = np.isfinite(positions)
    distinct[:, 1:] &= positions[:, 1:] != positions[:, :-1]
    result = np.full((len(values), grid.points), np.nan, np.float32)
    for row in np.flatnonzero(distinct.sum(axis=1) >= min(_FEWEST_PROFILE_POINTS, values.shape[1])):
        result[row] = np.interp(wanted, positions[row, distinct[row]], values[row, distinct[row]])
    return result
