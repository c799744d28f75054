"""Judging a predictor shot by shot: functions of scores and labels.

Plots and the report are imported from their own modules, since matplotlib is slow to load.
"""

from frnn.evaluate.alarms import AlarmSettings, Outcome, ShotOutcome, alarmed, outcomes
from frnn.evaluate.curves import Roc, roc
from frnn.evaluate.metrics import headline, judge
from frnn.evaluate.thresholds import tune_threshold

__all__ = [
    "AlarmSettings",
    "Outcome",
    "Roc",
    "ShotOutcome",
    "alarmed",
    "headline",
    "judge",
    "outcomes",
    "roc",
    "tune_threshold",
]
