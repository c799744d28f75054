"""Causal resampling: each step of the grid holds the last sample that had arrived by then.

Nothing here looks ahead, and the label decides only where a shot ends.
"""

import math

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
