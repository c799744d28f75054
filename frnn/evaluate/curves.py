"""Exact shot-level ROC curves, and the areas under them.

A shot alarms at every threshold below its peak score, so its whole trace reduces to one or two
peaks, and the curves change only where the threshold passes one of them.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from frnn.evaluate.alarms import AlarmSettings, checked_label, steps_ahead
from frnn.evaluate.rules import UNARMED
from frnn.primitives.errors import InputError
from frnn.primitives.shot import ScoredShot

GOAL_TPR = 0.95
GOAL_FPR = 0.05
WARNINGS = (0.030, 0.070, 0.200, 0.500, 1.000)
"""The warning times, in seconds, that `auc_by_warning` requires in turn; see `time_scale`."""


@dataclass(frozen=True)
class Peaks:
    """Each shot's highest score, as float64. It is -inf if no time step lies far enough ahead."""

    timely: np.ndarray
    """(disruptive,) over the steps at least `min_warning` ahead."""
    early: np.ndarray
    """(disruptive,) over the steps at least `max_warning` ahead."""
    by_part: np.ndarray
    """(disruptive, 3) over the steps at which an alarm would be early, in the window, and late."""
    clean: np.ndarray
    """(clean,) over the whole shot."""


@dataclass(frozen=True)
class Roc:
    """The rates at each threshold, from one that no score exceeds down to -inf."""

    thresholds: np.ndarray
    fpr: np.ndarray
    """The false-positive rate: the share of clean shots that alarm."""
    tpr: np.ndarray
    """The true-positive rate: the share of disruptions warned of at least `min_warning` ahead."""
    strict_tpr: np.ndarray
    """The same without alarms `max_warning` or more ahead, so it falls again at low thresholds."""

    @property
    def auc(self) -> float:
        return float(np.trapezoid(self.tpr, self.fpr))

    @property
    def strict_auc(self) -> float:
        return float(np.trapezoid(self.strict_tpr, self.fpr))

    @property
    def tpr_at_5pct_fpr(self) -> float:
        """This takes the best threshold for these shots, so one tuned beforehand may do worse."""
        return float(self.tpr[within_goal(self.fpr)].max())


def roc(shots: Sequence[ScoredShot], alarm: AlarmSettings) -> Roc:
    """Compute the ordinary and the strict ROC curve, with a point at every peak."""
    return roc_of_peaks(peaks(shots, alarm))


def roc_of_peaks(peak: Peaks) -> Roc:
    thresholds = np.unique(np.concatenate([peak.timely, peak.early, peak.clean, [-np.inf]]))[::-1]
    warned = count_above(peak.timely, thresholds)
    return Roc(
        thresholds=thresholds,
        fpr=count_above(peak.clean, thresholds) / len(peak.clean),
        tpr=warned / len(peak.timely),
        strict_tpr=(warned - count_above(peak.early, thresholds)) / len(peak.timely),
    )


def peaks(
    shots: Sequence[ScoredShot], alarm: AlarmSettings, needs_disruptions: bool = True
) -> Peaks:
    """Reduce shots to their peaks. Some must be clean."""
    return _peaks_under(shots, [alarm], needs_disruptions)[0]


def _peaks_under(
    shots: Sequence[ScoredShot], alarms: Sequence[AlarmSettings], needs_disruptions: bool = True
) -> list[Peaks]:
    """Give the `peaks` under each of several alarms, in one pass over the shots."""
    by_part, clean = [], []
    for shot in shots:
        disruption = checked_label(shot).disruption
        if disruption is None:
            clean.append(float(shot.score.max()))
        else:
            by_part.append([_peaks_by_part(shot, disruption, alarm) for alarm in alarms])
    if not clean or (needs_disruptions and not by_part):
        raise InputError(
            "evaluating alarms needs both disruptive and clean shots, "
            f"but there are {len(by_part)} disruptive and {len(clean)} clean"
        )
    by_alarm = np.array(by_part, np.float64).reshape(-1, len(alarms), 3).swapaxes(0, 1)
    return [Peaks(own[:, :2].max(axis=1), own[:, 0], own, np.array(clean)) for own in by_alarm]


def _peaks_by_part(shot: ScoredShot, disruption: float, alarm: AlarmSettings) -> list[float]:
    opens = steps_ahead(shot.time, disruption, alarm.max_warning)
    closes = steps_ahead(shot.time, disruption, alarm.min_warning)
    parts = shot.score[:opens], shot.score[opens:closes], shot.score[closes:]
    return [part.max(initial=-np.inf) for part in parts]


def count_above(peak: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """For each threshold, the number of peaks strictly above it."""
    return len(peak) - np.sort(peak).searchsorted(thresholds, side="right")


def within_goal(fpr: np.ndarray) -> np.ndarray:
    """Whether each false-alarm rate is at most 5%, allowing for rounding."""
    return fpr <= GOAL_FPR + 1e-6


def time_scale(times: Iterable[np.ndarray]) -> float:
    """The factor that fits the field's customary times to a small tokamak, given its shots' times.

    It is 1 if the median shot lasts 100 ms or more, 0.1 if it lasts 10 ms or more, and so on.
    """
    duration = np.median([time[-1] - time[0] for time in times]) + 1e-9
    return 10.0 ** min(0, math.floor(math.log10(duration / 0.1))) if duration > 1e-6 else 1.0


def auc_by_warning(shots: Sequence[ScoredShot]) -> list[dict[str, float]]:
    """Rows of `min_warning` in seconds, and the `auc` when that much warning is required."""
    scale = time_scale(shot.time for shot in shots)
    warnings = (round(scale * warning, 12) for warning in WARNINGS)
    alarms = [AlarmSettings(min_warning=warning, max_warning=warning + 1) for warning in warnings]
    return [
        {"min_warning": alarm.min_warning, "auc": roc_of_peaks(peak).auc}
        for alarm, peak in zip(alarms, _peaks_under(shots, alarms), strict=True)
    ]


def armed_steps(shots: Sequence[ScoredShot], warning: float) -> tuple[np.ndarray, np.ndarray]:
    """For each disruptive shot and each clean one, count the time steps at which it can alarm.

    In a disruptive shot they must lie at least `warning` seconds ahead.
    """
    disruptive, clean = [], []
    for shot in shots:
        armed, disruption = shot.score > UNARMED, checked_label(shot).disruption
        if disruption is None:
            clean.append(np.count_nonzero(armed))
        else:
            timely = armed[: steps_ahead(shot.time, disruption, warning)]
            disruptive.append(np.count_nonzero(timely))
    return np.array(disruptive), np.array(clean)


def chance_auc(shots: Sequence[ScoredShot], alarm: AlarmSettings) -> float:
    """The `auc` to expect of random scores: the higher of drawing one a shot and one a time step.

    Drawn at each time step, they peak higher in longer shots: m steps beat n with a probability of
    m / (m + n). Drawn once, they give one half, less for disruptions that cannot be warned of.
    """
    timely, clean = armed_steps(shots, alarm.min_warning)
    by_step = sum((steps / (steps + clean)).mean() for steps in timely if steps)
    by_shot = np.count_nonzero(timely) / 2
    return float(max(by_step, by_shot) / len(timely))


def frnn_auc(shots: Sequence[ScoredShot], alarm: AlarmSettings) -> float:
    """The area as Princeton's FRNN defines it, for comparing with its papers.

    Its thresholds are the peak of each clean shot and the early, in-window and late peaks of each
    disruptive one, and it adds no end points. So where the lowest of them is a clean shot's, the
    curve stops short of 100% false alarms, and the area is less than `auc`.
    """
    peak = peaks(shots, alarm)
    thresholds = np.unique(np.concatenate([peak.clean, peak.by_part.ravel()]))[::-1]
    tpr = count_above(peak.timely, thresholds) / len(peak.timely)
    return float(np.trapezoid(tpr, count_above(peak.clean, thresholds) / len(peak.clean)))
