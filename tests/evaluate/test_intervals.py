from dataclasses import replace
from statistics import NormalDist

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from frnn.evaluate import AlarmSettings, estimate, paired_difference, roc, shot_metrics
from frnn.evaluate.intervals import CURVE_METRICS, Ranking
from frnn.primitives.errors import InputError
from frnn.primitives.shot import Label, ShotId

ALARM = AlarmSettings()
NORMAL = NormalDist()
spikes = st.dictionaries(st.sampled_from([0, 30, 1024]), st.integers(1, 4))
weighted = st.lists(st.tuples(spikes, st.integers(1, 20)), min_size=1, max_size=4)


@pytest.fixture
def shots(peaking):
    rng = np.random.default_rng(0)
    return peaking(rng.normal(1, size=40), rng.normal(size=60))


def width(metrics, name="auc"):
    return np.ptp(metrics[f"{name}_interval"])


@given(weighted, weighted)
def test_a_weight_counts_as_that_many_copies_of_a_shot(spiking, disruptive, clean):
    shots = [spiking(s) for s, _ in disruptive] + [spiking(s, False) for s, _ in clean]
    shots[0] = replace(shots[0], time=shots[0].time[-500:], score=shots[0].score[-500:])
    counts = [count for _, count in disruptive + clean]
    curve = roc([s for s, n in zip(shots, counts, strict=True) for _ in range(n)], ALARM)
    metrics = Ranking(shots, range(len(shots)), ALARM).metrics(np.float64(counts)[:, None])
    assert metrics[:, 0] == pytest.approx([getattr(curve, name) for name in CURVE_METRICS])


def test_one_group_is_evaluated_as_a_split_is_in_any_order(shots):
    assert estimate([shots], ALARM).items() <= shot_metrics(shots[::-1], 0.5, ALARM).items()


def test_more_seeds_do_not_count_as_more_shots(shots):
    once, thrice = estimate([shots], ALARM), estimate([shots] * 3, ALARM)
    assert thrice == {key: pytest.approx(value) for key, value in once.items()}


def test_more_folds_do_narrow_the_interval(shots):
    folds = [[replace(s, id=ShotId(machine, s.id.number)) for s in shots] for machine in "abcd"]
    ratio = width(estimate(folds, ALARM)) / width(estimate([shots], ALARM))
    assert ratio == pytest.approx(0.5, abs=0.05)


def test_the_scores_of_two_groups_are_never_pooled(shots):
    shifted = [replace(shot, score=shot.score + 100) for shot in shots[1::2]]
    mean = (roc(shots[::2], ALARM).auc + roc(shots[1::2], ALARM).auc) / 2
    assert estimate([shots[::2], shifted], ALARM)["auc"] == pytest.approx(mean)


def test_a_predictor_does_not_differ_from_itself_whatever_the_seeds_and_order(shots):
    difference = paired_difference([shots, shots], [shots[::-1]], ALARM)
    for name in CURVE_METRICS:
        assert [difference[name], *difference[f"{name}_interval"]] == pytest.approx([0, 0, 0])


def test_pairing_resolves_a_gain_far_smaller_than_either_interval(shots):
    better = [replace(shot, score=shot.score + 0.1 * shot.label.disruptive) for shot in shots]
    gain = paired_difference([better], [shots], ALARM)
    assert gain["auc"] == pytest.approx(roc(better, ALARM).auc - roc(shots, ALARM).auc)
    assert 0 < gain["auc_interval"][0] < gain["auc"] < width(estimate([shots], ALARM)) / 4


def test_intervals_cover_the_truth_about_as_often_as_they_say(peaking):
    # Two folds and two seeds. Peaks are normal with unit variance, most of it the shot's own.
    rng, trials, covered = np.random.default_rng(0), 100, np.zeros(2)
    truth = {"auc": NORMAL.cdf(2**-0.5), "tpr_at_5pct_fpr": NORMAL.cdf(1 - NORMAL.inv_cdf(0.95))}
    for _ in range(trials):
        seeds = 0.9**0.5 * rng.normal(size=120) + 0.1**0.5 * rng.normal(size=(2, 120))
        runs = [peaking(1 + peak[:40], peak[40:]) for peak in seeds]
        metrics = estimate([run[fold::2] for run in runs for fold in (0, 1)], ALARM)
        ends = np.array([metrics[f"{name}_interval"] for name in truth]).T
        covered += (ends[0] <= list(truth.values())) & (list(truth.values()) <= ends[1])
    assert (covered / trials >= 0.88).all()
    assert covered[0] < trials


def test_runs_that_cannot_be_compared_are_refused_with_the_cause(shots):
    def relabelled(label):
        return [[replace(shots[0], label=label), *shots[1:]]]

    for other, cause in [
        ([], "no groups"),
        ([shots[2:]], "only the first has 2 shots and only the second 0, among them test 0"),
        (relabelled(Label()), "test 0: is disrupted at 0.1 s in one run and clean in another"),
        (relabelled(Label(0.2)), "disrupted at 0.2 s in another"),
        ([shots, *relabelled(Label())], "clean in another"),
        ([shots + shots], "test 0: is twice in one group"),
        ([shots, shots[:5]], "group 2 of 2: .* 0 clean"),
    ]:
        with pytest.raises(InputError, match=cause):
            paired_difference([shots], other, ALARM)
