"""What a baseline is told of its job, and what it learns from."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from frnn.models.settings import BaselineSettings
from frnn.primitives.errors import InputError
from frnn.primitives.shot import ShotId, Signal

Arrays = dict[str, np.ndarray]
"""All that a baseline has learnt. Runs store these names, so renaming one needs a migration."""


@dataclass(frozen=True)
class Task:
    type: str
    settings: BaselineSettings
    signals: tuple[Signal, ...]
    """The inputs are their normalised channels in this order, then any flags for gaps."""
    dt: float
    warning: float
    """Steps less than this many seconds before a disruption are positive."""
    min_warning: float


class Example(NamedTuple):
    """One training shot."""

    id: ShotId
    time: np.ndarray
    inputs: np.ndarray
    """(steps, features) float32, normalised and finite."""
    lead: np.ndarray
    """(steps,) seconds to the disruption; infinite in a clean shot."""


Describe = Callable[[Task, np.ndarray, np.ndarray], np.ndarray]
"""From a shot's inputs and some of its steps to one row for each, which uses no later step."""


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


Kernel = Callable[..., jax.Array]
"""(arrays, rows, *options) to one number a row."""

_ROWS_ON_A_CPU, _ROWS = 256, 4096
_STEPS_AT_ONCE = 4096
_SHARED, _SPLIT = PartitionSpec(), PartitionSpec("devices")


def described(task: Task, describe: Describe, inputs: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """The rows of every step of every shot, in pieces that stay small however long a shot is."""
    for shot in inputs:
        for start in range(0, len(shot), _STEPS_AT_ONCE):
            yield describe(task, shot, np.arange(start, min(start + _STEPS_AT_ONCE, len(shot))))


def map_rows(
    kernel: Kernel,
    arrays: Any,
    pieces: Iterable[np.ndarray],
    devices: Sequence[jax.Device],
    *options: int,
) -> np.ndarray:
    """(rows,) float32. Blocks have one shape, so a row's result ignores how many others follow."""
    mesh = Mesh(np.array(devices), ("devices",))
    size = len(devices) * (_ROWS_ON_A_CPU if devices[0].platform == "cpu" else _ROWS)
    arrays = jax.device_put(arrays, NamedSharding(mesh, _SHARED))
    results = [np.empty(0, np.float32)]
    for rows in _in_blocks(pieces, size):
        block = np.pad(rows, ((0, size - len(rows)), (0, 0)))
        block = jax.device_put(block, NamedSharding(mesh, _SPLIT))
        results.append(np.asarray(_on_each(kernel, options, mesh, arrays, block))[: len(rows)])
    return np.concatenate(results)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _on_each(
    kernel: Kernel, options: tuple[int, ...], mesh: Mesh, arrays: Any, block: jax.Array
) -> jax.Array:
    # A GPU would otherwise round float32 products to ten bits.
    with jax.default_matmul_precision("highest"):
        return jax.shard_map(
            lambda arrays, rows: kernel(arrays, rows, *options),
            mesh=mesh,
            in_specs=(_SHARED, _SPLIT),
            out_specs=_SPLIT,
            check_vma=False,
        )(arrays, block)


def _in_blocks(pieces: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """Only the last block may be short."""
    rest: list[np.ndarray] = []
    for piece in pieces:
        rest.append(piece)
        if sum(map(len, rest)) >= size:
            rows = np.concatenate(rest)
            *whole, last = np.split(rows, range(size, len(rows) + 1, size))
            yield from whole
            rest = [last]
    if sum(map(len, rest)):
        yield np.concatenate(rest)
