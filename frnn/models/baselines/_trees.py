"""What the forest and boosting share: scikit-learn's decision trees, stored as plain arrays."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from frnn.hardware.devices import Devices
from frnn.models.baseline import Arrays, Inputs, Layout
from frnn.models.baselines._features import FeatureBaseline, map_rows


class Trees(FeatureBaseline):
    """The score is the sum of the leaves that a row of features reaches."""

    reads = ("samples", "differences", "trees")
    default_samples = 100_000
    layout: ClassVar[Layout] = {
        "roots": (np.int32, "trees"),
        "column": (np.int32, "nodes"),
        "split": (np.float32, "nodes"),
        "children": (np.int32, "nodes 2"),
        "value": (np.float32, "nodes"),
    }

    def check(self, weights: Arrays, **lengths: int) -> None:
        super().check(weights, **lengths)
        nodes = np.arange(len(weights["value"]))
        self.check_indices(weights, "column", self.columns)
        self.check_indices(weights, "roots", len(nodes))
        self.check_indices(weights, "children", len(nodes))
        self.require((weights["children"] >= nodes[:, None]).all(), "a tree has a loop")

    def score_steps(self, weights: Arrays, inputs: Inputs, devices: Devices) -> np.ndarray:
        return map_rows(_descend, weights, self.feature_pieces(inputs), devices)

    def decide(self, weights: Arrays, rows: Any) -> jax.Array:
        """For one row. It descends as far as the deepest tree, so every time step takes as long."""

        def look(table: Any, index: jax.Array) -> jax.Array:
            return jnp.take(table.ravel(), index, mode="clip")

        node, level = jnp.asarray(weights["roots"]), weights["roots"]
        while len(level := np.setdiff1d(weights["children"][level], level)):
            right = look(rows, look(weights["column"], node)) > look(weights["split"], node)
            node = look(weights["children"], 2 * node + right)
        return look(weights["value"], node).sum()[None]


def _descend(trees: Arrays, rows: jax.Array) -> jax.Array:
    """Move every row down every tree, a level at a time, until none moves."""

    def down(state: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        node, _ = state
        seen = rows[jnp.arange(len(rows))[None], trees["column"][node]]
        child = trees["children"][node, (seen > trees["split"][node]).astype(jnp.int32)]
        return child, (child != node).any()

    roots = jnp.tile(trees["roots"][:, None], (1, len(rows)))
    leaves, _ = jax.lax.while_loop(lambda state: state[1], down, (roots, True))
    return jnp.sum(trees["value"][leaves], axis=0)


def as_arrays(estimators: Sequence[Any], gain: float) -> Arrays:
    """All the nodes end to end, with their values times `gain`. A leaf is its own two children."""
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


def _rounded_down(splits: np.ndarray) -> np.ndarray:
    """Round to float32, such that every float32 stays on its side of the split."""
    nearest = splits.astype(np.float32)
    return np.where(nearest > splits, np.nextafter(nearest, np.float32(-np.inf)), nearest)
