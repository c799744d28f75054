"""Signals computed from others on the time grid, from the present and the past alone."""

from collections.abc import Iterator, Sequence

import numpy as np

from frnn.preprocess.recipe import Derivation
from frnn.primitives.errors import InputError

MAX_LOOK_BACK = 10_000
"""Steps."""


def derive(how: Derivation, operands: Sequence[np.ndarray], dt: float) -> np.ndarray:
    """From held values (steps, channels) to float64 of that shape; not finite where undefined.

    A difference is per second. A mean or deviation covers as many steps as there have been.
    """
    x, *others = (operand.astype(np.float64) for operand in operands)
    steps = look_back(how, dt)
    with np.errstate(all="ignore"):
        if how.op == "ratio":
            return x / others[0]
        if how.op == "product":
            return x * others[0]
        if how.op == "difference":
            return (x - _delayed(x, steps)) / (steps * dt)
        count = sum(~np.isnan(past) for past in _history(x, steps))
        mean = sum(np.nan_to_num(past) for past in _history(x, steps)) / np.asarray(count)
        if how.op == "mean":
            return mean
        # Summed afresh at each step: a running sum would never recover from one wild sample.
        squares = sum(np.nan_to_num(past - mean) ** 2 for past in _history(x, steps))
        return np.sqrt(squares / np.asarray(count))


def look_back(how: Derivation, dt: float) -> int:
    steps = max(1, round((how.over or 0) / dt))
    if steps > MAX_LOOK_BACK:
        raise InputError(f"a {how.op} over {how.over:g} s looks back over {MAX_LOOK_BACK:,} steps")
    return steps


def _history(x: np.ndarray, steps: int) -> Iterator[np.ndarray]:
    return (_delayed(x, age) for age in range(min(steps, len(x))))


def _delayed(x: np.ndarray, steps: int) -> np.ndarray:
    delayed = np.full_like(x, np.nan)
    delayed[steps:] = x[: max(len(x) - steps, 0)]
    return delayed
