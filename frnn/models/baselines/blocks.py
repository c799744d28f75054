"""Running a function of rows on the devices, a block of rows on each at a time."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from frnn.models.baselines.task import Describe, Task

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
