"""Causal resampling: each step of the grid holds the last sample that had arrived by then.

Nothing here looks ahead, and the label decides only where a shot ends.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from frnn.primitives.errors import InputError
from frnn.primitives.shot import Series

MAX_STEPS = 20_000_000
"""Per shot: over five hours at 1 kHz."""


def rounding(time: np.ndarray | float, dt: float) -> np.ndarray:
    """How far a time may lie from a step of the grid and still be that step.

    Many sources keep times in float32, where 0.1 is 0.10000000149; matched exactly, half of their
    rows would come a whole step late. This is the spacing of float32 at `time`, within reason.
    """
    return np.minimum(np.maximum(np.abs(time), 1.0) * 2.0**-23, dt / 4)


def grid(start: float, end: float, dt: float) -> np.ndarray:
    """The whole multiples of `dt` from `start` to `end`, so no shot's grid depends on its end."""
    if (end - start) / dt > MAX_STEPS:
        raise InputError(
            f"runs from {start:g} s to {end:g} s, over {MAX_STEPS:,} steps of {dt:g} s; "
            "look for a stray time, or raise dt"
        )
    first = math.ceil((start - rounding(start, dt)) / dt)
    last = math.floor((end + rounding(end, dt)) / dt)
    # Dividing by the rate gives 0.35 where multiplying by the step gives 0.35000000000000003.
    return np.arange(first, last + 1) / (1 / dt)


def hold(
    series: Series, time: np.ndarray, dt: float, max_age: float
) -> tuple[np.ndarray, np.ndarray]:
    """Values (steps, channels) on the grid, NaN before the first sample, and missing (steps,).

    Each channel holds its own last finite sample. The signal is missing while the newest of
    those is `max_age` seconds old or more.
    """
    values = series.values.reshape(len(series.time), -1)
    slack = rounding(time, dt)
    arrived = _last_arrived(series.time, time, slack)
    finite, newest = np.isfinite(values), np.arange(len(values))
    if not finite.all():
        last_finite = np.maximum.accumulate(np.where(finite, newest[:, None], -1))
        values = np.where(last_finite < 0, np.nan, np.take_along_axis(values, last_finite, axis=0))
        newest = last_finite.max(axis=1)
    held, newest = values[arrived], np.where(arrived < 0, -1, newest[arrived])
    held[arrived < 0] = np.nan
    missing = (newest < 0) | (time - series.time[newest] >= max_age - slack)
    return held, missing if series.missing is None else missing | series.missing[arrived]


def _last_arrived(samples: np.ndarray, time: np.ndarray, slack: np.ndarray) -> np.ndarray:
    """Index of the sample that each step takes, or -1 before the first.

    A sample stamped just after a step counts only if none is stamped on it, so that a signal
    sampled faster than the slack never lends its future.
    """
    on_or_before = np.searchsorted(samples, time, side="right") - 1
    padded = np.concatenate([[-np.inf], samples, [np.inf]])
    before, after = time - padded[on_or_before + 1], padded[on_or_before + 2] - time
    return on_or_before + ((before > slack) & (after <= slack))


_TAIL_SAMPLES = 5
_UNUSUAL = 0.25
_UNKNOWN = (np.nan, np.nan, np.nan)


def ordinary_step(time: np.ndarray) -> float:
    """The spacing of samples over most of the time, in seconds; NaN for a single sample.

    Weighing by time rather than by rows ignores the dense sampling that some databases add
    before a disruption; a grid that fine would show the label in how often values change.
    """
    gaps = np.diff(time)
    if not len(gaps):
        return np.nan
    if gaps.max() <= 1.1 * gaps.min():
        return float(gaps.mean())
    gaps.sort()
    # A stray time must not outweigh the rest, so no gap counts for more than the third longest.
    covered = np.cumsum(np.minimum(gaps, gaps[-3] if len(gaps) > 3 else gaps[-1]))
    usual = gaps[np.searchsorted(covered, covered[-1] / 2)]
    return float(gaps[np.abs(gaps - usual) <= 0.1 * usual].mean())  # evens out rounded times


def cadence(series: Series, end: float) -> Sequence[float]:
    """A row of `Shot.cadence`, from the samples up to `end`; NaN where there are too few."""
    if series.cadence is not None:
        return series.cadence.tolist()
    time = series.time[: np.searchsorted(series.time, end, side="right")]
    if len(time) < 2:
        return _UNKNOWN
    step, gaps = ordinary_step(time), np.diff(time)
    usual = np.abs(gaps - step) <= _UNUSUAL * step
    unusual = int(np.argmax(usual[::-1]))
    last = sorted(gaps[-_TAIL_SAMPLES:].tolist())
    return step, last[len(last) // 2], float(end - time[-1 - unusual]) if unusual else 0.0


def least_regular(cadences: Iterable[Sequence[float]]) -> Sequence[float]:
    """A derived signal shows the sampling of whichever of its origins changed it the earliest."""
    known = (row for row in cadences if not math.isnan(row[0]))
    return max(known, key=lambda row: row[2], default=_UNKNOWN)
