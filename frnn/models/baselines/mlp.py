"""A multilayer perceptron with two hidden layers."""

import warnings
from collections.abc import Iterable, Sequence

import jax
import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier

from frnn.models.baselines.base import (
    Arrays,
    Example,
    Layout,
    Task,
    check_layout,
    columns,
    described,
    map_rows,
)
from frnn.models.baselines.features import levels_and_changes, scaled, scaling
from frnn.models.baselines.sample import draw

_SAMPLES = 200_000
_BATCH, _UPDATES = 200, 3000
_LAYOUT: Layout = {
    "centre": (np.float32, "columns"),
    "gain": (np.float32, "columns"),
    "matrix.0": (np.float32, "columns first"),
    "offset.0": (np.float32, "first"),
    "matrix.1": (np.float32, "first second"),
    "offset.1": (np.float32, "second"),
    "matrix.2": (np.float32, "second outputs"),
    "offset.2": (np.float32, "outputs"),
}


def fit(task: Task, examples: Iterable[Example], seed: int) -> Arrays:
    sample, _ = draw(task, examples, levels_and_changes, task.settings.samples or _SAMPLES, seed)
    weights = scaling(sample.rows)
    network = train(scaled(sample.rows, weights), sample.positive, seed)
    for k, (matrix, offset) in enumerate(zip(network.coefs_, network.intercepts_, strict=True)):
        weights |= {f"matrix.{k}": matrix, f"offset.{k}": offset}
    return weights


def score(
    task: Task, weights: Arrays, inputs: Sequence[np.ndarray], devices: Sequence[jax.Device]
) -> np.ndarray:
    check_layout(task, weights, _LAYOUT, columns=columns(task, levels_and_changes), outputs=1)
    return map_rows(forward, weights, described(task, levels_and_changes, inputs), devices)


def train(rows: np.ndarray, positive: np.ndarray, seed: int) -> MLPClassifier:
    """For a set number of updates: stopping on held-out steps would leak between neighbours."""
    batch = min(_BATCH, len(rows))
    epochs = -(-_UPDATES * batch // len(rows))
    network = MLPClassifier(
        (64, 32), alpha=0.3, batch_size=batch, max_iter=min(epochs, 50), random_state=seed
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return network.fit(rows, positive)


def forward(weights: Arrays, rows: np.ndarray) -> jax.Array:
    def layer(k: int, x: np.ndarray | jax.Array) -> jax.Array:
        return jax.numpy.dot(x, weights[f"matrix.{k}"]) + weights[f"offset.{k}"][None]

    hidden = jax.nn.relu(layer(1, jax.nn.relu(layer(0, scaled(rows, weights)))))
    return jax.nn.sigmoid(layer(2, hidden)[:, 0])
