"""The checks for gaps and for frozen (repeated) values that differ by class.

A network sees both, so they are a leak if a rule that looks at nothing else warns in time.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from frnn.preprocess.audit.findings import Finding, Separation, separate, separate_either_way
from frnn.preprocess.audit.sample import Steps
from frnn.primitives.formatting import listed, milliseconds

LEAK_MARGIN = 0.25
"""The share of disruptions that a rule must warn of, minus its share of false alarms."""
WARNING_MARGIN = 0.1

_ADVICE = {
    "gaps": "Process both classes in the same way, or drop the signal from data.signals",
    "frozen": (
        "Fill gaps in the same way for both classes, keep dt no finer than the signal's own step, "
        "or drop the signal from data.signals"
    ),
}
_ALL_SIGNALS = "the signals together"


class _Contrast(NamedTuple):
    """One way in which the classes may differ."""

    subject: str
    description: str
    separation: Separation
    timely: bool
    """Whether it amounts to a causal alarm, sounding at least `min_warning` ahead."""


def check_gaps(steps: Steps) -> Iterator[Finding]:
    missing = ((name, np.isnan(values)) for name, values in steps.values())
    yield from _check("gaps", "missing", missing, steps)
    yield from _check("frozen", "frozen", steps.frozen(), steps)


def _check(
    kind: str, state: str, flags: Iterable[tuple[str, np.ndarray]], steps: Steps
) -> Iterator[Finding]:
    contrasts = list(_all_contrasts(flags, steps))
    trials = len(contrasts)
    found = [c for c in contrasts if c.separation.is_significant(WARNING_MARGIN, trials)]
    leaks = [c for c in found if c.timely and c.separation.is_significant(LEAK_MARGIN, trials)]
    leaking = {c.subject for c in leaks} | ({_ALL_SIGNALS} if leaks else set())
    others = [c for c in found if c.subject not in leaking]
    ahead = f"{milliseconds(steps.min_warning)} ahead"
    if leaks:
        verdict = f"That alone tells the class at least {ahead}"
        yield Finding(kind, "leak", f"{_describe(leaks, state)}. {verdict}. {_ADVICE[kind]}.")
    if others:
        verdict = f"Alone, that tells little or nothing {ahead}"
        yield Finding(kind, "warning", f"{_describe(others, state)}. {verdict}. {_ADVICE[kind]}.")


def _all_contrasts(flags: Iterable[tuple[str, np.ndarray]], steps: Steps) -> Iterator[_Contrast]:
    """Try each signal that is ever flagged, then all together, for a fault that moves about."""
    together = np.zeros((2, len(steps.time)), np.float32)
    count = 0
    for name, flagged in flags:
        if not flagged.any() or flagged.all():
            continue
        # A diagnostic that starts late must not hide a fault that comes once it is running.
        started = steps.first_step(~flagged)
        delay = np.where(started < 0, steps.lengths, started - steps.first)
        faults = flagged & (steps.index >= steps.per_step(delay))
        yield from _shares(repr(name), flagged, faults, steps)
        yield _late_start(repr(name), delay, steps)
        together += flagged, faults
        count += 1
    if count > 1:
        yield from _shares(_ALL_SIGNALS, together[0] / count, together[1] / count, steps)


def _shares(
    subject: str, flagged: np.ndarray, faults: np.ndarray, steps: Steps
) -> Iterator[_Contrast]:
    """Contrast the share of flagged steps at a shot's start, extremes and end, and overall."""

    def either_way(statistic: np.ndarray, stretch: str, *, timely: bool) -> _Contrast:
        found = separate_either_way(statistic, steps.disruptive)
        extent = f"for over {_share(found.threshold)} of {stretch}"
        return _Contrast(subject, f"{extent} in {found.shares(of_high=True)}", found, timely)

    initial = steps.initial_mean(flagged, steps.long)
    yield either_way(initial, f"the first {milliseconds(steps.long * steps.dt)}", timely=True)
    for window in sorted({1, steps.short, steps.long}):
        span = milliseconds(window * steps.dt)
        often, seldom = steps.trailing_mean(faults, window), -steps.trailing_mean(flagged, window)
        for score, side in (often, "over"), (seldom, "under"):
            found = separate(steps.peak(score, steps.comparable), steps.disruptive)
            extent = f"for {side} {_share(found.threshold)} of a stretch of {span}"
            yield _Contrast(subject, f"{extent} in {found.shares()}", found, timely=True)
        yield either_way(often[steps.last], f"the last {span}", timely=False)

    # Rare faults show in a long shot and not in a short one, so the rates must differ too.
    counts = np.add.reduceat(faults, steps.first, dtype=np.float64)
    classes = steps.disruptive, ~steps.disruptive
    rates = [counts[chosen].sum() / steps.lengths[chosen].sum() for chosen in classes]
    if max(rates) > 2 * min(rates):
        yield either_way(counts / steps.lengths, "the shot", timely=False)


def _late_start(subject: str, delay: np.ndarray, steps: Steps) -> _Contrast:
    """Try an alarm for a signal that has not begun by a time that most clean shots reach."""
    latest = np.minimum(steps.timely_lengths, np.quantile(steps.lengths[~steps.disruptive], 0.1))
    found = separate(np.minimum(delay, latest), steps.disruptive)
    waited = milliseconds(found.threshold * steps.dt)
    return _Contrast(subject, f"for the first {waited} or more in {found.shares()}", found, True)


def _share(threshold: float) -> str:
    return f"{100 * abs(threshold):.3g}%"


def _describe(contrasts: list[_Contrast], state: str) -> str:
    """Describe the widest contrast, and list the other signals that show one."""
    named = [each for each in contrasts if each.subject != _ALL_SIGNALS] or contrasts
    named.sort(key=lambda each: -each.separation.margin)
    first, *rest = dict.fromkeys(each.subject for each in named)
    subject = "The signals, taken together, are" if first == _ALL_SIGNALS else f"{first} is"
    likewise = f"; likewise {listed(rest)}" if rest else ""
    return f"{subject} {state} {named[0].description}{likewise}"
