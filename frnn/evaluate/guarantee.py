"""A bound on the false-alarm rate that holds for any distribution of scores.

Put the threshold at or above the (m + 1)th highest of n clean peaks. Its true false-alarm rate can
exceed a budget only if at most m of the n peaks fell in the top share of that size of their
distribution. For independent shots from one population, the chance of that is binomial.
"""

import math

import numpy as np

from frnn.evaluate.alarms import AlarmSettings
from frnn.primitives.errors import InputError
from frnn.primitives.wording import percent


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
