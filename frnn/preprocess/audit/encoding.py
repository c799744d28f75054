"""Signals that were made from the label.

No threshold shows it where shots differ by more than the step, but lining them up does.

A precursor predicts disruptions too, so skill alone proves nothing. What gives a leak away is
knowledge that a plasma does not have: the class from the first step on, or the time left to
within a few steps. Instabilities grow at their own pace in every shot.
"""

from collections.abc import Iterator

import numpy as np

from frnn.evaluate.alarms import TIME_TOLERANCE
from frnn.preprocess.audit.findings import Finding, separate, separate_either_way
from frnn.preprocess.audit.sample import Steps
from frnn.primitives.formatting import milliseconds

JUMP_MARGIN = 0.4
QUENCH = 0.03
"""Seconds. This near its end, a disruption itself is punctual and plain to see."""


def find_jump(values: np.ndarray, steps: Steps) -> str | None:
    """In words, if most disruptive shots have their sharpest change at one lead."""
    for window in sorted({1, steps.short}):
        half = steps.trailing_mean(values, window) / 2  # so that differences fit float32
        change = np.full_like(half, np.nan)
        change[window:] = half[window:] - half[:-window]
        change[steps.place < 2 * window - 1] = np.nan
        for sign, verb in (1, "rise"), (-1, "fall"):
            if words := _punctual(sign * change, window, steps):
                return f"has its sharpest {verb} {words}, which is more punctual than any precursor"
    return None


def _punctual(change: np.ndarray, window: int, steps: Steps) -> str | None:
    width = (2 + window / 2) * steps.dt
    events, leads = _sharpest(change, steps.lead, steps)
    start = _commonest(leads[steps.disruptive], width)

    def near(leads: np.ndarray) -> np.ndarray:
        return (leads >= start) & (leads < start + width)

    gathered = near(leads) & steps.disruptive
    if gathered.sum() < JUMP_MARGIN * steps.disruptive.sum() or steps.is_the_clock(
        events[gathered]
    ):
        return None
    # A clean shot may do the same before its own end, or at the same time of the programme.
    ends = steps.end.copy()
    ends[~steps.disruptive] = np.resize(ends[steps.disruptive], (~steps.disruptive).sum())
    _, borrowed = _sharpest(change, steps.spread(ends) - steps.time, steps)
    found = separate((near(leads) | near(borrowed)).astype(float), steps.disruptive)
    if not found.proves(JUMP_MARGIN, 4 * len(steps.signals) * int(steps.disruptive.sum())):
        return None
    lead = np.median(leads[gathered]) + (window - 1) * steps.dt
    return f"{milliseconds(round(lead, 3))} before the end in {found.shares()}"


def _sharpest(change: np.ndarray, lead: np.ndarray, steps: Steps) -> tuple[np.ndarray, np.ndarray]:
    """Each shot's step of largest change, and its lead: NaN if still growing when last seen."""
    seen = lead >= max(steps.min_warning, QUENCH) - TIME_TOLERANCE
    peak = steps.peak(change, seen)
    at = steps.first_step(seen & (change == steps.spread(np.where(peak > 0, peak, np.nan))))
    passed = (at >= 0) & (at < steps.last) & seen[np.minimum(at + 1, steps.last)]
    return at, np.where(passed, lead[at], np.nan)


def _commonest(leads: np.ndarray, width: float) -> float:
    """The start of the interval that holds the most leads."""
    known = np.sort(leads[~np.isnan(leads)])
    held = known.searchsorted(known + width) - np.arange(len(known))
    return float(known[held.argmax()]) if len(known) else np.nan


NEARLY_PERFECT = 0.9
"""A margin between the classes, or a rank correlation."""
PUNCTUAL = 0.25
"""The quartiles of the warning times lie within this share of their median of each other."""

_FEWEST_SHOTS = 8
_POINTS = 5_000
_CURE = "Drop it from data.signals, or compute it from past measurements only"


def check_encoding(steps: Steps) -> Iterator[Finding]:
    for name, values in steps.values():
        leak = _countdown(values, steps)
        doubt = None
        if steps.has_both and not leak:
            leak, doubt = _threshold(values, steps)
            leak = _flag(values, steps) or leak or find_jump(values, steps)
        if leak:
            yield Finding("encoded_label", "leak", f"{name!r} {leak}. {_CURE}.")
        elif doubt:
            cure = "Check that it is known in real time, and if not, drop it from data.signals"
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
            if steps.is_the_clock(alarms):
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


def _rank_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """The size of Spearman's coefficient; 0 if either is constant or empty."""
    ranks = []
    for values in first, second:
        _, place, counts = np.unique(values, return_inverse=True, return_counts=True)
        if len(counts) < 2:
            return 0.0
        ranks.append((counts.cumsum() - counts / 2)[place])
    return abs(float(np.corrcoef(ranks[0], ranks[1])[0, 1]))


def _side(above: bool) -> str:
    return "above" if above else "below"
