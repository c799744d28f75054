"""Signals that were made from the label.

A precursor predicts disruptions too, so skill alone proves nothing. What gives a leak away is
knowledge that a plasma does not have: the class from the first step on, or the time left to
within a few steps. Instabilities grow at their own pace in every shot.
"""

from collections.abc import Iterator

import numpy as np

from frnn.audit.findings import Finding
from frnn.audit.separation import Separation, separate, separate_either_way
from frnn.audit.steps import Steps
from frnn.evaluate.alarms import TIME_TOLERANCE
from frnn.evaluate.wording import milliseconds

NEARLY_PERFECT = 0.9
"""A margin between the classes, or a rank correlation."""
PUNCTUAL = 0.25
"""The quartiles of the warning times lie within this share of their median of each other."""
JUMP_MARGIN = 0.4
QUENCH = 0.03
"""Seconds. This near its end, a disruption itself is punctual and plain to see."""

_FEWEST_SHOTS = 8
_POINTS = 5_000
_CURE = "Leave it out with signals, or compute it from past measurements only"


def check_encoding(steps: Steps) -> Iterator[Finding]:
    for name, values in steps.values():
        leak = _countdown(values, steps)
        doubt = None
        if steps.has_both and not leak:
            leak, doubt = _threshold(values, steps)
            leak = _flag(values, steps) or leak or _jump(values, steps)
        if leak:
            yield Finding("encoded_label", "leak", f"{name!r} {leak}. {_CURE}.")
        elif doubt:
            cure = "Check that it is known in real time, and if not, leave it out with signals"
            yield Finding("encoded_label", "warning", f"{name!r} {doubt}. {cure}.")


def _countdown(values: np.ndarray, steps: Steps) -> str | None:
    """A monotone function of the time left, which neither the clock nor clean shots explain."""
    points = np.unique(np.linspace(0, len(values) - 1, _POINTS).astype(int))
    points = points[~np.isnan(values[points])]
    shots = steps.last.searchsorted(points)
    disruptive, clean = points[steps.disruptive[shots]], points[~steps.disruptive[shots]]
    if len(np.unique(shots[steps.disruptive[shots]])) < _FEWEST_SHOTS:
        return None
    by_lead = _rank_correlation(values[disruptive], steps.lead[disruptive])
    if by_lead < NEARLY_PERFECT:
        return None
    by_clock = _rank_correlation(values[disruptive], steps.time[disruptive])
    in_clean = _rank_correlation(values[clean], steps.lead[clean])
    if 1 - by_lead >= (1 - by_clock) / 2 - 1e-3 or in_clean > 0.5:
        return None
    return f"follows the time left to the disruption, with a rank correlation of {by_lead:.3f}"


def _flag(values: np.ndarray, steps: Steps) -> str | None:
    """A level that tells the class as soon as the shot begins."""
    for window in 1, max(1, steps.long // 2):
        found = separate_either_way(steps.opening(values, window), steps.disruptive)
        if found.proves(NEARLY_PERFECT, 2 * len(steps.signals)):
            return (
                f"tells the class from the start: over the first {milliseconds(window * steps.dt)} "
                f"it is {_side(found.above)} {found.threshold:.4g} in {found.shares()}"
            )
    return None


def _threshold(values: np.ndarray, steps: Steps) -> tuple[str | None, str | None]:
    """A threshold that is nearly always right: a leak if it is also punctual, else a doubt."""
    doubt = None
    for window in sorted({1, steps.short}):
        mean = steps.trailing_mean(values, window)
        for sign in 1, -1:
            found = separate(steps.peak(sign * mean, steps.fair), steps.disruptive)
            if not found.proves(NEARLY_PERFECT, 4 * len(steps.signals)):
                continue
            beyond = steps.timely & (sign * mean > np.float64(found.threshold))
            alarms = steps.first_step(beyond)[steps.disruptive]
            alarms = alarms[alarms >= 0]
            if _is_the_clock(alarms, steps):
                continue
            low, middle, high = np.quantile(steps.lead[alarms], [0.25, 0.5, 0.75])
            words = (
                f"goes {_side(sign > 0)} {sign * found.threshold:.4g} in {found.shares()}, "
                f"{milliseconds(low)} to {milliseconds(high)} ahead (quartiles)"
            )
            if middle >= QUENCH and high - low <= max(PUNCTUAL * middle, 1.01 * steps.dt):
                return f"{words}, which is more punctual than any precursor", None
            doubt = doubt or f"{words}, which is remarkably good for one signal"
    return None, doubt


def _is_the_clock(alarms: np.ndarray, steps: Steps) -> bool:
    """Whether the alarms come at one time of the shot, by which clean shots have ended."""
    spreads = [np.ptp(np.quantile(by[alarms], [0.25, 0.75])) for by in (steps.time, steps.lead)]
    outlasts = np.median(steps.time[alarms]) >= np.median(steps.end[~steps.disruptive])
    return bool(outlasts and spreads[0] <= spreads[1] + steps.dt / 2)


def _jump(values: np.ndarray, steps: Steps) -> str | None:
    """A step at a fixed time before the disruption, on top of whatever the signal does anyway."""
    best, words = Separation(), None
    lead = steps.matched_lead
    before = lead >= max(steps.min_warning, QUENCH) - TIME_TOLERANCE
    for window in sorted({1, steps.short}):
        half = steps.trailing_mean(values, window) / 2  # so that differences fit float32
        change = np.full_like(half, np.nan)
        change[window:] = half[window:] - half[:-window]
        seen = before & (steps.place >= 2 * window - 1)
        for sign, verb in (1, "rise"), (-1, "fall"):
            leads = _steepest(sign * change, seen, steps) + (window - 1) * steps.dt
            usual, near = _commonest(leads, steps, (2 + window / 2) * steps.dt)
            found = separate(near.astype(float), steps.disruptive)
            trials = 4 * len(steps.signals) * int(steps.disruptive.sum())
            if found.proves(max(JUMP_MARGIN, best.margin), trials):
                best = found
                words = f"has its sharpest {verb} {milliseconds(round(usual, 3))} before the end"
    return words and f"{words} in {best.shares()}, which is more punctual than any precursor"


def _steepest(change: np.ndarray, seen: np.ndarray, steps: Steps) -> np.ndarray:
    """(shots,): the lead of the largest change; NaN if it is still growing when last seen."""
    peak = steps.peak(change, seen)
    at = steps.first_step(seen & (change == steps.spread(np.where(peak > 0, peak, np.nan))))
    passed = (at >= 0) & seen[np.minimum(at + 1, steps.last)] & (at < steps.last)
    return np.where(passed, steps.matched_lead[at], np.nan)


def _commonest(leads: np.ndarray, steps: Steps, width: float) -> tuple[float, np.ndarray]:
    """The lead at which most disruptive shots gather, and which shots of either class lie there."""
    known = np.sort(leads[steps.disruptive & ~np.isnan(leads)])
    if not len(known):
        return np.nan, np.zeros(len(leads), bool)
    start = known[(known.searchsorted(known + width) - np.arange(len(known))).argmax()]
    near = (leads >= start) & (leads < start + width)
    return float(np.median(leads[near & steps.disruptive])), near


def _rank_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """The size of Spearman's coefficient; 0 if either is constant or empty."""
    ranks = []
    for values in first, second:
        _, place, counts = np.unique(values, return_inverse=True, return_counts=True)
        if len(counts) < 2:
            return 0.0
        ranks.append((counts.cumsum() - counts / 2)[place])
    return abs(float(np.corrcoef(*ranks)[0, 1]))


def _side(above: bool) -> str:
    return "above" if above else "below"
