"""Gaps and frozen values that differ by class.

A network sees both, so they are a leak if a rule that looks at nothing else warns in time.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from frnn.audit.findings import Finding, Severity, listed
from frnn.audit.separation import Separation, separate, separate_either_way
from frnn.audit.steps import Steps
from frnn.evaluate.wording import milliseconds

LEAK_MARGIN = 0.25
"""The share of disruptions that a rule must warn of, less its share of false alarms."""
WARNING_MARGIN = 0.1

_CURES = {
    "gaps": "Fetch and process both classes in the same way, or leave the signal out with signals",
    "frozen": (
        "Fill gaps in the same way for both classes, keep dt no finer than the signal's own step, "
        "or leave the signal out with signals"
    ),
}
_ALL_SIGNALS = "the signals together"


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
    contrasts = [
        contrast
        for subject, marked in _subjects(marks, steps)
        for contrast in _contrasts(subject, state, marked, steps)
    ]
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


def _subjects(
    marks: Iterable[tuple[str, np.ndarray]], steps: Steps
) -> Iterator[tuple[str, np.ndarray]]:
    """Each signal that is ever marked, then all at once, for a fault that moves between them."""
    together, count = np.zeros(len(steps.time), np.float32), 0
    for name, marked in marks:
        if marked.any() and not marked.all():
            yield repr(name), marked
            together += marked
            count += 1
    if count > 1:
        yield _ALL_SIGNALS, together


def _contrasts(subject: str, state: str, marked: np.ndarray, steps: Steps) -> Iterator[_Contrast]:
    def either_way(figure: np.ndarray, when: str, *, timely: bool) -> _Contrast:
        found = separate_either_way(figure, steps.disruptive)
        return _Contrast(subject, f"{state} {when} in {found.shares(of_high=True)}", found, timely)

    def span(window: int) -> str:
        return milliseconds(window * steps.dt)

    opening = steps.opening(marked, steps.long)
    yield either_way(opening, f"for more of the first {span(steps.long)}", timely=True)

    # A diagnostic that starts late must not hide a gap that opens once it is running.
    started = steps.first_step(marked == 0) if marked.dtype == bool else steps.first
    running = steps.place >= steps.spread(np.where(started < 0, 0, started - steps.first))
    trace = np.where(running, marked, np.float32(np.nan))
    for window in sorted({1, steps.short, steps.long}):
        share = steps.trailing_mean(trace, window)
        for sign, amount in (1, "more"), (-1, "less"):
            peak = np.nan_to_num(steps.peak(sign * share, steps.fair), nan=-len(steps.signals))
            found = separate(peak, steps.disruptive)
            words = f"{state} for {amount} of some {span(window)} in {found.shares()}"
            yield _Contrast(subject, words, found, timely=True)
        yield either_way(share[steps.last], f"for more of the last {span(window)}", timely=False)

    # Rare events show in a long shot and not in a short one, so the rates must differ too.
    counts = np.add.reduceat(marked * running, steps.first, dtype=np.float64)
    rates = [
        counts[of].sum() / steps.lengths[of].sum() for of in (steps.disruptive, ~steps.disruptive)
    ]
    if max(rates) > 2 * min(rates):
        yield either_way(counts / steps.lengths, "for more of the shot", timely=False)


def _finding(kind: str, severity: Severity, contrasts: list[_Contrast], verdict: str) -> Finding:
    named = [each for each in contrasts if each.subject != _ALL_SIGNALS] or contrasts
    named.sort(key=lambda each: -each.separation.margin)
    first, *rest = dict.fromkeys(each.subject for each in named)
    subject = "The signals, taken together, are" if first == _ALL_SIGNALS else f"{first} is"
    likewise = f"; likewise {listed(rest)}" * bool(rest)
    return Finding(
        kind, severity, f"{subject} {named[0].words}{likewise}. {verdict}. {_CURES[kind]}."
    )
