"""Choosing the alarm threshold on validation shots.

Put the threshold at or above the (m + 1)th highest of n clean peaks. Its true false-alarm rate can
exceed a budget only if at most m of the n peaks fell in the top share of that size of their
distribution. For independent shots from one population, the chance of that is binomial.
"""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from frnn.evaluate.alarms import UNARMED, AlarmSettings
from frnn.evaluate.curves import Peaks, count_above, peaks
from frnn.primitives.errors import InputError
from frnn.primitives.formatting import milliseconds, percent
from frnn.primitives.shot import ScoredShot

log = logging.getLogger(__name__)


def clean_shots_needed(alarm: AlarmSettings) -> int:
    """The fewest clean validation shots on which `alarm.tune` can choose a threshold."""
    if alarm.tune != "guaranteed":
        return 1
    return math.ceil(math.log1p(-alarm.confidence) / math.log1p(-alarm.false_alarms))


def false_alarms_allowed(clean: int, alarm: AlarmSettings) -> int:
    """The most of `clean` validation shots that may alarm while the guarantee holds."""
    from scipy.special import bdtr  # slow to load

    if clean < (needed := clean_shots_needed(alarm)):
        raise InputError(
            f"guaranteeing at most {percent(alarm.false_alarms)} false alarms with "
            f"{percent(alarm.confidence)} confidence takes at least {needed} clean validation "
            f"shots, but there are {clean}; hold out more, raise alarm.false_alarms or lower "
            "alarm.confidence"
        )
    risk = bdtr(np.arange(1, clean), clean, alarm.false_alarms)
    return int(np.count_nonzero(risk <= 1 - alarm.confidence))


class _Choices(NamedTuple):
    """The thresholds worth having, highest first; both counts rise strictly along them."""

    thresholds: np.ndarray
    warned: np.ndarray
    false_alarms: np.ndarray
    disruptive: int
    clean: int


def tune_threshold(shots: Sequence[ScoredShot], alarm: AlarmSettings) -> float:
    """The finite threshold, midway between neighbouring peaks, that `alarm.tune` asks for.

    No other threshold does better on `tpr` or `fpr` without doing worse on the other.
    """
    choices = _choices(peaks(shots, alarm))
    match alarm.tune:
        case "false_alarms":
            chosen = _within_budget(choices, alarm)
        case "detection":
            chosen = _reaching_target(choices, alarm)
        case "balance":
            chosen = _balanced(choices)
        case "guaranteed":
            chosen = _guaranteed(choices, alarm)
        case "f2":
            chosen = _best_f2(choices)
        case "cost":
            chosen = _cheapest(choices, alarm)
    if not choices.warned[chosen]:
        log.warning("the threshold warns of none of the disruptions that it was tuned on")
    return float(choices.thresholds[chosen])


def _choices(peak: Peaks) -> _Choices:
    thresholds = _midpoints(np.concatenate([peak.timely, peak.clean]))
    warned = count_above(peak.timely, thresholds)
    false_alarms = count_above(peak.clean, thresholds)
    beats_the_higher = np.append(True, np.diff(warned) > 0)
    beats_the_lower = np.append(np.diff(false_alarms) > 0, True)
    keep = beats_the_higher & beats_the_lower
    return _Choices(
        thresholds[keep], warned[keep], false_alarms[keep], len(peak.timely), len(peak.clean)
    )


def _midpoints(peak: np.ndarray) -> np.ndarray:
    """Between neighbouring peaks, highest first, and half a mean spacing beyond either end.

    A shot that is never armed has no peak to lie beside, and alarms at none of these.
    """
    levels = np.unique(peak[peak > UNARMED])[::-1]
    if not len(levels):
        raise InputError(
            "no shot could raise an alarm in time, so there is no threshold to tune; "
            "check alarm.arm_time, alarm.arm_level and alarm.persistence"
        )
    spacing = np.ptp(levels) / (len(levels) - 1) if len(levels) > 1 else max(abs(levels[0]), 1.0)
    levels = np.concatenate([[levels[0] + spacing], levels, [levels[-1] - spacing]])
    return np.maximum((levels[:-1] + levels[1:]) / 2, UNARMED)


def _within_budget(choices: _Choices, alarm: AlarmSettings) -> int:
    if 0 < alarm.false_alarms < 1 / choices.clean:
        log.warning(
            "a false-alarm budget of %s takes at least %d clean shots to resolve; with %d, the "
            "threshold allows no false alarm, and new shots may well exceed the budget",
            percent(alarm.false_alarms),
            math.ceil(1 / alarm.false_alarms),
            choices.clean,
        )
    return int(np.flatnonzero(choices.false_alarms / choices.clean <= alarm.false_alarms)[-1])


def _reaching_target(choices: _Choices, alarm: AlarmSettings) -> int:
    enough = choices.warned / choices.disruptive >= alarm.detection
    if enough.any():
        return int(enough.argmax())
    log.warning(
        "the detection target of %s cannot be met: only %d of %d disruptive shots have a score "
        "%s ahead, so the threshold is set to warn of those",
        percent(alarm.detection),
        choices.warned[-1],
        choices.disruptive,
        milliseconds(alarm.min_warning),
    )
    return len(enough) - 1


def _balanced(choices: _Choices) -> int:
    """Make the larger of the two error rates least; on a tie, their sum."""
    # Over a common denominator, so that equal rates compare equal.
    unwarned = (choices.disruptive - choices.warned) * choices.clean
    false_alarms = choices.false_alarms * choices.disruptive
    return int(np.lexsort((unwarned + false_alarms, np.maximum(unwarned, false_alarms)))[0])


def _guaranteed(choices: _Choices, alarm: AlarmSettings) -> int:
    allowed = false_alarms_allowed(choices.clean, alarm)
    return int(np.flatnonzero(choices.false_alarms <= allowed)[-1])


def _best_f2(choices: _Choices) -> int:
    """The harmonic mean of recall and precision, with recall weighing four times as much."""
    alarms = choices.warned + choices.false_alarms
    return int(np.argmax(5 * choices.warned / (4 * choices.disruptive + alarms)))


def _cheapest(choices: _Choices, alarm: AlarmSettings) -> int:
    unwarned = choices.disruptive - choices.warned
    return int(np.argmin(alarm.miss_cost * unwarned + choices.false_alarms))
