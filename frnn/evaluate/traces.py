"""Fitting long and unruly traces into a small figure without hiding what matters in them."""

import numpy as np

OUTLIER_JUMP = 10
"""In a trace's outer 5%, a value is wild if it alone would widen the scale this many times."""


def extreme_steps(values: np.ndarray, bins: int) -> np.ndarray:
    """The steps to draw: both ends, and the lowest and highest of each of `bins` stretches."""
    if len(values) <= 2 * bins:
        return np.arange(len(values))
    width = -(-len(values) // bins)
    stretches = np.pad(values, (0, -len(values) % width), mode="edge").reshape(-1, width)
    gaps = np.isnan(stretches)
    starts = width * np.arange(len(stretches))
    lowest = starts + np.where(gaps, np.inf, stretches).argmin(axis=1)
    highest = starts + np.where(gaps, -np.inf, stretches).argmax(axis=1)
    return np.unique(np.concatenate([[0], lowest, highest, [len(values) - 1]]))


def extreme_rows(values: np.ndarray, bins: int) -> np.ndarray:
    """Shrink (rows, columns) to at most `bins` rows, keeping what strays most in each stretch."""
    starts = _stretch_starts(len(values), bins)
    lowest, highest = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
    known = ~np.isnan(values)
    total = np.add.reduceat(np.where(known, values, 0), starts)
    mean = total / np.maximum(np.add.reduceat(known, starts), 1)
    return np.where(highest - mean >= mean - lowest, highest, lowest)


def share_true(flags: np.ndarray, bins: int) -> np.ndarray:
    """The share of true flags in each of at most `bins` stretches."""
    starts = _stretch_starts(len(flags), bins)
    return np.add.reduceat(flags, starts) / np.diff(starts, append=len(flags))


def plausible_range(values: np.ndarray) -> tuple[float, float]:
    """The lowest and highest of values not all NaN, leaving out wild ones; never of zero width.

    A wild value stands apart from the rest. A mode that grows a thousandfold in the last few
    per cent of a shot passes through the values between, and stays on scale.
    """
    known = np.sort(values[~np.isnan(values)])
    tail = len(known) // 20 + 1
    low = _last_before_jump(known[:tail][::-1], origin=known[-tail])
    high = _last_before_jump(known[-tail:], origin=known[tail - 1])
    margin = 0.0 if high > low else abs(low) / 10 or 1.0
    return low - margin, high + margin


def unrest(values: np.ndarray, recent: slice) -> float:
    """How far (steps, channels) moves over the `recent` steps, as a share of its whole range."""
    if np.isnan(values[recent]).all():
        return 0.0
    low, high = plausible_range(values)
    stretch = values[recent].clip(low, high)
    moved = np.fmax.reduce(stretch) - np.fmin.reduce(stretch)
    return float(np.nanmean(moved) / (high - low))


def _last_before_jump(outwards: np.ndarray, origin: float) -> float:
    reach = np.abs(outwards - origin)
    jumps = (reach[1:] > OUTLIER_JUMP * reach[:-1]) & (reach[:-1] > 0)
    return float(outwards[jumps.argmax() if jumps.any() else -1])


def _stretch_starts(length: int, bins: int) -> np.ndarray:
    return np.linspace(0, length, min(length, bins), endpoint=False).astype(int)
