"""Gradient-boosted trees."""

from collections.abc import Iterable, Sequence

import jax
import numpy as np
from scipy.special import expit
from sklearn.ensemble import GradientBoostingClassifier

from frnn.models.baselines.base import Arrays, Example, Task
from frnn.models.baselines.features import levels_and_changes
from frnn.models.baselines.sample import Sample, draw
from frnn.models.baselines.trees import as_arrays, sum_of_leaves

_SAMPLES = 100_000


def fit(task: Task, examples: Iterable[Example], seed: int) -> Arrays:
    sample, _ = draw(task, examples, levels_and_changes, task.settings.samples or _SAMPLES, seed)
    boosted = grow(task, sample, seed)
    return as_arrays(boosted.estimators_[:, 0], gain=boosted.learning_rate)


def score(
    task: Task, weights: Arrays, inputs: Sequence[np.ndarray], devices: Sequence[jax.Device]
) -> np.ndarray:
    return expit(sum_of_leaves(task, weights, inputs, devices))


def grow(task: Task, sample: Sample, seed: int) -> GradientBoostingClassifier:
    """Not the faster histogram variant, whose trees scikit-learn keeps private."""
    boosted = GradientBoostingClassifier(
        n_estimators=task.settings.trees,
        learning_rate=0.04,
        max_depth=6,
        min_samples_leaf=20,
        max_features="sqrt",
        subsample=0.3,
        init="zero",
        random_state=seed,
    )
    return boosted.fit(sample.rows, sample.positive)
