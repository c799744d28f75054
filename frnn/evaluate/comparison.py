"""Means over folds and seeds, and differences between predictors, with intervals over shots.

A group is one run's test shots. Each has its own curve, since the scores of two runs share no
scale. A shot that several groups hold is resampled once for all, so that more seeds never pass for
more shots.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from frnn.evaluate.alarms import TIME_TOLERANCE, AlarmSettings, checked_label
from frnn.evaluate.bootstrap import FIGURES, Ranking, replicate, with_intervals
from frnn.evaluate.curves import roc
from frnn.primitives.errors import InputError
from frnn.primitives.shot import Label, ScoredShot, ShotId
from frnn.primitives.wording import counted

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
