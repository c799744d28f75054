"""Gradient-boosted trees."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from scipy.special import expit
from sklearn.ensemble import GradientBoostingClassifier

from frnn.hardware.devices import Devices
from frnn.models.baseline import Arrays, Example, Inputs
from frnn.models.baselines._features import Sample
from frnn.models.baselines._trees import Trees, as_arrays


class Boosting(Trees):
    """The leaves add up to the log-odds of the score."""

    def fit(self, examples: Iterable[Example], seed: int) -> Arrays:
        sample, _ = self.sample(examples, seed)
        boosted = self.grow(sample, seed)
        return as_arrays(boosted.estimators_[:, 0], gain=boosted.learning_rate)

    def grow(self, sample: Sample, seed: int) -> GradientBoostingClassifier:
        """The histogram variant would be faster, but scikit-learn keeps its trees private."""
        boosted = GradientBoostingClassifier(
            n_estimators=self.task.settings.trees,
            learning_rate=0.04,
            max_depth=6,
            min_samples_leaf=20,
            max_features="sqrt",
            subsample=0.3,
            init="zero",
            random_state=seed,
        )
        return boosted.fit(sample.rows, sample.positive)

    def score_steps(self, weights: Arrays, inputs: Inputs, devices: Devices) -> np.ndarray:
        return expit(super().score_steps(weights, inputs, devices))

    def decide(self, weights: Arrays, rows: Any) -> jax.Array:
        return jax.nn.sigmoid(super().decide(weights, rows))
