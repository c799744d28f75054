"""A multilayer perceptron with two hidden layers."""

import warnings
from collections.abc import Iterable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier

from frnn.models.baseline import Arrays, Example, Layout
from frnn.models.baselines._features import FeatureBaseline, scaled, scaling

_BATCH, _UPDATES = 200, 3000


class Mlp(FeatureBaseline):
    default_samples = 200_000
    layout: ClassVar[Layout] = {
        "centre": (np.float32, "columns"),
        "gain": (np.float32, "columns"),
        "matrix.0": (np.float32, "columns first"),
        "offset.0": (np.float32, "first"),
        "matrix.1": (np.float32, "first second"),
        "offset.1": (np.float32, "second"),
        "matrix.2": (np.float32, "second 1"),
        "offset.2": (np.float32, "1"),
    }

    def fit(self, examples: Iterable[Example], seed: int) -> Arrays:
        sample, _ = self.sample(examples, seed)
        weights = scaling(sample.rows)
        network = train(scaled(sample.rows, weights), sample.positive, seed)
        for k, (matrix, offset) in enumerate(zip(network.coefs_, network.intercepts_, strict=True)):
            weights |= {f"matrix.{k}": matrix, f"offset.{k}": offset}
        return weights

    def decide(self, weights: Arrays, rows: Any) -> jax.Array:
        def layer(k: int, x: jax.Array) -> jax.Array:
            return jnp.dot(x, weights[f"matrix.{k}"]) + weights[f"offset.{k}"][None]

        hidden = jax.nn.relu(layer(1, jax.nn.relu(layer(0, scaled(rows, weights)))))
        return jax.nn.sigmoid(layer(2, hidden)[:, 0])


def train(rows: np.ndarray, positive: np.ndarray, seed: int) -> MLPClassifier:
    """There is no early stopping, since held-out time steps would be like their neighbours."""
    batch = min(_BATCH, len(rows))
    epochs = -(-_UPDATES * batch // len(rows))
    network = MLPClassifier(
        (64, 32), alpha=0.3, batch_size=batch, max_iter=min(epochs, 50), random_state=seed
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return network.fit(rows, positive)
