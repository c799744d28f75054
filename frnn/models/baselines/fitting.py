"""Fitting and scoring any baseline.

scikit-learn fits them, but only plain arrays are kept, and a few lines of JAX score with those. So
a run holds no pickle, and gives the same scores whichever scikit-learn is installed later.
"""

from collections.abc import Iterable, Sequence
from types import ModuleType

import jax
import numpy as np
import pandas as pd

from frnn.models.baselines import boosting, forest, mlp, neighbours, svm, threshold
from frnn.models.baselines.base import Arrays, Example, Task, require
from frnn.models.model import Weights
from frnn.primitives.errors import InputError

_BASELINES: dict[str, ModuleType] = {
    "threshold": threshold,
    "svm": svm,
    "forest": forest,
    "boosting": boosting,
    "mlp": mlp,
    "neighbours": neighbours,
}


def fit_baseline(task: Task, examples: Iterable[Example], seed: int) -> Weights:
    """Reads the examples once, a shot at a time."""

    return _BASELINES[task.type].fit(task, examples, seed)


def score_baseline(
    task: Task, weights: Weights, inputs: Sequence[np.ndarray], devices: Sequence[jax.Device]
) -> list[np.ndarray]:
    """For each shot, (steps,) float32; higher is more dangerous. No score uses a later step."""
    if not inputs:
        return []
    scores = _BASELINES[task.type].score(task, _as_arrays(weights), inputs, devices)
    require(task, np.isfinite(scores).all(), "its scores are not finite")
    return np.split(scores, np.cumsum([len(shot) for shot in inputs[:-1]], dtype=int))


def similar_moments(
    task: Task,
    weights: Weights,
    inputs: np.ndarray,
    step: int,
    count: int,
    devices: Sequence[jax.Device],
) -> pd.DataFrame:
    """The `count` training shots that came closest to one step of a shot, nearest first.

    Columns: machine, shot, time, time_until_disrupt (NaN in a clean shot) and distance.
    """
    if task.type != "neighbours":
        raise InputError(f"only model.type=neighbours remembers its shots, not {task.type}")
    if not 0 <= step < len(inputs):
        raise InputError(f"step {step} is outside the shot, which has {len(inputs)} steps")
    if count < 1:
        raise InputError(f"count should be at least 1, not {count}")
    return neighbours.nearest_shots(task, _as_arrays(weights), inputs, step, devices).head(count)


def _as_arrays(weights: Weights) -> Arrays:
    return {name: np.asarray(array) for name, array in weights.items()}
