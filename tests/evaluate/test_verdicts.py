"""Each verdict speaks where it applies, and is silent elsewhere."""

from dataclasses import replace

import numpy as np
import pytest

from frnn.evaluate import UNARMED, AlarmSettings, paired_difference, roc, shot_metrics, verdicts
from frnn.evaluate.curves import chance_auc
from frnn.evaluate.intervals import curve_metrics
from frnn.primitives.shot import Label, ScoredShot, ShotId

ALARM = AlarmSettings(max_warning=0.2)


def noisy(skill=5.0, counts=(40, 40), steps=(50, 50), early=0.0, seed=0):
    """Disruptive and clean shots of noise every 10 ms.

    A disruptive one gains `skill` 100 ms before its end, and `early` at its first time step.
    """
    rng, shots = np.random.default_rng(seed), []
    for number, disrupts in enumerate(np.repeat([True, False], counts)):
        time = np.arange(steps[0] if disrupts else steps[1]) / 100
        score = rng.normal(size=len(time)).astype(np.float32)
        score[[0, -11]] += disrupts * np.array([early, skill])
        shots.append(
            ScoredShot(ShotId("a", number), Label(time[-1] if disrupts else None), time, score)
        )
    return shots


def said(shots, threshold=3.0, alarm=ALARM, **more):
    metrics = {"test": shot_metrics(shots, threshold, alarm), **more}
    return " ".join(map(str, verdicts(metrics, alarm)))


def beside(shots, trees):
    difference = paired_difference([shots], [trees], ALARM)
    return {
        "type": "forest",
        "split": "test",
        **curve_metrics(trees, ALARM),
        "difference": difference,
    }


def test_a_sound_result_needs_no_verdict():
    assert said(noisy(), validation=shot_metrics(noisy(seed=1), 3.0, ALARM)) == ""


def test_noise_is_chance_although_long_disruptive_shots_lift_its_area():
    shots = noisy(skill=0, counts=(100, 100), steps=(200, 40))
    assert curve_metrics(shots, ALARM)["auc_interval"][0] > 0.7
    assert "No better than chance" in said(shots)
    assert "chance" not in said(noisy(counts=(100, 100), steps=(200, 40)))


@pytest.mark.parametrize("steps", [(50, 50), (150, 30), (30, 150)])
def test_chance_is_the_area_of_the_better_kind_of_random_score(steps):
    by_step = noisy(skill=0, counts=(1500, 1500), steps=steps)
    by_shot = [replace(shot, score=np.full_like(shot.score, shot.score[0])) for shot in by_step]
    expected = max(roc(shots, ALARM).auc for shots in (by_step, by_shot))
    assert chance_auc(by_step, ALARM) == pytest.approx(expected, abs=0.025)


def test_time_steps_that_are_not_armed_give_chance_no_help():
    shots = noisy(steps=(203, 50))
    for shot in shots[:40]:
        shot.score[:100] = UNARMED
    assert chance_auc(shots, ALARM) == pytest.approx(100 / 150)


@pytest.mark.parametrize(
    ("network", "trees", "claim"),
    [
        ({}, {"skill": 1}, "Better than a random forest in auc and strict_auc."),
        ({"skill": 3}, {"skill": 9}, "Worse than a random forest in auc and strict_auc."),
        ({}, {"early": 9}, "Better than a random forest in strict_auc."),
        (
            {"early": 9},
            {"skill": 3},
            "Better than a random forest in auc, but worse in strict_auc.",
        ),
        ({"skill": 3}, {"skill": 3, "seed": 2}, "No better than a random forest, and no worse"),
    ],
)
def test_the_paired_intervals_decide_against_the_trees(network, trees, claim):
    shots = noisy(**network)
    metrics = {"test": shot_metrics(shots, 2.0, ALARM), "baseline": beside(shots, noisy(**trees))}
    (verdict,) = verdicts(metrics, ALARM)
    assert verdict.claim.startswith(claim)
    assert verdict.is_good == (claim.startswith("Better") and "worse" not in claim)
    assert ("model.type=forest" in verdict.evidence) == claim.startswith("Worse")
    assert not verdicts(metrics | {"evaluated": metrics["test"]}, ALARM)


def test_a_handful_of_shots_is_counted_with_what_one_moves():
    assert said(noisy(counts=(5, 20))) == (
        "The test results rest on only 5 disruptive shots. "
        "One shot moves the true-positive rate by 20 points."
    )
    assert "only 10 clean shots. One shot moves the false-alarm rate by 10 points" in said(
        noisy(counts=(20, 10))
    )
    validation = shot_metrics(noisy(counts=(20, 4)), 3.0, ALARM)
    assert said(noisy(), validation=validation).startswith(
        "The threshold was tuned on only 4 clean"
    )


def test_a_threshold_that_warns_of_under_a_tenth_is_named():
    shots = noisy(skill=9)
    peaks = sorted((shot.score.max() for shot in shots), reverse=True)
    assert "warns of nothing. It sounds in time for 0 of 40" in said(shots, peaks[0])
    assert "warns of almost nothing. It sounds in time for 3 of 40" in said(shots, peaks[3])
    assert said(shots, peaks[4]) == ""


def test_a_window_longer_than_most_shots_makes_the_areas_one():
    shots, alarm = noisy(), AlarmSettings()
    assert roc(shots, alarm).auc == roc(shots, alarm).strict_auc
    assert "says nothing that auc does not. alarm.max_warning, 1024 ms" in said(shots, alarm=alarm)
    longer = noisy(steps=(150, 50))
    most = said(longer[:19] + shots[19:], alarm=alarm)
    assert "says little" in most
    assert "longer than 21 of 40 disruptive shots" in most
    assert said(longer[:20] + shots[20:], alarm=alarm) == ""


def test_metrics_of_an_earlier_release_get_the_verdicts_that_they_allow():
    metrics = shot_metrics(noisy(skill=0, counts=(5, 40)), -9.0, AlarmSettings())
    del metrics["chance_auc"], metrics["can_be_early"]
    (verdict,) = verdicts({"test": metrics}, ALARM)
    assert "only 5 disruptive shots" in verdict.claim
