"""Checking that stored arrays are what a baseline expects, before any of them is used."""

import numpy as np

from frnn.models.baselines.task import Arrays, Describe, Task
from frnn.primitives.errors import InputError

Layout = dict[str, tuple[type[np.generic], str]]
"""Each array's type, and the names of its axes. Axes of one name have one length."""


def require(task: Task, holds: bool | np.bool_, problem: str) -> None:
    if not holds:
        raise InputError(f"the predictor is damaged, or is no {task.type} baseline: {problem}")


def check_layout(task: Task, weights: Arrays, layout: Layout, **lengths: int) -> None:
    """`lengths` are those of the axes that are known beforehand."""
    odd = sorted(weights.keys() ^ layout.keys())
    require(task, not odd, f"it lacks or should not hold {', '.join(odd[:5])}")
    for name, (kind, axes) in layout.items():
        array, names = weights[name], axes.split()
        fits = np.issubdtype(array.dtype, kind) and array.size > 0 and array.ndim == len(names)
        fits = fits and array.shape == tuple(map(lengths.setdefault, names, array.shape))
        require(task, fits, f"{name} is {array.dtype} of shape {array.shape}")
        require(task, array.dtype.kind != "f" or np.isfinite(array).all(), f"{name} is not finite")


def check_indices(task: Task, weights: Arrays, name: str, count: int) -> None:
    within = (weights[name] >= 0) & (weights[name] < count)
    require(task, within.all(), f"{name} is out of range")


def columns(task: Task, describe: Describe) -> int:
    """How wide the rows are that this task's signals give."""
    moment = np.zeros((1, sum(signal.channels for signal in task.signals)), np.float32)
    return describe(task, moment, np.arange(1)).shape[1]
