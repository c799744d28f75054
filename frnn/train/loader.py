"""What each update trains on. The sampler chooses the time steps, and the loader fetches them.

Both are functions of the seed and of how many updates the rank has taken. They have no state of
their own to put in a checkpoint, and so a resumed run sees what an uninterrupted one would.
A worker is here one device of one rank. preprocess/batches.py lays out their batch rows.
"""

import functools
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from frnn.config import TrainingSettings
from frnn.hardware.devices import Devices, shard
from frnn.hardware.world import World
from frnn.models.network import State
from frnn.preprocess.batches import MASKED, BatchLayout, PackedShots, ShotInputs
from frnn.preprocess.splits import Splits
from frnn.preprocess.store import Store
from frnn.primitives.scratch import release
from frnn.primitives.threads import for_each
from frnn.train.setup import JobSpec

log = logging.getLogger(__name__)

_USUAL_BATCH, _FEWEST_UPDATES = 128, 16
_TRANSFERS_AHEAD = 2  # so that one is read while the other is sent
_STEPS_A_THREAD = 2**18


class BatchIndices(NamedTuple):
    """The patches of many updates, as one device holds them.

    They are sent together, because a transfer at every update would take longer than the update.
    """

    shots: PackedShots
    """The inputs and labels themselves, of all the worker's shots or of the chosen time steps."""
    indices: np.ndarray
    """(batch, patches, time) int32 indices into `shots`, or MASKED."""
    seed: np.ndarray
    """The uint32 seed of dropout and noise, which differs for every worker and epoch."""


class Cursor(NamedTuple):
    """What a sampler carries from one update to the next, on each device."""

    recurrent: State
    """The network's state in each batch row."""
    patch: jax.Array | np.int32 = np.int32(0)
    """How many of the epoch's patches have been drawn."""


class Patch(NamedTuple):
    """The sequences of one update of truncated backpropagation. Arrays begin (time, batch).

    The first four are the columns of `PackedShots`, at the chosen time steps.
    """

    inputs: jax.Array
    lead: jax.Array
    first: jax.Array
    shot: jax.Array
    unmasked: jax.Array
    """False in padding."""
    reset: jax.Array
    """Where the network forgets its state."""
    recurrent: State
    """The network's state before the first time step."""
    key: jax.Array
    """The random key of dropout and noise."""


class Sampler:
    """Takes each batch row's shots in order, carrying the network's state from patch to patch.

    The loop, the step and the loader know of the order of training only through this class's
    members. `draw` and `advance` run inside the compiled step, and the others on the host.
    """

    def __init__(self, layout: BatchLayout, workers: range, seed: int) -> None:
        """`workers` are those of this rank, one for each of its devices."""
        self.layout, self.workers, self.seed = layout, workers, seed
        self.all_workers = layout.workers
        self.updates = layout.patches
        """The number of updates in an epoch, which is the same for every worker."""
        self.share = sum(map(layout.steps, workers)) / sum(layout.lengths)
        """This rank's share of all the time steps of an epoch."""
        self._schedules = functools.lru_cache(2)(
            lambda epoch: [layout.schedule(worker, [seed, epoch]) for worker in workers]
        )

    def loss_weight(self, all_ranks: bool) -> float:
        """Give one over the mean number of time steps in an update, of this rank or of all."""
        workers = range(self.all_workers) if all_ranks else self.workers
        return self.updates / max(sum(map(self.layout.steps, workers)), 1)

    def indices(self, epoch: int, first: int, count: int) -> list[np.ndarray]:
        """Choose `count` patches from the `first` on: (batch, count, time) for each worker."""
        return [self.layout.indices(schedule, first, count) for schedule in self._schedules(epoch)]

    def initial_cursor(self, init_state: Callable[[int], State]) -> Cursor:
        """`init_state` makes the network's fresh state for a number of sequences."""
        return Cursor(init_state(self.layout.batch))

    def draw(self, batch: BatchIndices, cursor: Cursor) -> Patch:
        number = cursor.patch % self.updates
        indices = jnp.transpose(batch.indices[:, number % batch.indices.shape[1]])
        inputs, lead, first, shot = jax.tree.map(lambda x: x[jnp.maximum(indices, 0)], batch.shots)
        # A row may begin an epoch within a shot, and must forget the shot on which it last ended.
        reset = first | ((number == 0) & (jnp.arange(len(indices)) == 0))[:, None]
        key = jax.random.fold_in(jax.random.key(batch.seed), number)
        return Patch(inputs, lead, first, shot, indices >= 0, reset, cursor.recurrent, key)

    def advance(self, batch: BatchIndices, cursor: Cursor, recurrent: State) -> Cursor:
        """Move past the patch that was drawn, at whose end the network's state was `recurrent`."""
        return Cursor(recurrent, cursor.patch % self.updates + 1)


def batch_size(settings: TrainingSettings, splits: Splits, workers: int) -> int:
    """Unless it is set, it is the usual one, or less if an epoch would be only a few updates."""
    lengths = [shot.steps for shot in splits["train"]]
    fillable = sum(lengths) // (workers * max(_FEWEST_UPDATES * settings.length, *lengths))
    return settings.batch or min(_USUAL_BATCH, 1 << max(fillable.bit_length() - 1, 0))


def batch_layout(job: JobSpec, workers: int) -> BatchLayout:
    settings, lengths = job.config.training, [shot.steps for shot in job.splits["train"]]
    batch, whole = batch_size(settings, job.splits, workers), job.config.target.ranking_weight > 0
    return BatchLayout.assign(lengths, workers, batch, settings.length, whole)


def make_sampler(job: JobSpec, world: World, devices: int) -> Sampler:
    layout = batch_layout(job, world.size * devices)
    line = f"epoch: {layout.patches} updates of {len(layout.rows)} batch rows"
    line += f" x {layout.patch_length} time steps, {layout.filled:.0%} full"
    if layout.filled < 0.5:
        line += "; a smaller training.batch or training.length would waste less"
    log.info("%s", line)
    return Sampler(layout, range(world.rank * devices, (world.rank + 1) * devices), job.config.seed)


def training_inputs(job: JobSpec, store: Store, scratch: Path | None) -> ShotInputs:
    shots = job.splits["train"]
    lengths = [shot.steps for shot in shots]
    return ShotInputs(lengths, lambda k: store.read(shots[k]), job.spec.normaliser, scratch)


class Loader:
    """Reads this rank's training shots, and no others, and brings them to its devices.

    Shots that fit stay on the devices, and only indices are sent. Otherwise they are in a scratch
    file, and the chosen time steps are sent too. Threads prepare the next transfers meanwhile.
    """

    def __init__(
        self,
        sampler: Sampler,
        inputs: ShotInputs,
        dtype: DTypeLike,
        group: Devices,
        steps_at_once: int,
    ) -> None:
        layout = sampler.layout
        self._sampler, self._group = sampler, group
        fitting = steps_at_once // (layout.batch * layout.patch_length)
        self._patches_at_once = min(max(fitting, 1), sampler.updates)
        packed = [layout.pack_by_shot(worker, inputs, dtype) for worker in sampler.workers]
        self._on_disk = packed if inputs.scratch else []
        self._resident: PackedShots | None = None if inputs.scratch else shard(packed, group)
        self._threads, self._buffers = ThreadPoolExecutor(_TRANSFERS_AHEAD), threading.local()
        self._transfers: dict[int, Future[tuple[BatchIndices, list[int]]]] = {}

    def batch(self, update: int) -> tuple[BatchIndices, int]:
        """Give the transfer that holds an update's patch, and that patch's unmasked time steps.

        `update` counts this rank's updates over the whole run, from zero.
        """
        offset = update % self._sampler.updates % self._patches_at_once
        if update - offset != next(iter(self._transfers), None):
            self._prefetch(update - offset)
        batch, time_steps = self._transfers[update - offset].result()
        return batch, time_steps[offset]

    def _prefetch(self, update: int) -> None:
        """Have under way the transfer that begins with this update, and the next few."""
        earlier, self._transfers, updates = self._transfers, {}, self._sampler.updates
        for _ in range(1 + _TRANSFERS_AHEAD):
            transfer = earlier.get(update) or self._threads.submit(self._send, update)
            self._transfers[update] = transfer
            update += min(self._patches_at_once, updates - update % updates)

    def _send(self, update: int) -> tuple[BatchIndices, list[int]]:
        sampler, group = self._sampler, self._group
        # This is the rank's own epoch, which under `async` may run ahead of the run's or behind.
        epoch, first = update // sampler.updates + 1, update % sampler.updates
        indices = sampler.indices(epoch, first, self._patches_at_once)
        counts = [np.count_nonzero(own >= 0, axis=(0, 2)) for own in indices]
        time_steps = np.sum(counts, axis=0).tolist()
        entropy = (np.random.SeedSequence([sampler.seed, epoch, one]) for one in sampler.workers)
        seeds = shard([own.generate_state(1)[0] for own in entropy], group)
        if self._resident:
            indices = [own.astype(np.int32, copy=False) for own in indices]
            return BatchIndices(self._resident, shard(indices, group), seeds), time_steps
        # Buffers are reused, since fresh memory costs more than filling it. A CPU's cannot be,
        # because it trains from this very memory.
        if group[0].platform == "cpu" or not hasattr(self._buffers, "shots"):
            self._buffers.shots = jax.tree.map(
                lambda x: np.empty((1 + indices[0].size, *x.shape[1:]), x.dtype), self._on_disk
            )
        shots, places = shard(list(map(_take, self._on_disk, indices, self._buffers.shots)), group)
        return jax.block_until_ready(BatchIndices(shots, places, seeds)), time_steps


def _take(
    packed: PackedShots, indices: np.ndarray, buffer: PackedShots
) -> tuple[PackedShots, np.ndarray]:
    """Copy the chosen time steps into the buffer, and give it with their indices there.

    Time step zero stays first, because masked steps read it.
    """
    wanted = np.append(0, indices)

    def copy(start: int) -> None:
        some = slice(start, start + _STEPS_A_THREAD)
        for source, target in zip(packed, buffer, strict=True):
            np.take(source, wanted[some], axis=0, out=target[some], mode="clip")

    for_each(copy, range(0, len(wanted), _STEPS_A_THREAD))
    release(*packed)
    places = np.arange(1, len(wanted), dtype=np.int32).reshape(indices.shape)
    return buffer, np.where(indices < 0, np.int32(MASKED), places)
