from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from frnn.evaluate import AlarmSettings
from frnn.evaluate.curves import auc_by_warning, frnn_auc, roc
from frnn.primitives.shot import Label

ALARM = AlarmSettings()
spikes = st.lists(
    st.dictionaries(st.sampled_from([0, 29, 30, 1023, 1024]), st.integers(1, 5)),
    min_size=1,
    max_size=4,
)


def test_the_area_falls_once_more_warning_is_required_than_a_shot_gives(spiking):
    shots = [spiking({70: 2}), spiking({500: 2}), spiking({0: 1}, disruptive=False)]
    assert [row["auc"] for row in auc_by_warning(shots)] == [1, 1, 0.5, 0.5, 0]


def test_frnns_area_matches_a_worked_example(spiking):
    disruptive = [spiking({100: peak}) for peak in (0.9, 0.4)]
    clean = [spiking({100: peak}, disruptive=False) for peak in (0.6, 0.1)]
    assert frnn_auc(disruptive + clean, ALARM) == 0.75


def test_frnns_curve_stops_at_its_lowest_peak_unless_a_window_is_empty(spiking):
    whole = spiking({0: 9, 100: 9, 1500: 9})
    clean = [spiking({100: peak}, disruptive=False) for peak in (2, 1)]
    assert (frnn_auc([whole, *clean], ALARM), roc([whole, *clean], ALARM).auc) == (0.5, 1)
    never_early = replace(whole, time=whole.time[-500:], score=whole.score[-500:])
    assert frnn_auc([never_early, *clean], ALARM) == 1


@given(spikes, spikes)
def test_frnns_area_lacks_at_most_the_strip_of_the_lowest_clean_peak(spiking, disruptive, clean):
    shots = [spiking(s) for s in disruptive] + [spiking(s, disruptive=False) for s in clean]
    peaks = [max(s.values(), default=0) for s in clean]
    lacking = roc(shots, ALARM).auc - frnn_auc(shots, ALARM)
    assert -1e-12 <= lacking <= peaks.count(min(peaks)) / len(peaks) + 1e-12


def test_a_clock_a_hundred_times_faster_gives_the_same_areas_at_shorter_warnings(spiking):
    def rows(factor):
        shots = [spiking({350: 2}), spiking({1000: 2}), spiking({0: 1}, disruptive=False)]
        time = factor * np.arange(2001) / 5000
        labels = [Label(time[-1]), Label(time[-1]), Label()]
        shots = [replace(s, time=time, label=label) for s, label in zip(shots, labels, strict=True)]
        return [(row["min_warning"], row["auc"]) for row in auc_by_warning(shots)]

    assert rows(1) == [(0.03, 1), (0.07, 1), (0.2, 0.5), (0.5, 0), (1, 0)]
    assert rows(0.01) == [(0.0003, 1), (0.0007, 1), (0.002, 0.5), (0.005, 0), (0.01, 0)]
