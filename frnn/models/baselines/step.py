"""Baselines a step at a time: their features from a history, and then their own kernels."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from frnn.models.baselines import features, mlp, neighbours, svm
from frnn.models.baselines.base import Arrays, Task
from frnn.models.baselines.fitting import score_baseline
from frnn.models.model import Weights
from frnn.primitives.step import Stage, pushed


def baseline_stage(task: Task, stored: Weights) -> Stage:
    """Takes the inputs, and whether they are a shot's first. Gives the score, as (1,)."""
    weights = {name: np.asarray(array) for name, array in stored.items()}
    ends = np.cumsum([signal.channels for signal in task.signals])
    moment = np.zeros((1, ends[-1]), np.float32)
    score_baseline(task, weights, [moment], jax.local_devices()[:1])  # refuses damaged weights

    if task.type == "threshold":

        def watch(state: Any, x: jax.Array, first: jax.Array) -> tuple[Any, jax.Array]:
            return state, weights["sign"] * jnp.split(x, ends)[int(weights["signal"])].mean()[None]

        return Stage((), watch)

    lags = sorted({max(round(seconds / task.dt), 1) for seconds in task.settings.differences})
    length = max(round(task.settings.window / task.dt), svm.FEWEST_STEPS)
    ages = np.arange(svm.WINDOWS * length) if task.type == "svm" else np.array([0, *lags])
    reach = int(ages[-1]) + 1

    def advance(state: Any, x: jax.Array, first: jax.Array) -> tuple[Any, jax.Array]:
        history, opening, played = state
        now = _levels(jnp.split(x, ends)[:-1])
        history, opening = pushed(history, now), jnp.where(first, now, opening)
        played = jnp.where(first, 0, jnp.minimum(played + 1, reach))
        # Before its first step, a shot is taken to have been steady.
        past = jnp.where(ages[:, None] <= played, history[reach - 1 - ages], opening[None])
        if task.type == "svm":
            score = svm.decide(weights, _spectra(past.reshape(svm.WINDOWS, length, -1)))
        else:
            row = jnp.concatenate([now, (now[None] - past[1:]).ravel()])
            score = _score(task, weights, row[None])
        return (history, opening, played), score

    empty = np.zeros((reach, features.levels(task, moment).shape[1]), np.float32)
    return Stage((empty, empty[0], np.int32(0)), advance)


def _levels(signals: list[jax.Array]) -> jax.Array:
    columns = []
    for values in signals:
        if len(values) > features.BANDS:
            bands = [band.mean() for band in jnp.array_split(values, features.BANDS)]
            values = jnp.stack([*bands, values.std()])
        columns.append(values)
    return jnp.concatenate(columns)


def _spectra(windows: jax.Array) -> Any:
    """A row from (windows, steps, levels). Running backwards leaves a spectrum's size alone."""
    length = windows.shape[1]
    turns = 2 * np.pi / length * np.outer(np.arange(1, length // 2 + 1), np.arange(length))
    real, imag = (jnp.einsum("ft,wtl->wfl", wave(turns), windows) for wave in (np.cos, np.sin))
    spread = jnp.sqrt(real**2 + imag**2).std(axis=1)
    return jnp.hstack([windows.mean(axis=1), spread]).reshape(1, -1)


def _score(task: Task, weights: Arrays, rows: Any) -> jax.Array:
    if task.type == "mlp":
        return mlp.forward(weights, rows)
    if task.type == "neighbours":
        memory = jnp.asarray(weights["moments"]), jnp.asarray(weights["positive"])
        count = min(task.settings.neighbours, len(memory[0]))
        return neighbours.vote(memory, jnp.asarray(features.scaled(rows, weights)), count)
    total = _sum_of_leaves(weights, rows[0])[None]
    return jax.nn.sigmoid(total) if task.type == "boosting" else total


def _sum_of_leaves(trees: Arrays, row: jax.Array) -> jax.Array:
    """For as many levels as the deepest tree has, so that every step takes as long."""

    def look(table: Any, index: jax.Array) -> jax.Array:
        return jnp.take(table.ravel(), index, mode="clip")

    node, level = jnp.asarray(trees["roots"]), trees["roots"]
    while len(level := np.setdiff1d(trees["children"][level], level)):
        right = look(row, look(trees["column"], node)) > look(trees["split"], node)
        node = look(trees["children"], 2 * node + right)
    return look(trees["value"], node).sum()
