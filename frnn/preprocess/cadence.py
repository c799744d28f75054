"""How a signal was sampled, which resampling hides and the audit needs to know."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from frnn.primitives.shot import Series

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
