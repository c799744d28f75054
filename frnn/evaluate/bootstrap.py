"""Intervals over shots on the figures that need no threshold.

This is the Bayesian bootstrap: a replicate gives every shot an exponentially distributed weight,
where the classical one gives it a whole count. No weight is zero, so no replicate leaves a small
fold without one of its classes, however the groups overlap.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from frnn.evaluate.alarms import AlarmSettings
from frnn.evaluate.curves import Peaks, peaks, within_goal
from frnn.primitives.shot import ScoredShot

FIGURES = ("auc", "strict_auc", "tpr_at_5pct_fpr")
REPLICATES = 2000
_AT_ONCE = 100


class Ranking(NamedTuple):
    """One group's shots, reduced to where each disruptive peak falls among the clean ones."""

    disruptive: np.ndarray
    """(disruptive,) the shots' places among the weights."""
    clean: np.ndarray
    """(clean,) likewise, highest peak first."""
    timely: np.ndarray
    """(2, disruptive) the clean peaks above the timely peak, counted without and with ties."""
    early: np.ndarray

    @classmethod
    def of(
        cls, shots: Sequence[ScoredShot], places: Sequence[int], alarm: AlarmSettings
    ) -> "Ranking":
        peak, place = peaks(shots, alarm), np.array(places)
        disruptive = np.array([bool(shot.label and shot.label.disruptive) for shot in shots])
        clean = place[~disruptive][np.argsort(-peak.clean, kind="stable")]
        return cls(place[disruptive], clean, _rank(peak.timely, peak), _rank(peak.early, peak))

    def figures(self, weights: np.ndarray) -> np.ndarray:
        """FIGURES (3, replicates) under `weights` (shots, replicates)."""
        fpr = np.zeros((len(self.clean) + 1, weights.shape[1]))
        np.cumsum(weights[self.clean], axis=0, out=fpr[1:])
        fpr /= fpr[-1].copy()
        own = weights[self.disruptive]
        # A shot adds to the area the share of clean shots that it beats, and half of those it ties.
        beaten_by = fpr[self.timely]
        timely, early = 1 - beaten_by.mean(axis=0), 1 - fpr[self.early].mean(axis=0)
        shares = (timely, timely - early, within_goal(beaten_by[1]))
        return np.array([(own * share).sum(axis=0) for share in shares]) / own.sum(axis=0)


def replicate(rankings: Sequence[Ranking], shots: int) -> np.ndarray:
    """(groups, 3, REPLICATES), with one weight a shot for all groups; the same at every call."""
    rng = np.random.default_rng(0)
    blocks = []
    for _ in range(REPLICATES // _AT_ONCE):
        weights = rng.standard_exponential((shots, _AT_ONCE))
        blocks.append([ranking.figures(weights) for ranking in rankings])
    return np.concatenate(blocks, axis=-1)


def with_intervals(values: Iterable[float], replicates: np.ndarray) -> dict[str, Any]:
    """Each of FIGURES, and beside it the central 95% of its replicates (3, REPLICATES)."""
    ends = np.quantile(replicates, [0.025, 0.975], axis=1).T
    figures: dict[str, Any] = {}
    for name, value, interval in zip(FIGURES, values, ends, strict=True):
        figures |= {name: float(value), f"{name}_interval": interval.tolist()}
    return figures


def _rank(disruptive: np.ndarray, peak: Peaks) -> np.ndarray:
    clean = np.sort(peak.clean)
    below = [clean.searchsorted(disruptive, "right"), clean.searchsorted(disruptive, "left")]
    return len(clean) - np.array(below)
