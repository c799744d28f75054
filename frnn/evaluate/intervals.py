"""95% intervals over shots, for one predictor's metrics and for differences between predictors.

Metrics of the ROC curve use the Bayesian bootstrap: a replicate gives every shot an exponentially
distributed weight, where the classical bootstrap gives it a whole count. No weight is zero, so no
replicate leaves a small fold without one of its classes.

A group is one run's test shots. Each group has its own curve, since the scores of two runs share no
scale. A shot in several groups has one weight for all, so more seeds never count as more shots.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from frnn.evaluate.alarms import AlarmSettings, checked_label
from frnn.evaluate.curves import peaks, roc_of_peaks, within_goal
from frnn.evaluate.rules import TIME_TOLERANCE
from frnn.primitives.errors import InputError, errors_named
from frnn.primitives.formatting import counted
from frnn.primitives.shot import Label, ScoredShot, ShotId

AREAS = ("auc", "strict_auc")
CURVE_METRICS = (*AREAS, "tpr_at_5pct_fpr")
"""The metrics that depend on the whole ROC curve, and not on the tuned threshold."""
REPLICATES = 2000
_REPLICATES_AT_ONCE = 100

Groups = Sequence[Sequence[ScoredShot]]


def estimate(groups: Groups, alarm: AlarmSettings) -> dict[str, Any]:
    """Each curve metric's mean over groups with its interval, and the counts of distinct shots."""
    labels = _labels(groups)
    return named_intervals(*_mean_over_groups(groups, labels, alarm)) | _counts(labels)


def paired_difference(groups_a: Groups, groups_b: Groups, alarm: AlarmSettings) -> dict[str, Any]:
    """The `estimate` of the first minus that of the second, under the same keys.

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
        _check_labels_agree(shot, label, others[shot])
    a, replicates_a = _mean_over_groups(groups_a, labels, alarm)
    b, replicates_b = _mean_over_groups(groups_b, labels, alarm)
    return named_intervals(a - b, replicates_a - replicates_b) | _counts(labels)


def curve_metrics(shots: Sequence[ScoredShot], alarm: AlarmSettings) -> dict[str, Any]:
    """The curve metrics of one set of shots, with intervals that do not depend on their order."""
    ranking = _in_order(shots, alarm)
    return named_intervals(ranking.values, _bootstrap([ranking], len(shots))[0])


def curve_replicates(shots: Sequence[ScoredShot], alarm: AlarmSettings) -> np.ndarray:
    """Their (3, REPLICATES) bootstrap. Those of two predictors on the same shots are paired."""
    return _bootstrap([_in_order(shots, alarm)], len(shots))[0]


def wilson_interval(count: int, total: int) -> tuple[float, float]:
    """Wilson's 95% interval on a share, which keeps a sensible width at 0 and at 100%."""
    z = NormalDist().inv_cdf(0.975)
    centre = (count + z**2 / 2) / (total + z**2)
    half = z * math.sqrt(count * (total - count) / total + z**2 / 4) / (total + z**2)
    return (centre - half if count else 0.0, centre + half if count < total else 1.0)


def as_columns(
    metrics: Mapping[str, Any], names: Sequence[str], suffix: str = ""
) -> dict[str, Any]:
    """Spread metrics and their intervals over a table's columns: NAME, NAME_low and NAME_high."""
    row = {}
    for name in names:
        column = name + suffix
        row[column] = metrics[name]
        row[f"{column}_low"], row[f"{column}_high"] = metrics[f"{name}_interval"]
    return row


class Ranking:
    """One group's shots, reduced to where each disruptive peak falls among the clean ones."""

    def __init__(self, shots: Sequence[ScoredShot], rows: Sequence[int], alarm: AlarmSettings):
        """`rows` are the shots' rows in the array of weights."""
        peak, row = peaks(shots, alarm), np.array(rows)
        disruptive = np.array([bool(shot.label and shot.label.disruptive) for shot in shots])
        self.disruptive = row[disruptive]
        self.clean = row[~disruptive][np.argsort(-peak.clean, kind="stable")]
        self.timely, self.early = _rank(peak.timely, peak.clean), _rank(peak.early, peak.clean)
        curve = roc_of_peaks(peak)
        self.values = np.array([getattr(curve, name) for name in CURVE_METRICS])
        """(3,): the curve metrics when all shots weigh the same."""

    def metrics(self, weights: np.ndarray) -> np.ndarray:
        """The curve metrics (3, replicates) under `weights` (shots, replicates)."""
        fpr = np.zeros((len(self.clean) + 1, weights.shape[1]))
        np.cumsum(weights[self.clean], axis=0, out=fpr[1:])
        fpr /= fpr[-1].copy()
        own = weights[self.disruptive]
        # A shot adds to the area the share of clean shots that it beats, and half of those it ties.
        beaten_by = fpr[self.timely]
        timely, early = 1 - beaten_by.mean(axis=0), 1 - fpr[self.early].mean(axis=0)
        shares = (timely, timely - early, within_goal(beaten_by[1]))
        return np.array([(own * share).sum(axis=0) for share in shares]) / own.sum(axis=0)


def _in_order(shots: Sequence[ScoredShot], alarm: AlarmSettings) -> Ranking:
    return Ranking(sorted(shots, key=lambda shot: shot.id), range(len(shots)), alarm)


def _rank(disruptive: np.ndarray, clean: np.ndarray) -> np.ndarray:
    """(2, disruptive): the number of clean peaks above each peak, without and with ties."""
    below = [np.sort(clean).searchsorted(disruptive, side) for side in ("right", "left")]
    return len(clean) - np.array(below)


def _bootstrap(rankings: Sequence[Ranking], shots: int) -> np.ndarray:
    """(groups, 3, REPLICATES). The weights are the same for all groups, and at every call."""
    rng = np.random.default_rng(0)
    blocks = []
    for _ in range(REPLICATES // _REPLICATES_AT_ONCE):
        weights = rng.standard_exponential((shots, _REPLICATES_AT_ONCE))
        blocks.append([ranking.metrics(weights) for ranking in rankings])
    return np.concatenate(blocks, axis=-1)


def named_intervals(
    values: np.ndarray, replicates: np.ndarray, names: Sequence[str] = CURVE_METRICS
) -> dict[str, Any]:
    """Name the values (n,), each with the central 95% of its replicates (n, REPLICATES)."""
    ends = np.quantile(replicates, [0.025, 0.975], axis=1).T
    metrics: dict[str, Any] = {}
    for name, value, interval in zip(names, values, ends, strict=True):
        metrics |= {name: float(value), f"{name}_interval": interval.tolist()}
    return metrics


def _mean_over_groups(
    groups: Groups, labels: dict[ShotId, Label], alarm: AlarmSettings
) -> tuple[np.ndarray, np.ndarray]:
    """The curve metrics (3,) and their replicates. The same shots always get the same weights."""
    row = {shot: index for index, shot in enumerate(sorted(labels))}
    rankings = []
    for number, group in enumerate(groups, start=1):
        with errors_named(f"group {number} of {len(groups)}"):
            rankings.append(Ranking(group, [row[shot.id] for shot in group], alarm))
    values = np.mean([ranking.values for ranking in rankings], axis=0)
    return values, _bootstrap(rankings, len(row)).mean(axis=0)


def _labels(groups: Groups) -> dict[ShotId, Label]:
    if not groups:
        raise InputError("there are no groups of shots to evaluate")
    labels: dict[ShotId, Label] = {}
    for group in groups:
        seen = set()
        for shot in group:
            if shot.id in seen:
                raise InputError(f"{shot.id}: is twice in one group; give each run its own group")
            seen.add(shot.id)
            label = checked_label(shot)
            _check_labels_agree(shot.id, labels.setdefault(shot.id, label), label)
    return labels


def _check_labels_agree(shot: ShotId, one: Label, other: Label) -> None:
    if one.disruption is None or other.disruption is None:
        agree = one.disruptive == other.disruptive
    else:
        agree = abs(one.disruption - other.disruption) <= TIME_TOLERANCE
    if not agree:
        first, second = (
            "clean" if label.disruption is None else f"disrupted at {label.disruption:.9g} s"
            for label in (one, other)
        )
        raise InputError(
            f"{shot}: is {first} in one run and {second} in another, "
            "and runs can be compared only on the same labels"
        )


def _counts(labels: dict[ShotId, Label]) -> dict[str, int]:
    disruptive = sum(label.disruptive for label in labels.values())
    return {"disruptive": disruptive, "clean": len(labels) - disruptive}
