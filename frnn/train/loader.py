"""Fetches the time steps that a sampler chooses, from memory or from disk, ahead of each update."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
from numpy.typing import DTypeLike

from frnn.hardware.devices import Devices, distribute
from frnn.models.packing import inputs_for, on_devices, shapes_on_devices
from frnn.preprocess.batches import MASKED, PackedShots, ShotInputs
from frnn.preprocess.store import Store
from frnn.primitives.scratch import release
from frnn.primitives.threads import for_each
from frnn.train.samplers.sampler import BatchIndices, Sampler
from frnn.train.setup import JobSpec

_TRANSFERS_AHEAD = 2  # so that one is read while the other is sent
_STEPS_A_THREAD = 2**18
_NO_SHOTS = PackedShots._make([None] * len(PackedShots._fields))
"""A transfer holds this for shots that stay on the devices, and so need not wait for them."""


def training_inputs(job: JobSpec, store: Store, scratch: Path | None) -> ShotInputs:
    shots = job.splits["train"]
    lengths = [shot.steps for shot in shots]
    return ShotInputs(lengths, lambda k: store.read(shots[k]), job.spec.normaliser, scratch)


class Loader:
    """Reads this rank's training shots, and no others, and brings them to its devices.

    Shots that fit stay on the devices, and only indices are sent. Otherwise they are in a scratch
    file, and the chosen time steps are sent too. A thread begins to read the shots at once, and
    others prepare the next transfers while the devices train.
    """

    def __init__(
        self,
        sampler: Sampler,
        inputs: ShotInputs,
        dtype: DTypeLike,
        group: Devices,
        steps_at_once: int,
    ) -> None:
        self._sampler, self._inputs, self._dtype, self._group = sampler, inputs, dtype, group
        fitting = steps_at_once // (sampler.batch * sampler.patch_length)
        self._patches_at_once = min(max(fitting, 1), sampler.updates)
        self._threads, self._buffers = ThreadPoolExecutor(_TRANSFERS_AHEAD), threading.local()
        self._transfers: dict[int, Future[tuple[BatchIndices, list[int]]]] = {}
        self._on_disk: list[PackedShots] = []
        self._resident: PackedShots | None = None
        self._reading = self._threads.submit(self._read)

    def wait(self) -> None:
        """Return when the shots have been read."""
        self._reading.result()

    def batch(self, update: int) -> tuple[BatchIndices, int]:
        """Give the transfer that holds an update's patch, and that patch's unmasked time steps.

        `update` counts this rank's updates over the whole run, from zero.
        """
        self.wait()
        batch, time_steps = self._transfer(update)
        return batch._replace(shots=self._resident or batch.shots), time_steps

    def batch_to_compile_by(self, update: int) -> BatchIndices:
        """Give that transfer before the shots are read, with only their shapes in their place.

        This is for shots that stay on the devices.
        """
        batch, _ = self._transfer(update)
        size = self._sampler.packed_steps
        return batch._replace(shots=shapes_on_devices(self._inputs, size, self._dtype, self._group))

    def _read(self) -> None:
        own = (device for device in self._group if device.process_index == jax.process_index())
        packed = [
            self._sampler.pack(worker, inputs_for(device, self._inputs), self._dtype)
            for worker, device in zip(self._sampler.workers, own, strict=True)
        ]
        if self._inputs.scratch:
            self._on_disk = packed
        else:
            self._resident = on_devices(packed, self._group)

    def _transfer(self, update: int) -> tuple[BatchIndices, int]:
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
        chosen = sampler.choose(epoch, first, self._patches_at_once)
        indices, details = [own.indices for own in chosen], [own.details for own in chosen]
        time_steps = np.rint(sum(own.time_steps for own in chosen)).astype(int).tolist()
        entropy = (np.random.SeedSequence([sampler.seed, epoch, one]) for one in sampler.workers)
        seeds = [own.generate_state(1)[0] for own in entropy]
        rest = distribute(seeds, group), distribute(details, group)
        if not self._inputs.scratch:
            indices = [own.astype(np.int32, copy=False) for own in indices]
            return BatchIndices(_NO_SHOTS, distribute(indices, group), *rest), time_steps
        self.wait()
        # Buffers are reused, since fresh memory costs more than filling it. A CPU's cannot be,
        # because it trains from this very memory.
        if group[0].platform == "cpu" or not hasattr(self._buffers, "shots"):
            self._buffers.shots = jax.tree.map(
                lambda x: np.empty((1 + indices[0].size, *x.shape[1:]), x.dtype), self._on_disk
            )
        taken = list(map(_take, self._on_disk, indices, self._buffers.shots))
        shots, places = distribute(taken, group)
        return jax.block_until_ready(BatchIndices(shots, places, *rest)), time_steps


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
