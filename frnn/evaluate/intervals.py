"""Bootstrap intervals over shots, for one predictor and for differences between predictors.

This is the Bayesian bootstrap: a replicate gives every shot an exponentially distributed weight,
where the classical one gives it a whole count. No weight is zero, so no replicate leaves a small
fold without one of its classes, however the groups overlap.

A group is one run's test shots. Each has its own curve, since the scores of two runs share no
scale. A shot that several groups hold is resampled once for all, so that more seeds never pass for
more shots.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from frnn.evaluate.alarms import TIME_TOLERANCE, AlarmSettings, checked_label
from frnn.evaluate.curves import Peaks, peaks, roc, within_goal
from frnn.primitives.errors import InputError
from frnn.primitives.formatting import counted
from frnn.primitives.shot import Label, ScoredShot, ShotId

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


Groups = Sequence[Sequence[ScoredShot]]


def estimate(groups: Groups, alarm: AlarmSettings) -> dict[str, Any]:
    """The mean over groups of each figure with its 95% interval, and counts of distinct shots."""
    labels = _labels(groups)
    return with_intervals(*_mean(groups, labels, alarm)) | _counts(labels)


def paired_difference(groups_a: Groups, groups_b: Groups, alarm: AlarmSettings) -> dict[str, Any]:
    """`estimate` of the first less that of the second, under the same keys.

    Both are resampled together, which cancels the luck of which shots were drawn.
    """
    labels, others = _labels(groups_a), _labels(groups_b)
    if unshared := labels.keys() ^ others.keys():
        raise InputError(
            "a paired comparison needs the same shots on both sides, but only the first has "
            f"{counted(len(unshared & labels.keys()), 'shot')} and only the second "
            f"{len(unshared & others.keys())}, among them {min(unshared)}"
        )
    for shot, label in labels.items():
        _check_agree(shot, label, others[shot])
    a, replicates_a = _mean(groups_a, labels, alarm)
    b, replicates_b = _mean(groups_b, labels, alarm)
    return with_intervals(a - b, replicates_a - replicates_b) | _counts(labels)


def _mean(
    groups: Groups, labels: dict[ShotId, Label], alarm: AlarmSettings
) -> tuple[np.ndarray, np.ndarray]:
    """The figures (3,) and their replicates. The same shots always get the same weights."""
    place = {shot: index for index, shot in enumerate(sorted(labels))}
    values, rankings = [], []
    for number, group in enumerate(groups, start=1):
        try:
            curve = roc(group, alarm)
        except InputError as error:
            raise InputError(f"group {number} of {len(groups)}: {error}") from error
        values.append([getattr(curve, name) for name in FIGURES])
        rankings.append(Ranking.of(group, [place[shot.id] for shot in group], alarm))
    return np.mean(values, axis=0), replicate(rankings, len(place)).mean(axis=0)


def _labels(groups: Groups) -> dict[ShotId, Label]:
    if not groups:
        raise InputError("there are no groups of shots to judge")
    labels: dict[ShotId, Label] = {}
    for group in groups:
        seen = set()
        for shot in group:
            if shot.id in seen:
                raise InputError(f"{shot.id}: is twice in one group; give each run its own group")
            seen.add(shot.id)
            label = checked_label(shot)
            _check_agree(shot.id, labels.setdefault(shot.id, label), label)
    return labels


def _check_agree(shot: ShotId, one: Label, other: Label) -> None:
    if one.disruption is None or other.disruption is None:
        agree = one.disruptive == other.disruptive
    else:
        agree = abs(one.disruption - other.disruption) <= TIME_TOLERANCE
    if not agree:
        raise InputError(
            f"{shot}: is {_in_words(one)} in one run and {_in_words(other)} in another, "
            "and runs can be compared only on the same labels"
        )


def _in_words(label: Label) -> str:
    return "clean" if label.disruption is None else f"disrupted at {label.disruption:.9g} s"


def _counts(labels: dict[ShotId, Label]) -> dict[str, int]:
    disruptive = sum(label.disruptive for label in labels.values())
    return {"disruptive": disruptive, "clean": len(labels) - disruptive}
