"""A rank's own training shots, on their way to its devices."""

import functools
import itertools
import os
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
from numpy.typing import DTypeLike

from frnn.hardware.binding import gpus_are_shared, memory_limits, physical_memory
from frnn.hardware.devices import Devices, shard
from frnn.hardware.world import World
from frnn.predictor.scoring import VALUES_AT_ONCE
from frnn.preprocess.batches import MASKED, BatchLayout, PackedShots
from frnn.primitives.scratch import release
from frnn.primitives.threads import for_each
from frnn.train.setup import JobSpec
from frnn.train.step import BatchIndices

_BYTES_BESIDE_INPUTS = 9  # of a time step: its lead, and which shot it is of
_MOST_ROWS = 2**22
"""In a reel: some tenths of a second of training, which is ample to prepare the next."""
_REELS_ALLOWED = 8
"""One plays, two are read, and each of those has copies on its way."""
_SCORER_PADDING = 2
"""A scorer's lanes may be half empty."""


@dataclass(frozen=True)
class MemoryBudget:
    scratch: Path | None = None
    """The folder for shots that do not fit."""
    reel_rows: int = _MOST_ROWS
    """Time steps that a device is sent at once."""


def memory_budget(plan: JobSpec, dtype: DTypeLike, world: World, devices: Devices) -> MemoryBudget:
    """For training. It is the same on all ranks, which all call this."""
    steps = {name: sum(shot.steps for shot in shots) for name, shots in plan.splits.items()}
    scored = steps["validation"] + steps["train"] * (plan.config.training.hard_shots > 1)
    row, allowed = _row_bytes(plan, dtype), _allowance(plan, world, devices)
    if row * (steps["train"] + _SCORER_PADDING * scored) <= allowed * world.size:
        return MemoryBudget()
    rows = int(allowed / (_REELS_ALLOWED * row * len(devices)))
    return MemoryBudget(_scratch(plan), min(rows, _MOST_ROWS))


def scratch_for_scoring(plan: JobSpec, world: World, devices: Devices) -> Path | None:
    """For the final scores, if need be: one group of shots is scored while the next is read."""
    largest = max(sum(shot.steps for shot in shots) for shots in plan.splits.values())
    rows = min(largest / world.size, 2 * VALUES_AT_ONCE / sum(plan.design.normaliser.channels))
    needed = _SCORER_PADDING * rows * _row_bytes(plan, np.float32)
    return _scratch(plan) if needed > _allowance(plan, world, devices) else None


def _row_bytes(plan: JobSpec, dtype: DTypeLike) -> int:
    return plan.design.normaliser.features * np.dtype(dtype).itemsize + _BYTES_BESIDE_INPUTS


def _scratch(plan: JobSpec) -> Path:
    return Path(os.environ.get("TMPDIR") or plan.config.out)


def _allowance(plan: JobSpec, world: World, devices: Devices) -> float:
    """Shots pass through the host, for a moment twice, and share a device with the network."""
    if given := plan.config.training.memory_gb:
        return 1e9 * given
    neighbours = world.allgather(socket.gethostname()).count(socket.gethostname())
    on_host = min([physical_memory(), *memory_limits()]) / neighbours
    on_devices = len(devices) * (devices[0].memory_stats() or {}).get("bytes_limit", np.inf)
    sharers = neighbours if gpus_are_shared(world) else 1
    return min(world.allgather(min(on_host / 3, on_devices / sharers / 2)))


_AHEAD = 2
"""Reels, so that one is read while the other is sent."""
_ROWS_A_THREAD = 2**18

_Place = tuple[int, int]
"""A lap, and a reel's first patch in it."""
_Loaded = tuple[BatchIndices, list[int]]
"""With the unmasked time steps of each patch."""


class Loader:
    """A lap plays every lane once, in an order of its own. Ranks in step play one an epoch.

    Tapes that fit stay on the devices, and a reel only says which rows to play; otherwise it brings
    those rows along. Either way threads prepare the next reels while this one plays.
    """

    def __init__(
        self,
        lanes: BatchLayout,
        workers: range,
        tape_of: Callable[[int], PackedShots],
        group: Devices,
        seed: int,
        room: MemoryBudget,
    ) -> None:
        self.lanes, self.workers, self.patches = lanes, workers, lanes.patches
        self._group, self._seed = group, seed
        self._size = min(max(room.reel_rows // (lanes.batch * lanes.patch_length), 1), self.patches)
        tapes = [tape_of(worker) for worker in workers]
        self._on_disk = tapes if room.scratch else []
        self._resident: PackedShots | None = None if room.scratch else shard(tapes, group)
        self._loaders = ThreadPoolExecutor(_AHEAD)
        self._place: _Place | None = None
        self._reels: dict[_Place, Future[_Loaded]] = {}
        self._playlists = functools.lru_cache(2)(
            lambda lap: [lanes.playlist(worker, [seed, lap]) for worker in workers]
        )
        self._spare = threading.local()

    def __call__(self, lap: int, patch: int) -> tuple[BatchIndices, int]:
        """The reel that holds a patch of a lap (from 1), and that patch's unmasked time steps."""
        place = lap, patch - patch % self._size
        if place != self._place:
            self._place, wanted = place, itertools.islice(self._from(*place), 1 + _AHEAD)
            self._reels = {
                one: self._reels.get(one) or self._loaders.submit(self._load, *one)
                for one in wanted
            }
        reel, unmasked = self._reels[place].result()
        return reel, unmasked[patch % self._size]

    def _from(self, lap: int, first: int) -> Iterator[_Place]:
        for number in itertools.count(lap):
            for patch in range(first if number == lap else 0, self.patches, self._size):
                yield number, patch

    def _load(self, lap: int, first: int) -> _Loaded:
        rows = [self.lanes.rows(playlist, first, self._size) for playlist in self._playlists(lap)]
        unmasked = np.sum([np.count_nonzero(own >= 0, axis=(0, 2)) for own in rows], axis=0)
        entropy = (np.random.SeedSequence([self._seed, lap, worker]) for worker in self.workers)
        seeds = shard([own.generate_state(1)[0] for own in entropy], self._group)
        if self._resident:
            tape, rows = self._resident, [own.astype(np.int32, copy=False) for own in rows]
            return BatchIndices(tape, shard(rows, self._group), seeds), unmasked.tolist()
        # Reused, since fresh memory costs more than filling it; but a CPU plays from this memory.
        if self._group[0].platform == "cpu" or not hasattr(self._spare, "tapes"):
            self._spare.tapes = [_blank(tape, 1 + rows[0].size) for tape in self._on_disk]
        tape, places = shard(
            list(map(_excerpt, self._on_disk, rows, self._spare.tapes)), self._group
        )
        return jax.block_until_ready(BatchIndices(tape, places, seeds)), unmasked.tolist()


def _blank(like: PackedShots, rows: int) -> PackedShots:
    return PackedShots(*(np.empty((rows, *part.shape[1:]), part.dtype) for part in like))


def _excerpt(
    tape: PackedShots, rows: np.ndarray, excerpt: PackedShots
) -> tuple[PackedShots, np.ndarray]:
    """Those rows as a tape of their own, after the first, which is what a masked step plays."""
    wanted = np.append(0, rows)

    def copy(start: int) -> None:
        some = slice(start, start + _ROWS_A_THREAD)
        for source, target in zip(tape, excerpt, strict=True):
            np.take(source, wanted[some], axis=0, out=target[some], mode="clip")

    for_each(copy, range(0, len(wanted), _ROWS_A_THREAD))
    release(*tape)
    places = np.arange(1, len(wanted), dtype=np.int32).reshape(rows.shape)
    return excerpt, np.where(rows < 0, np.int32(MASKED), places)
