"""Gaps and frozen values that differ by class.

A network sees both, so they are a leak if a rule that looks at nothing else warns in time.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from frnn.preprocess.audit.findings import (
    Finding,
    Separation,
    Severity,
    separate,
    separate_either_way,
)
from frnn.preprocess.audit.sample import Steps
from frnn.primitives.formatting import listed, milliseconds

LEAK_MARGIN = 0.25
"""The share of disruptions that a rule must warn of, less its share of false alarms."""
WARNING_MARGIN = 0.1

_CURES = {
    "gaps": "Process both classes in the same way, or drop the signal from data.signals",
    "frozen": (
        "Fill gaps in the same way for both classes, keep dt no finer than the signal's own step, "
        "or drop the signal from data.signals"
    ),
}
_ALL_SIGNALS = "the signals together"

_Tried = tuple[str, Separation, bool]
"""A `_Contrast` without its subject."""


@dataclass(frozen=True)
class _Contrast:
    """One way in which the classes may differ."""

    subject: str
    words: str
    separation: Separation
    timely: bool
    """Whether it amounts to a causal alarm, sounding at least `min_warning` ahead."""


def check_gaps(steps: Steps) -> Iterator[Finding]:
    missing = ((name, np.isnan(values)) for name, values in steps.values())
    yield from _check("gaps", "missing", missing, steps)
    yield from _check("frozen", "frozen", steps.frozen(), steps)


def _check(
    kind: str, state: str, marks: Iterable[tuple[str, np.ndarray]], steps: Steps
) -> Iterator[Finding]:
    contrasts = list(_all_contrasts(state, marks, steps))
    trials = len(contrasts)
    proved = [each for each in contrasts if each.separation.proves(WARNING_MARGIN, trials)]
    leaks = [each for each in proved if each.timely and each.separation.proves(LEAK_MARGIN, trials)]
    leaking = {each.subject for each in leaks} | ({_ALL_SIGNALS} if leaks else set())
    others = [each for each in proved if each.subject not in leaking]
    ahead = f"{milliseconds(steps.min_warning)} ahead"
    if leaks:
        yield _finding(kind, "leak", leaks, f"That alone tells the class at least {ahead}")
    if others:
        yield _finding(kind, "warning", others, f"Alone, that tells little or nothing {ahead}")


def _all_contrasts(
    state: str, marks: Iterable[tuple[str, np.ndarray]], steps: Steps
) -> Iterator[_Contrast]:
    """Each signal that is ever marked, then all at once, for a fault that moves between them."""
    together = np.zeros((2, len(steps.time)), np.float32)
    count = 0
    for name, marked in marks:
        if not marked.any() or marked.all():
            continue
        # A diagnostic that starts late must not hide a fault that comes once it is running.
        started = steps.first_step(~marked)
        delay = np.where(started < 0, steps.lengths, started - steps.first)
        faults = marked & (steps.place >= steps.spread(delay))
        for words, found, timely in (*_shares(marked, faults, steps), _late_start(delay, steps)):
            yield _Contrast(repr(name), f"{state} {words}", found, timely)
        together += marked, faults
        count += 1
    if count > 1:
        for words, found, timely in _shares(together[0] / count, together[1] / count, steps):
            yield _Contrast(_ALL_SIGNALS, f"{state} {words}", found, timely)


def _shares(marked: np.ndarray, faults: np.ndarray, steps: Steps) -> Iterator[_Tried]:
    """The share of marked steps at the opening, at its extremes, at the close and overall."""

    def either_way(figure: np.ndarray, stretch: str, *, timely: bool) -> _Tried:
        found = separate_either_way(figure, steps.disruptive)
        extent = f"for over {_share(found.threshold)} of {stretch}"
        return f"{extent} in {found.shares(of_high=True)}", found, timely

    def span(window: int) -> str:
        return milliseconds(window * steps.dt)

    opening = steps.opening(marked, steps.long)
    yield either_way(opening, f"the first {span(steps.long)}", timely=True)
    for window in sorted({1, steps.short, steps.long}):
        often, seldom = steps.trailing_mean(faults, window), -steps.trailing_mean(marked, window)
        for score, side in (often, "over"), (seldom, "under"):
            found = separate(steps.peak(score, steps.fair), steps.disruptive)
            extent = f"for {side} {_share(found.threshold)} of a stretch of {span(window)}"
            yield f"{extent} in {found.shares()}", found, True
        yield either_way(often[steps.last], f"the last {span(window)}", timely=False)

    # Rare faults show in a long shot and not in a short one, so the rates must differ too.
    counts = np.add.reduceat(faults, steps.first, dtype=np.float64)
    classes = steps.disruptive, ~steps.disruptive
    rates = [counts[chosen].sum() / steps.lengths[chosen].sum() for chosen in classes]
    if max(rates) > 2 * min(rates):
        yield either_way(counts / steps.lengths, "the shot", timely=False)


def _late_start(delay: np.ndarray, steps: Steps) -> _Tried:
    """An alarm if the signal has not begun by a time that most clean shots live to see."""
    latest = np.minimum(steps.timely_lengths, np.quantile(steps.lengths[~steps.disruptive], 0.1))
    found = separate(np.minimum(delay, latest), steps.disruptive)
    waited = milliseconds(found.threshold * steps.dt)
    return f"for the first {waited} or more in {found.shares()}", found, True


def _share(threshold: float) -> str:
    return f"{100 * abs(threshold):.3g}%"


def _finding(kind: str, severity: Severity, contrasts: list[_Contrast], verdict: str) -> Finding:
    named = [each for each in contrasts if each.subject != _ALL_SIGNALS] or contrasts
    named.sort(key=lambda each: -each.separation.margin)
    first, *rest = dict.fromkeys(each.subject for each in named)
    subject = "The signals, taken together, are" if first == _ALL_SIGNALS else f"{first} is"
    likewise = f"; likewise {listed(rest)}" * bool(rest)
    return Finding(
        kind, severity, f"{subject} {named[0].words}{likewise}. {verdict}. {_CURES[kind]}."
    )
