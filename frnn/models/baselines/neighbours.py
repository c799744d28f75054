"""Distance-weighted k nearest neighbours among remembered moments of the training shots."""

from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from frnn.models.baselines.base import (
    Arrays,
    Example,
    Layout,
    Task,
    check_indices,
    check_layout,
    columns,
    described,
    map_rows,
)
from frnn.models.baselines.features import levels_and_changes, scaled, scaling
from frnn.models.baselines.sample import draw

_Found = tuple[jax.Array, jax.Array]

_SAMPLES = 20_000
_BLOCK = 8192
"""Remembered moments compared at once."""
_SPARE = 16
"""Candidates beyond k, since the fast distances that find them are rounded."""
_LAYOUT: Layout = {
    "centre": (np.float32, "columns"),
    "gain": (np.float32, "columns"),
    "moments": (np.float32, "moments columns"),
    "positive": (np.bool_, "moments"),
    "time": (np.float64, "moments"),
    "lead": (np.float64, "moments"),  # negative in a clean shot
    "shot": (np.int64, "moments"),
    "machines": (np.bytes_, "shots"),
    "numbers": (np.int64, "shots"),
}


def fit(task: Task, examples: Iterable[Example], seed: int) -> Arrays:
    size = task.settings.samples or _SAMPLES
    sample, shots = draw(task, examples, levels_and_changes, size, seed)
    weights = scaling(sample.rows)
    return weights | {
        "moments": scaled(sample.rows, weights),
        "positive": sample.positive,
        "time": sample.time,
        "lead": np.where(np.isfinite(sample.lead), sample.lead.clip(0), -1),
        "shot": sample.shot,
        "machines": np.array([shot.machine.encode() for shot in shots]),
        "numbers": np.array([shot.number for shot in shots], np.int64),
    }


def score(
    task: Task, weights: Arrays, inputs: Sequence[np.ndarray], devices: Sequence[jax.Device]
) -> np.ndarray:
    """The positive share of the k nearest moments, each weighing the inverse of its distance."""
    _check(task, weights)
    rows = (scaled(piece, weights) for piece in described(task, levels_and_changes, inputs))
    memory = weights["moments"], weights["positive"]
    return map_rows(vote, memory, rows, devices, min(task.settings.neighbours, len(memory[0])))


def nearest_shots(
    task: Task, weights: Arrays, inputs: np.ndarray, step: int, devices: Sequence[jax.Device]
) -> pd.DataFrame:
    """Every remembered shot at its moment most like this one, nearest first."""
    _check(task, weights)
    moment = scaled(levels_and_changes(task, inputs, np.array([step])), weights)
    distance = map_rows(_distance, moment, [weights["moments"]], devices)
    order = distance.argsort(kind="stable")
    best = order[np.sort(np.unique(weights["shot"][order], return_index=True)[1])]
    shot, lead = weights["shot"][best], weights["lead"][best]
    return pd.DataFrame(
        {
            "machine": [name.decode(errors="replace") for name in weights["machines"][shot]],
            "shot": weights["numbers"][shot],
            "time": weights["time"][best],
            "time_until_disrupt": np.where(lead < 0, np.nan, lead),
            "distance": distance[best],
        }
    )


def _check(task: Task, weights: Arrays) -> None:
    check_layout(task, weights, _LAYOUT, columns=columns(task, levels_and_changes))
    check_indices(task, weights, "shot", len(weights["numbers"]))


def vote(memory: tuple[jax.Array, jax.Array], rows: jax.Array, k: int) -> jax.Array:
    moments, positive = memory
    candidates = _search(moments, rows, min(k + _SPARE, len(moments)))
    closeness, places = jax.lax.top_k(-_distance(rows[:, None], moments[candidates]), k)
    votes = positive[jnp.take_along_axis(candidates, places, axis=1)]
    # Identical moments, if there are any, decide alone.
    weight = jnp.where(closeness[:, :1] == 0, closeness == 0, -1 / closeness)
    return jnp.sum(weight * votes, axis=1) / jnp.sum(weight, axis=1)


def _search(moments: jax.Array, rows: jax.Array, count: int) -> jax.Array:
    """(rows, count) indices of the nearest moments, by a matrix product for each block of them."""
    blocks = -(-len(moments) // _BLOCK)
    size = -(-len(moments) // blocks)
    spare = blocks * size - len(moments)
    halves = jnp.pad(jnp.sum(moments**2, axis=1) / 2, (0, spare), constant_values=jnp.inf)
    padded = jnp.pad(moments, ((0, spare), (0, 0))).reshape(blocks, size, -1)

    def merge(best: _Found, block: tuple[jax.Array, ...]) -> tuple[_Found, None]:
        some, half, start = block
        closeness, index = jax.lax.top_k(rows @ some.T - half[None], min(count, size))
        closeness, places = jax.lax.top_k(jnp.hstack([best[0], closeness]), count)
        index = jnp.take_along_axis(jnp.hstack([best[1], start + index]), places, axis=1)
        return (closeness, index), None

    nothing = jnp.full((len(rows), count), -jnp.inf), jnp.zeros((len(rows), count), jnp.int32)
    starts = size * jnp.arange(blocks, dtype=jnp.int32)
    return jax.lax.scan(merge, nothing, (padded, halves.reshape(blocks, size), starts))[0][1]


def _distance(one: jax.Array, other: jax.Array) -> jax.Array:
    return jnp.linalg.norm(one - other, axis=-1)
