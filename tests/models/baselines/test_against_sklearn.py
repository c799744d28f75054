"""The stored arrays give what scikit-learn's own estimators do."""

import jax
import numpy as np
import pytest
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeRegressor

from frnn.models.baselines import boosting, forest, mlp, svm, trees
from frnn.models.baselines.base import Example
from frnn.models.baselines.features import levels_and_changes, scaled
from frnn.models.baselines.fitting import fit_baseline, score_baseline
from frnn.models.baselines.sample import draw


def rows_of(task, shots, describe=levels_and_changes):
    return np.vstack([describe(task, shot.inputs, np.arange(len(shot.time))) for shot in shots])


def scores(task, weights, shots, devices=None):
    inputs = [shot.inputs for shot in shots]
    return np.concatenate(score_baseline(task, weights, inputs, jax.devices()[:devices]))


@pytest.mark.parametrize(("kind", "module"), [("forest", forest), ("boosting", boosting)])
def test_trees(kind, module, fitted, training, unseen):
    task, weights = fitted(kind)
    sample, _ = draw(task, training, levels_and_changes, 10_000, seed=0)
    theirs = module.grow(task, sample, seed=0).predict_proba(rows_of(task, unseen))[:, 1]
    np.testing.assert_allclose(scores(task, weights, unseen), theirs, atol=1e-6)


def test_a_split_between_adjacent_floats_keeps_them_apart(make_task):
    inputs = np.zeros((2, 21), np.float32)
    inputs[0, 0] = np.nextafter(np.float32(8), np.float32(9))
    inputs[1, 0] = np.nextafter(inputs[0, 0], np.float32(9))
    weights = trees.as_arrays([DecisionTreeRegressor().fit(inputs[:, :1], [0, 1])], gain=1)
    reached = trees.sum_of_leaves(make_task("forest"), weights, [inputs], jax.devices())
    assert reached.tolist() == [0, 1]


def test_mlp(fitted, training, unseen):
    task, weights = fitted("mlp")
    sample, _ = draw(task, training, levels_and_changes, 10_000, seed=0)
    network = mlp.train(scaled(sample.rows, weights), sample.positive, seed=0)
    theirs = network.predict_proba(scaled(rows_of(task, unseen), weights))[:, 1]
    np.testing.assert_allclose(scores(task, weights, unseen), theirs, atol=1e-5)


def test_svm(fitted, training, unseen):
    task, weights = fitted("svm")
    sample, _ = draw(task, training, svm.three_windows, 10_000, seed=0)
    machines, combiner = svm.train(sample._replace(rows=scaled(sample.rows, weights)))
    windows = np.split(scaled(rows_of(task, unseen, svm.three_windows), weights), 3, axis=1)
    first = [machine.decision_function(x) for machine, x in zip(machines, windows, strict=True)]
    theirs = combiner.decision_function(np.transpose(first))
    np.testing.assert_allclose(scores(task, weights, unseen), theirs, atol=1e-4)


@pytest.mark.parametrize(("steps", "k", "devices"), [(17_001, 7, 2), (500, 1, 1), (40, 1000, 2)])
def test_neighbours(steps, k, devices, make_task, training, unseen):
    """Over several uneven blocks, on one device, and with fewer moments than neighbours."""
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(steps, 21)).astype(np.float32)
    noise = Example(training[0].id, np.arange(steps) * 0.01, inputs, rng.uniform(0.03, 0.2, steps))
    task = make_task("neighbours", neighbours=k)
    weights = fit_baseline(task, [noise], seed=0)
    shots = [*unseen[:4], noise._replace(time=noise.time[:30], inputs=inputs[:30])]
    theirs = KNeighborsClassifier(min(k, steps), weights="distance", algorithm="kd_tree")
    theirs.fit(weights["moments"], weights["positive"])
    expected = theirs.predict_proba(scaled(rows_of(task, shots), weights))[:, 1]
    np.testing.assert_allclose(scores(task, weights, shots, devices), expected, atol=1e-5)
