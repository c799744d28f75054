"""The stored arrays give what scikit-learn's own estimators do."""

import jax
import numpy as np
import pytest
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeRegressor

from frnn.models.baseline import Example
from frnn.models.baselines import mlp, svm
from frnn.models.baselines._features import scaled
from frnn.models.baselines._trees import as_arrays


def rows_of(baseline, shots):
    return np.vstack([baseline.features(shot.inputs, np.arange(len(shot.time))) for shot in shots])


def scores(baseline, weights, shots, devices=None):
    inputs = [shot.inputs for shot in shots]
    return np.concatenate(baseline.score(weights, inputs, jax.devices()[:devices]))[:, 0]


@pytest.mark.parametrize("kind", ["forest", "boosting"])
def test_trees(kind, fitted, training, unseen):
    baseline, weights = fitted(kind)
    sample, _ = baseline.sample(training, seed=0)
    theirs = baseline.grow(sample, seed=0).predict_proba(rows_of(baseline, unseen))[:, 1]
    np.testing.assert_allclose(scores(baseline, weights, unseen), theirs, atol=1e-6)


def test_a_split_between_adjacent_floats_keeps_them_apart(baseline_of):
    inputs = np.zeros((2, 21), np.float32)
    inputs[0, 0] = np.nextafter(np.float32(8), np.float32(9))
    inputs[1, 0] = np.nextafter(inputs[0, 0], np.float32(9))
    weights = as_arrays([DecisionTreeRegressor().fit(inputs[:, :1], [0, 1])], gain=1)
    reached = baseline_of("forest").score_steps(weights, [inputs], jax.devices())
    assert reached.tolist() == [0, 1]


def test_mlp(fitted, training, unseen):
    baseline, weights = fitted("mlp")
    sample, _ = baseline.sample(training, seed=0)
    network = mlp.train(scaled(sample.rows, weights), sample.positive, seed=0)
    theirs = network.predict_proba(scaled(rows_of(baseline, unseen), weights))[:, 1]
    np.testing.assert_allclose(scores(baseline, weights, unseen), theirs, atol=1e-5)


def test_svm(fitted, training, unseen):
    baseline, weights = fitted("svm")
    sample, _ = baseline.sample(training, seed=0)
    machines, combiner = svm.train(sample._replace(rows=scaled(sample.rows, weights)))
    windows = np.split(scaled(rows_of(baseline, unseen), weights), 3, axis=1)
    first = [machine.decision_function(x) for machine, x in zip(machines, windows, strict=True)]
    theirs = combiner.decision_function(np.transpose(first))
    np.testing.assert_allclose(scores(baseline, weights, unseen), theirs, atol=1e-4)


@pytest.mark.parametrize(("steps", "k", "devices"), [(17_001, 7, 2), (500, 1, 1), (40, 1000, 2)])
def test_neighbours(steps, k, devices, baseline_of, training, unseen):
    """Over several uneven blocks, on one device, and with fewer time steps than neighbours."""
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(steps, 21)).astype(np.float32)
    noise = Example(training[0].id, np.arange(steps) * 0.01, inputs, rng.uniform(0.03, 0.2, steps))
    baseline = baseline_of("neighbours", neighbours=k)
    weights = baseline.fit([noise], seed=0)
    shots = [*unseen[:4], noise._replace(time=noise.time[:30], inputs=inputs[:30])]
    theirs = KNeighborsClassifier(min(k, steps), weights="distance", algorithm="kd_tree")
    theirs.fit(weights["moments"], weights["positive"])
    expected = theirs.predict_proba(scaled(rows_of(baseline, shots), weights))[:, 1]
    np.testing.assert_allclose(scores(baseline, weights, shots, devices), expected, atol=1e-5)
