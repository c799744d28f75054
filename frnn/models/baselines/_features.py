"""Baselines without memory, which score each time step from a row of features of the recent past.

Runs store what was learnt from these features, so changing them needs a migration.
"""

import functools
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from frnn.evaluate.alarms import TIME_TOLERANCE
from frnn.hardware.devices import Devices
from frnn.models.baseline import Arrays, Baseline, Example, Inputs
from frnn.primitives.errors import InputError
from frnn.primitives.shot import ShotId
from frnn.primitives.step import Stage, pushed

_BANDS = 6
_STEPS_AT_ONCE = 4096
_ROWS_ON_A_CPU, _ROWS = 256, 4096
_SHARED, _SPLIT = PartitionSpec(), PartitionSpec("devices")


class Sample(NamedTuple):
    """Arrays with one entry for each time step drawn."""

    rows: np.ndarray
    positive: np.ndarray
    shot: np.ndarray
    """An index into the shots that were drawn from."""
    time: np.ndarray
    lead: np.ndarray
    key: np.ndarray
    """Uniformly random. In each class, the time steps with the lowest keys are kept."""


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
        widths = [signal.channels for signal in self.task.signals]
        if max(widths) <= _BANDS:
            return inputs[..., : sum(widths)]
        xp, columns = inputs.__array_namespace__(), []
        for values in self.task.by_signal(inputs):
            if values.shape[-1] > _BANDS:
                means = [band.mean(axis=-1) for band in xp.array_split(values, _BANDS, axis=-1)]
                values = xp.stack([*means, values.std(axis=-1)], axis=-1)
            columns.append(values)
        return xp.concatenate(columns, axis=-1)

    @functools.cached_property
    def lags(self) -> np.ndarray:
        """How many time steps back the features look, rising from 0."""
        differences = self.task.settings.differences
        return np.unique([0, *(max(round(seconds / self.task.dt), 1) for seconds in differences)])

    def features(self, inputs: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """A row for each of `steps` in one shot."""
        now, *before = self.levels(inputs.take(np.maximum(steps - self.lags[:, None], 0), axis=0))
        return np.hstack([now, *(now - earlier for earlier in before)])

    def step_features(self, past: jax.Array) -> jax.Array:
        """The same row for the present time step, from the levels at each of the `lags`."""
        return jnp.concatenate([past[0], (past[:1] - past[1:]).ravel()])

    @property
    def columns(self) -> int:
        return self.features(self.task.blank_inputs(), np.arange(1)).shape[1]

    def draw(self, examples: Iterable[Example], seed: int) -> tuple[Sample, list[ShotId]]:
        """Draw time steps by reservoir sampling, as evenly split as the two classes allow.

        Those too late for an alarm are left out: they are the easiest, and never count.
        """
        task, rng = self.task, np.random.default_rng(seed)
        size = task.settings.samples or self.default_samples
        shots: list[ShotId] = []
        parts: list[Sample] = []
        held, cutoffs = 0, np.ones(2)
        for example in examples:
            time, lead = example.time, example.lead
            key, positive = rng.random(len(time)), lead < task.warning - TIME_TOLERANCE
            steps = np.flatnonzero(task.in_time(lead) & (key <= cutoffs[positive.astype(int)]))
            rows, shot = self.features(example.inputs, steps), np.full(len(steps), len(shots))
            parts.append(Sample(rows, positive[steps], shot, time[steps], lead[steps], key[steps]))
            shots.append(example.id)
            if (held := held + len(steps)) > 2 * size:
                kept, lowered = _lowest_keys(parts, size)
                parts, held, cutoffs = [kept], size, np.minimum(cutoffs, lowered)
        return _lowest_keys(parts, size)[0], shots

    def sample(self, examples: Iterable[Example], seed: int) -> tuple[Sample, list[ShotId]]:
        """Draw time steps for a classifier, which needs some of both classes."""
        task, (sample, shots) = self.task, self.draw(examples, seed)
        if not sample.positive.any():
            raise InputError(
                f"no training step lies between alarm.min_warning ({task.min_warning:g} s) and "
                f"target.warning ({task.warning:g} s) before a disruption, "
                "so there is nothing to learn"
            )
        if sample.positive.all():
            raise InputError(
                f"every training step lies within target.warning ({task.warning:g} s) of a "
                "disruption, so there is nothing to tell them from"
            )
        return sample, shots

    def check(self, weights: Arrays, **lengths: int) -> None:
        super().check(weights, columns=self.columns, **lengths)

    def score_steps(self, weights: Arrays, inputs: Inputs, devices: Devices) -> np.ndarray:
        return map_rows(type(self).decide, weights, self.feature_pieces(inputs), devices, self)

    def feature_pieces(self, inputs: Inputs) -> Iterator[np.ndarray]:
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


def _lowest_keys(parts: list[Sample], size: int) -> tuple[Sample, np.ndarray]:
    """The time steps to keep, and for each class the key above which no later one can be kept."""
    joined = Sample(*map(np.concatenate, zip(*parts, strict=True)))
    rank = np.empty(len(joined.key), int)
    for members in (joined.positive, ~joined.positive):
        rank[members] = joined.key[members].argsort().argsort()
    kept = np.zeros(len(rank), bool)
    kept[np.lexsort((joined.positive, rank))[:size]] = True
    cutoffs = [joined.key[~kept & (joined.positive == kind)].min(initial=1) for kind in (0, 1)]
    return Sample(*(column[kept] for column in joined)), np.array(cutoffs)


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
    devices: Devices,
    *constants: Hashable,
) -> np.ndarray:
    """Apply `function(*constants, arrays, rows)`, which gives one float32 a row, on the devices.

    All blocks of rows have one shape, so a row's result does not depend on how many follow it.
    """
    mesh = Mesh(np.array(devices), ("devices",))
    size = len(devices) * (_ROWS_ON_A_CPU if devices[0].platform == "cpu" else _ROWS)
    arrays = jax.device_put(arrays, NamedSharding(mesh, _SHARED))
    results = [np.empty(0, np.float32)]
    for rows in in_blocks(pieces, size):
        block = np.pad(rows, ((0, size - len(rows)), (0, 0)))
        block = jax.device_put(block, NamedSharding(mesh, _SPLIT))
        with jax.default_matmul_precision("highest"):  # or a GPU rounds products to ten bits
            scores = _compiled(function, mesh, *constants)(arrays, block)
        results.append(np.asarray(scores)[: len(rows)])
    return np.concatenate(results)


@functools.lru_cache(maxsize=16)
def _compiled(function: Callable[..., jax.Array], mesh: Mesh, *constants: Hashable) -> Any:
    bound, specs = functools.partial(function, *constants), (_SHARED, _SPLIT)
    mapped = jax.shard_map(bound, mesh=mesh, in_specs=specs, out_specs=_SPLIT, check_vma=False)
    return jax.jit(mapped)


def in_blocks(pieces: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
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
