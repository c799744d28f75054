"""scikit-learn's decision trees as plain arrays, and the sum of the leaves that a row reaches."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from frnn.models.baselines.base import (
    Arrays,
    Layout,
    Task,
    check_indices,
    check_layout,
    columns,
    described,
    map_rows,
    require,
)
from frnn.models.baselines.features import levels_and_changes

_LAYOUT: Layout = {
    "roots": (np.int32, "trees"),
    "column": (np.int32, "nodes"),
    "split": (np.float32, "nodes"),
    "children": (np.int32, "nodes sides"),
    "value": (np.float32, "nodes"),
}


def as_arrays(estimators: Sequence[Any], gain: float) -> Arrays:
    """All nodes end to end, their values times `gain`. A leaf is its own child on both sides."""
    trees = [estimator.tree_ for estimator in estimators]
    sizes = [tree.node_count for tree in trees]
    roots = np.cumsum([0, *sizes[:-1]])
    local = np.concatenate([np.c_[tree.children_left, tree.children_right] for tree in trees])
    own, offset = np.arange(len(local)), np.repeat(roots, sizes)
    return {
        "roots": roots.astype(np.int32),
        "column": np.concatenate([tree.feature for tree in trees]).clip(0).astype(np.int32),
        "split": _rounded_down(np.concatenate([tree.threshold for tree in trees])),
        "children": np.where(local < 0, own[:, None], local + offset[:, None]).astype(np.int32),
        "value": np.concatenate([gain * tree.value[:, 0, -1] for tree in trees], dtype=np.float32),
    }


def sum_of_leaves(
    task: Task, weights: Arrays, inputs: Sequence[np.ndarray], devices: Sequence[jax.Device]
) -> np.ndarray:
    check_layout(task, weights, _LAYOUT, sides=2)
    nodes = np.arange(len(weights["value"]))
    check_indices(task, weights, "column", columns(task, levels_and_changes))
    check_indices(task, weights, "roots", len(nodes))
    check_indices(task, weights, "children", len(nodes))
    require(task, (weights["children"] >= nodes[:, None]).all(), "a tree has a loop")
    return map_rows(_descend, weights, described(task, levels_and_changes, inputs), devices)


def _descend(trees: Arrays, rows: jax.Array) -> jax.Array:
    """Every row in every tree at once, a level at a time, until none moves."""

    def down(state: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        node, _ = state
        seen = rows[jnp.arange(len(rows))[None], trees["column"][node]]
        child = trees["children"][node, (seen > trees["split"][node]).astype(jnp.int32)]
        return child, (child != node).any()

    roots = jnp.tile(trees["roots"][:, None], (1, len(rows)))
    leaves, _ = jax.lax.while_loop(lambda state: state[1], down, (roots, True))
    return jnp.sum(trees["value"][leaves], axis=0)


def _rounded_down(splits: np.ndarray) -> np.ndarray:
    """To float32, such that every float32 stays on its side of the split."""
    nearest = splits.astype(np.float32)
    return np.where(nearest > splits, np.nextafter(nearest, np.float32(-np.inf)), nearest)
