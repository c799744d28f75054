"""Baselines without memory, which score each time step from a row of features of the recent past.

Runs store what was learnt from these features, so changing them needs a migration.
"""

import functools
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from frnn.models.baseline import Arrays, Baseline, Example
from frnn.models.baselines._sample import Sample, draw
from frnn.primitives.shot import ShotId
from frnn.primitives.step import Stage, pushed

_BANDS = 6
_STEPS_AT_ONCE = 4096
_ROWS_ON_A_CPU, _ROWS = 256, 4096
_SHARED, _SPLIT = PartitionSpec(), PartitionSpec("devices")


class FeatureBaseline(Baseline):
    """By default, the features are the levels of the signals and their recent changes.

    Before its first time step, a shot is taken to have been steady.
    """

    reads: ClassVar[tuple[str, ...]] = ("samples", "differences")
    default_samples: ClassVar[int]

    @abstractmethod
    def decide(self, weights: Arrays, rows: Any) -> jax.Array:
        """From features (rows, columns) to scores (rows,), in JAX."""

    def levels(self, inputs: Any) -> Any:
        """The scalars, and each profile's mean in six radial bands and its standard deviation.

        The inputs are a NumPy or JAX array with the channels along its last axis.
        """
        xp, columns = inputs.__array_namespace__(), []
        for values in self.task.by_signal(inputs):
            if values.shape[-1] > _BANDS:
                means = [band.mean(axis=-1) for band in xp.array_split(values, _BANDS, axis=-1)]
                values = xp.stack([*means, values.std(axis=-1)], axis=-1)
            columns.append(values)
        return xp.concatenate(columns, axis=-1)

    @property
    def lags(self) -> np.ndarray:
        """How many time steps back the features look, rising from 0."""
        differences = self.task.settings.differences
        return np.unique([0, *(max(round(seconds / self.task.dt), 1) for seconds in differences)])

    def features(self, inputs: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """A row for each of `steps` in one shot."""
        now, *before = (self.levels(inputs[np.maximum(steps - lag, 0)]) for lag in self.lags)
        return np.hstack([now, *(now - earlier for earlier in before)])

    def step_features(self, past: jax.Array) -> jax.Array:
        """The same row for the present time step, from the levels at each of the `lags`."""
        return jnp.concatenate([past[0], (past[:1] - past[1:]).ravel()])

    @property
    def columns(self) -> int:
        return self.features(self.task.blank_inputs(), np.arange(1)).shape[1]

    def sample(self, examples: Iterable[Example], seed: int) -> tuple[Sample, list[ShotId]]:
        size = self.task.settings.samples or self.default_samples
        return draw(self.task, examples, self.features, size, seed)

    def check(self, weights: Arrays) -> None:
        self.check_layout(weights, columns=self.columns)

    def score_steps(
        self, weights: Arrays, inputs: Sequence[np.ndarray], devices: Sequence[jax.Device]
    ) -> np.ndarray:
        return map_rows(type(self).decide, weights, self.feature_pieces(inputs), devices, self)

    def feature_pieces(self, inputs: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        """The features of all the shots, in pieces that stay small however long a shot is."""
        for shot in inputs:
            for start in range(0, len(shot), _STEPS_AT_ONCE):
                yield self.features(shot, np.arange(start, min(start + _STEPS_AT_ONCE, len(shot))))

    def step_stage(self, weights: Arrays) -> Stage:
        lags = self.lags
        reach = int(lags[-1]) + 1

        def advance(state: Any, x: jax.Array, first: jax.Array) -> tuple[Any, jax.Array]:
            history, opening, elapsed = state
            now = self.levels(x)
            history, opening = pushed(history, now), jnp.where(first, now, opening)
            elapsed = jnp.where(first, 0, jnp.minimum(elapsed + 1, reach))
            past = jnp.where(lags[:, None] <= elapsed, history[reach - 1 - lags], opening[None])
            return (history, opening, elapsed), self.decide(weights, self.step_features(past)[None])

        empty = np.zeros((reach, self.levels(self.task.blank_inputs()).shape[1]), np.float32)
        return Stage((empty, empty[0], np.int32(0)), advance)


def scaling(rows: np.ndarray) -> Arrays:
    """(x - centre) * gain has unit variance. A column that never varied is ignored."""
    spread = rows.std(axis=0, dtype=np.float64)
    gain = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 1e-6)
    centre = rows.mean(axis=0, dtype=np.float64)
    return {"centre": centre.astype(np.float32), "gain": gain.astype(np.float32)}


def scaled(rows: Any, weights: Arrays) -> Any:
    return (rows - weights["centre"][None]) * weights["gain"][None]


def map_rows(
    function: Callable[..., jax.Array],
    arrays: Any,
    pieces: Iterable[np.ndarray],
    devices: Sequence[jax.Device],
    *constants: Hashable,
) -> np.ndarray:
    """Apply `function(*constants, arrays, rows)`, which gives one float32 a row, on the devices.

    All blocks of rows have one shape, so a row's result does not depend on how many follow it.
    """
    mesh = Mesh(np.array(devices), ("devices",))
    size = len(devices) * (_ROWS_ON_A_CPU if devices[0].platform == "cpu" else _ROWS)
    arrays = jax.device_put(arrays, NamedSharding(mesh, _SHARED))
    results = [np.empty(0, np.float32)]
    for rows in _in_blocks(pieces, size):
        block = np.pad(rows, ((0, size - len(rows)), (0, 0)))
        block = jax.device_put(block, NamedSharding(mesh, _SPLIT))
        results.append(np.asarray(_on_each(function, constants, mesh, arrays, block))[: len(rows)])
    return np.concatenate(results)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _on_each(
    function: Callable[..., jax.Array],
    constants: tuple[Hashable, ...],
    mesh: Mesh,
    arrays: Any,
    block: jax.Array,
) -> jax.Array:
    # A GPU would otherwise round float32 products to ten bits.
    with jax.default_matmul_precision("highest"):
        return jax.shard_map(
            lambda arrays, rows: function(*constants, arrays, rows),
            mesh=mesh,
            in_specs=(_SHARED, _SPLIT),
            out_specs=_SPLIT,
            check_vma=False,
        )(arrays, block)


def _in_blocks(pieces: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """Regroup rows into blocks of `size`. Only the last may be shorter."""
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
