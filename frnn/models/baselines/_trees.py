"""What the forest and boosting share: scikit-learn's decision trees, stored as plain arrays."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.tree._tree import NODE_DTYPE, TREE_LEAF, Tree

from frnn.hardware.devices import Devices
from frnn.models.baseline import Arrays, Example, Inputs, Layout
from frnn.models.baselines._features import FeatureBaseline, Sample, in_blocks
from frnn.primitives.shot import ShotId
from frnn.primitives.threads import for_each, in_threads

_ROWS_AT_ONCE = 8192


class Trees(FeatureBaseline):
    """The score is the sum of the leaves that a row of features reaches."""

    reads = ("samples", "differences", "trees", "levels")
    default_samples = 100_000
    layout: ClassVar[Layout] = {
        "roots": (np.int32, "trees"),
        "column": (np.int32, "nodes"),
        "split": (np.float32, "nodes"),
        "children": (np.int32, "nodes 2"),
        "value": (np.float32, "nodes"),
    }

    def sample(self, examples: Iterable[Example], seed: int) -> tuple[Sample, list[ShotId]]:
        """Growing a tree is mostly sorting, and few distinct values sort much faster.

        Splits fall half way between values, just where rounding changes. So the trees score
        features that have not been rounded.
        """
        sample, shots = super().sample(examples, seed)
        if levels := self.task.settings.levels:
            for_each(partial(_round_to_quantiles, levels=levels), sample.rows.T)
        return sample, shots

    def check(self, weights: Arrays, **lengths: int) -> None:
        super().check(weights, **lengths)
        nodes = np.arange(len(weights["value"]))
        self.check_indices(weights, "column", self.columns)
        self.check_indices(weights, "roots", len(nodes))
        self.check_indices(weights, "children", len(nodes))
        onward = weights["children"] - nodes[:, None]
        self.require(((onward > 0).all(axis=1) | ~onward.any(axis=1)).all(), "a tree has a loop")
        sizes = np.diff(weights["roots"], append=len(nodes))
        self.require(weights["roots"][0] == 0 and (sizes > 0).all(), "its trees are out of order")
        ends = np.repeat(weights["roots"] + sizes, sizes)
        self.require((weights["children"] < ends[:, None]).all(), "a tree leads into another")

    def score_steps(self, weights: Arrays, inputs: Inputs, devices: Devices) -> np.ndarray:
        """On the host's cores. Each row adds up its trees in order, so threads change nothing."""
        trees = _as_trees(weights, self.columns)

        def score(rows: np.ndarray) -> np.ndarray:
            total = sum((tree.predict(rows)[:, 0] for tree in trees), np.zeros(len(rows)))
            with np.errstate(over="ignore"):  # `score` refuses what is not finite
                return total.astype(np.float32)

        blocks = in_blocks(self.feature_pieces(inputs), _ROWS_AT_ONCE)
        return np.concatenate([np.empty(0, np.float32), *in_threads(score, blocks)])

    def decide(self, weights: Arrays, rows: Any) -> jax.Array:
        """For one row. It descends as far as the deepest tree, so every time step takes as long."""

        def look(table: Any, index: jax.Array) -> jax.Array:
            return jnp.take(table.ravel(), index, mode="clip")

        node, level = jnp.asarray(weights["roots"]), weights["roots"]
        while len(level := np.setdiff1d(weights["children"][level], level)):
            right = look(rows, look(weights["column"], node)) > look(weights["split"], node)
            node = look(weights["children"], 2 * node + right)
        return look(weights["value"], node).sum()[None]


def _round_to_quantiles(column: np.ndarray, levels: int) -> None:
    """Replace each value, in place, by the nearest of so many quantiles of the column."""
    kept = np.quantile(np.sort(column), (np.arange(levels) + 0.5) / levels, method="nearest")
    kept = np.unique(kept)
    column[:] = kept[np.searchsorted((kept[1:] + kept[:-1]) / 2, column)]


def _as_trees(weights: Arrays, columns: int) -> list[Tree]:
    """Hand the checked arrays to scikit-learn, whose compiled descent is six times XLA's on a CPU.

    A tree has no public constructor, so it is given its state as if it were being unpickled.
    """
    trees, values = [], weights["value"].astype(np.float64)
    for root, end in pairwise([*weights["roots"], len(values)]):
        children, nodes = weights["children"][root:end] - root, np.zeros(end - root, NODE_DTYPE)
        is_leaf = children[:, 0] == np.arange(len(nodes))
        nodes["left_child"], nodes["right_child"] = np.where(is_leaf, TREE_LEAF, children.T)
        nodes["feature"], nodes["threshold"] = (weights[k][root:end] for k in ("column", "split"))
        state = {"max_depth": 0, "node_count": len(nodes), "nodes": nodes}
        trees.append(Tree(columns, np.ones(1, np.intp), 1))
        trees[-1].__setstate__(state | {"values": values[root:end, None, None]})
    return trees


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
