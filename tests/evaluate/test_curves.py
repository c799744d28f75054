from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score, roc_curve

from frnn.evaluate import AlarmSettings, outcomes, roc

ALARM = AlarmSettings()
tied_scores = st.integers(-3, 3) | st.floats(-1e6, 1e6, width=32)
tied_peaks = st.lists(tied_scores, min_size=1, max_size=20)
spikes = st.dictionaries(st.sampled_from([0, 29, 30, 500, 1023, 1024, 2000]), st.integers(1, 5))


@given(tied_peaks, tied_peaks)
def test_agrees_with_scikit_learn(peaking, disruptive, clean):
    curve = roc(peaking(disruptive, clean), ALARM)
    truth, peaks = [1] * len(disruptive) + [0] * len(clean), disruptive + clean
    fpr, tpr, _ = roc_curve(truth, peaks, drop_intermediate=False)
    np.testing.assert_allclose([curve.fpr, curve.tpr], [fpr, tpr])
    assert curve.auc == pytest.approx(roc_auc_score(truth, peaks))


@given(st.lists(spikes, min_size=1, max_size=4), st.lists(spikes, min_size=1, max_size=4))
def test_every_point_is_what_sounding_the_alarms_gives(spiking, disruptive, clean):
    shots = [spiking(s) for s in disruptive] + [spiking(s, disruptive=False) for s in clean]
    curve = roc(shots, ALARM)
    for point, threshold in enumerate(curve.thresholds):
        count = Counter(result.outcome for result in outcomes(shots, threshold, ALARM))
        assert curve.fpr[point] == count["false_alarm"] / len(clean)
        assert curve.tpr[point] == (count["caught"] + count["early"]) / len(disruptive)
        assert curve.strict_tpr[point] == count["caught"] / len(disruptive)


def test_an_early_peak_matches_a_worked_example(spiking):
    # False alarms step up at 0.6 and 0.1. Warned of by then: one shot of two, then both. Caught:
    # none, since the first shot alarms early below 0.7, then the second.
    shots = [
        spiking({100: 0.9, 1500: 0.7}),
        spiking({100: 0.4}),
        spiking({100: 0.6}, disruptive=False),
        spiking({100: 0.1}, disruptive=False),
    ]
    curve = roc(shots, ALARM)
    assert (curve.auc, curve.strict_auc) == ((0.5 + 1) / 2, (0 + 0.5) / 2)


def test_a_late_peak_adds_no_area(spiking):
    assert roc([spiking({29: 9}), spiking({0: 1}, disruptive=False)], ALARM).auc == 0


def test_a_shot_with_no_step_in_time_is_never_warned_of(spiking):
    whole = spiking({100: 9, 10: 9})
    brief = replace(whole, time=whole.time[-20:], score=whole.score[-20:])
    curve = roc([whole, brief, spiking({0: 1}, disruptive=False)], ALARM)
    assert (curve.auc, curve.tpr[-1], curve.fpr[-1]) == (0.5, 0.5, 1)


def test_constant_scores_are_chance_and_always_early(spiking):
    curve = roc([spiking({}), spiking({}, disruptive=False)], ALARM)
    assert (curve.auc, curve.strict_auc) == (0.5, 0)
