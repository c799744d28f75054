"""A step at a fixed time before the disruption, on top of whatever the signal does anyway.

No threshold shows it where shots differ by more than the step, but lining them up does.
"""

import numpy as np

from frnn.audit.separation import separate
from frnn.audit.steps import Steps
from frnn.evaluate.alarms import TIME_TOLERANCE
from frnn.primitives.wording import milliseconds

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
