from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from frnn.evaluate import AlarmSettings, judge, roc, tune_threshold
from frnn.primitives.shot import Label

scores = st.integers(-3, 3) | st.floats(width=32, allow_nan=False, allow_infinity=False)
peaks = st.lists(scores, min_size=1, max_size=20)
settings = st.builds(
    AlarmSettings,
    tune=st.sampled_from(["false_alarms", "detection", "balance"]),
    false_alarms=st.sampled_from([0, 0.05, 0.3]),
    detection=st.sampled_from([0.5, 0.95, 1]),
)


@given(peaks, peaks, settings)
def test_meets_its_aim_and_wastes_nothing(peaking, disruptive, clean, alarm):
    shots = peaking(disruptive, clean)
    metrics, curve = judge(shots, tune_threshold(shots, alarm), alarm), roc(shots, alarm)
    tpr, fpr = metrics["tpr"], metrics["fpr"]
    assert tpr == curve.tpr[curve.fpr <= fpr].max()
    assert fpr == curve.fpr[curve.tpr >= tpr].min()
    if alarm.tune == "false_alarms":
        assert fpr <= alarm.false_alarms
        assert tpr == curve.tpr[curve.fpr <= alarm.false_alarms].max()
    elif alarm.tune == "detection":
        assert tpr >= alarm.detection
        assert fpr == curve.fpr[curve.tpr >= alarm.detection].min()
    else:
        assert max(1 - tpr, fpr) == pytest.approx(np.maximum(1 - curve.tpr, curve.fpr).min())


@given(peaks, peaks, settings)
def test_is_finite_and_midway_between_neighbouring_peaks(peaking, disruptive, clean, alarm):
    threshold = tune_threshold(peaking(disruptive, clean), alarm)
    assert np.isfinite(threshold)
    assert threshold not in disruptive + clean
    below = [peak for peak in disruptive + clean if peak < threshold]
    above = [peak for peak in disruptive + clean if peak > threshold]
    if below and above:
        assert threshold == (max(below) + min(above)) / 2


@pytest.mark.parametrize(
    ("tune", "threshold"), [("false_alarms", 17.25), ("detection", 2.25), ("balance", 15.25)]
)
def test_worked_out_on_paper(peaking, caplog, tune, threshold):
    # Clean peaks are 0 to 19. Two false alarms buy the peak at 17.5, four (20%) leave one
    # disruption in five unwarned, and the last takes seventeen.
    shots = peaking([30, 18.5, 17.5, 15.5, 2.5], range(20))
    assert tune_threshold(shots, AlarmSettings(tune=tune, false_alarms=0.1)) == threshold
    assert not caplog.messages


def test_says_when_clean_shots_are_too_few_for_the_budget(peaking, caplog):
    tune_threshold(peaking([30], range(20)), AlarmSettings())
    assert not caplog.messages
    tune_threshold(peaking([30], range(19)), AlarmSettings())
    assert "at least 20 clean shots" in caplog.text


def test_says_when_the_budget_buys_no_warning(peaking, caplog):
    assert tune_threshold(peaking([-1], range(20)), AlarmSettings()) > 19
    assert "warns of none" in caplog.text


def test_says_when_the_detection_target_is_out_of_reach(peaking, caplog):
    reachable, brief, clean = peaking([3, 9], [1])
    shots = [reachable, replace(brief, label=Label(0.01)), clean]
    assert tune_threshold(shots, AlarmSettings(tune="detection")) == 2
    assert "95% cannot be met: only 1 of 2" in caplog.text
