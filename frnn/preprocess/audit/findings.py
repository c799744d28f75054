"""What an audit reports, and the statistical test behind its findings.

Each shot gives one figure, so the steps of a shot never pass for independent evidence. This is
the Kolmogorov-Smirnov test, made to hold for ties, rare events and small or unequal classes.
"""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np

from frnn.primitives.formatting import percent

Severity = Literal["leak", "warning"]


@dataclass(frozen=True)
class Finding:
    kind: str
    """The check that raised it, such as `sampling` or `gaps`."""
    severity: Severity
    """A leak can lift a score with no physics behind it; a warning deserves a look."""
    message: str
    """The measured figure, and what would cure it."""


@dataclass(frozen=True)
class Coverage:
    """How much there is of one signal in one class of shots."""

    present: float
    """The share of shots that have any of it."""
    missing: float
    """The share of steps at which it is missing, counting the shots that have none."""


@dataclass(frozen=True)
class Audit:
    """Classes are `disruptive`, `clean` and `unlabelled`; one without shots is left out."""

    findings: list[Finding]
    """Leaks first."""
    shots: dict[str, int]
    """By class."""
    shots_read: int
    """Those whose signals were examined: all of them, or a seeded sample."""
    coverage: dict[str, dict[str, Coverage]]
    """By signal, then class."""
    exclusions: dict[str, dict[str, int]]
    """Shots left out of the store, by class (`unknown` if unreadable), then reason."""
    elapsed_time: dict[str, float] | None
    """The `auc` and `strict_auc` of the clock as a predictor; None without both classes."""

    def as_json(self) -> dict[str, Any]:
        """What `frnn audit --json` prints, so keys may be added but never changed."""
        return asdict(self)


CHANCE = 0.001
"""How often a check may be fooled by luck, over all the signals and figures that it tries."""


@dataclass(frozen=True)
class Separation:
    """The threshold that best tells the classes apart, and the shots beyond it."""

    threshold: float = np.nan
    above: bool = True
    """Whether the disruptive shots lie above the threshold or below it."""
    disruptive: float = 0.0
    """The share of disruptive shots on that side."""
    clean: float = 0.0
    chance: float = 1.0
    """At most this share of shufflings of the labels would separate as well."""

    @property
    def margin(self) -> float:
        """From 0 for classes that are alike to 1 for classes that do not overlap."""
        return self.disruptive - self.clean

    def proves(self, margin: float, trials: int, chance: float = CHANCE) -> bool:
        """Whether it is this wide, and too good to be the luckiest of so many trials."""
        return self.margin >= margin - 1e-9 and self.chance * trials <= chance

    def shares(self, *, of_high: bool = False) -> str:
        """In words: the shots on the disruptive side, or those above the threshold."""
        shares = self.disruptive, self.clean
        if of_high and not self.above:
            shares = 1 - self.disruptive, 1 - self.clean
        return "{} of disruptive shots and {} of clean ones".format(*map(percent, shares))


def separate(figure: np.ndarray, disruptive: np.ndarray, *, above: bool = True) -> Separation:
    """Both are (shots,). A shot whose figure is NaN takes no part."""
    known = ~np.isnan(figure)
    sign = 1.0 if above else -1.0
    order = np.argsort(-sign * figure[known])
    figure, disruptive = figure[known][order].astype(np.float64), disruptive[known][order]
    positives, negatives = int(disruptive.sum()), int((~disruptive).sum())
    beyond = np.flatnonzero(figure[1:] != figure[:-1]) + 1
    if not (positives and negatives and len(beyond)):
        return Separation()
    hits = np.cumsum(disruptive)[beyond - 1]
    margins = hits * negatives - (beyond - hits) * positives  # in whole numbers, so ties are exact
    best = margins.argmax()
    if margins[best] <= 0:
        return Separation()
    needed = -(-(margins[best] + beyond * positives) // (positives + negatives))
    return Separation(
        threshold=float(figure[beyond[best] - 1 : beyond[best] + 1].mean()),
        above=above,
        disruptive=float(hits[best] / positives),
        clean=float((beyond[best] - hits[best]) / negatives),
        chance=min(1.0, _luck(needed, beyond, positives, negatives)),
    )


def separate_either_way(figure: np.ndarray, disruptive: np.ndarray) -> Separation:
    """The better of the two directions, which counts as two trials."""
    ways = (separate(figure, disruptive, above=above) for above in (True, False))
    best = max(ways, key=lambda way: way.margin)
    return replace(best, chance=min(1.0, 2 * best.chance))


def log_choose(total: int, chosen: np.ndarray) -> np.ndarray:
    """The logarithm of binomial coefficients, for `chosen` from 0 to `total`."""
    log_factorial = np.concatenate([[0.0], np.log(np.arange(1, total + 1)).cumsum()])
    return log_factorial[total] - log_factorial[chosen] - log_factorial[total - chosen]


def _luck(hits: np.ndarray, drawn: np.ndarray, positives: int, negatives: int) -> float:
    """The chance that so many shots drawn blindly hold so many disruptive ones, summed over draws.

    The terms of a hypergeometric tail fall ever faster, so a geometric series bounds it.
    """
    possible = hits <= np.minimum(drawn, positives)
    hits, drawn = hits[possible], drawn[possible]
    misses = drawn - hits
    first_term = np.exp(
        log_choose(positives, hits)
        + log_choose(negatives, misses)
        - log_choose(positives + negatives, drawn)
    )
    ratio = (positives - hits) * misses / ((hits + 1) * (negatives - misses + 1))
    return float((first_term / (1 - ratio)).sum())
