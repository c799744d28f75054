"""Judging a predictor shot by shot: functions of scores and labels.

Plots and the report are imported from their own modules, since matplotlib is slow to load.
"""

from frnn.evaluate.alarms import UNARMED, AlarmSettings, Outcome, ShotOutcome, alarmed, outcomes
from frnn.evaluate.areas import auc_by_warning, frnn_auc
from frnn.evaluate.comparison import estimate, paired_difference
from frnn.evaluate.curves import Roc, roc
from frnn.evaluate.guarantee import clean_shots_needed
from frnn.evaluate.metrics import headline, judge
from frnn.evaluate.reliability import calibration
from frnn.evaluate.rules import apply_rule, check_rule, describe_rule
from frnn.evaluate.thresholds import tune_threshold

__all__ = [
    "UNARMED",
    "AlarmSettings",
    "Outcome",
    "Roc",
    "ShotOutcome",
    "alarmed",
    "apply_rule",
    "auc_by_warning",
    "calibration",
    "check_rule",
    "clean_shots_needed",
    "describe_rule",
    "estimate",
    "frnn_auc",
    "headline",
    "judge",
    "outcomes",
    "paired_difference",
    "roc",
    "tune_threshold",
]
