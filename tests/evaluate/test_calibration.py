import json

import numpy as np
import pytest
from sklearn.calibration import calibration_curve
from sklearn.metrics import brier_score_loss

from frnn.evaluate import UNARMED
from frnn.evaluate.metrics import calibration
from frnn.primitives.errors import InputError


def test_agrees_with_scikit_learn(spiking):
    rng = np.random.default_rng(0)
    shots = [spiking(dict(enumerate(rng.uniform(size=2001))), kind) for kind in (True, False)]
    probability = np.concatenate([shot.score for shot in shots]).astype(float)
    truth = np.concatenate([np.arange(2001)[::-1] <= 300, np.zeros(2001, bool)])
    found = json.loads(json.dumps(calibration(shots, horizon=0.3), allow_nan=False))
    observed, predicted = calibration_curve(truth, probability, n_bins=10, strategy="uniform")
    assert found["brier"] == pytest.approx(brier_score_loss(truth, probability))
    assert [row["observed"] for row in found["reliability"]] == pytest.approx(observed)
    assert [row["predicted"] for row in found["reliability"]] == pytest.approx(predicted)
    share = np.histogram(probability, 10, (0, 1))[0] / len(probability)
    assert found["expected_calibration_error"] == pytest.approx(share @ abs(observed - predicted))


def test_a_perfect_forecast_has_no_error_and_unarmed_steps_do_not_count(spiking):
    shots = [spiking(dict.fromkeys(range(101), 1)), spiking({5: UNARMED}, disruptive=False)]
    found = calibration(shots, horizon=0.1)
    assert (found["brier"], found["expected_calibration_error"]) == (0, 0)
    assert found["base_rate"] == 101 / 4001
    rows = [(row["low"], row["steps"], row["shots"]) for row in found["reliability"]]
    assert rows == [(0, 3900, 2), (0.9, 101, 1)]


def test_what_is_no_probability_is_refused(spiking):
    for shots, horizon, cause in [
        ([spiking({5: 1.5})], 0.1, "test 1: the score at 41.995 s is 1.5"),
        ([spiking({})], 0, "must be positive"),
        ([], 0.1, "no armed step"),
    ]:
        with pytest.raises(InputError, match=cause):
            calibration(shots, horizon)


def test_a_shot_that_is_never_armed_changes_nothing(spiking):
    armed, never = spiking({5: 0.7}), spiking(dict.fromkeys(range(2001), UNARMED))
    assert calibration([armed, never], 0.1) == calibration([armed], 0.1)
