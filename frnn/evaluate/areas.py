"""Further areas under the ROC curve: against the warning required, and as FRNN measures it."""

from collections.abc import Sequence

import numpy as np

from frnn.evaluate.alarms import AlarmSettings, steps_ahead
from frnn.evaluate.curves import count_above, peaks, roc
from frnn.primitives.shot import ScoredShot

WARNINGS = (0.030, 0.070, 0.200, 0.500, 1.000)


def auc_by_warning(
    shots: Sequence[ScoredShot], warnings: Sequence[float] = WARNINGS
) -> list[dict[str, float]]:
    """Rows of `min_warning` in seconds, and the `auc` when that much warning is required."""
    alarms = (AlarmSettings(min_warning=warning, max_warning=warning + 1) for warning in warnings)
    return [{"min_warning": alarm.min_warning, "auc": roc(shots, alarm).auc} for alarm in alarms]


def frnn_auc(shots: Sequence[ScoredShot], alarm: AlarmSettings) -> float:
    """The area as Princeton's FRNN defines it, for comparing with its papers.

    Its thresholds are the peak of each clean shot and the early, in-window and late peaks of each
    disruptive one, and it adds no end points. So where the lowest of them is a clean shot's, the
    curve stops short of 100% false alarms, and the area is less than `auc`.
    """
    peak = peaks(shots, alarm)
    in_parts = [part for shot in shots for part in _peaks_by_part(shot, alarm)]
    thresholds = np.unique(np.concatenate([peak.clean, in_parts]))[::-1]
    tpr = count_above(peak.timely, thresholds) / len(peak.timely)
    return float(np.trapezoid(tpr, count_above(peak.clean, thresholds) / len(peak.clean)))


def _peaks_by_part(shot: ScoredShot, alarm: AlarmSettings) -> list[float]:
    if shot.label is None or shot.label.disruption is None:
        return []
    warnings = (alarm.max_warning, alarm.min_warning)
    ends = [steps_ahead(shot.time, shot.label.disruption, warning) for warning in warnings]
    return [float(part.max(initial=-np.inf)) for part in np.split(shot.score, ends)]
