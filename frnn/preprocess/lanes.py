"""Packing shots into stateful patches.

Each row of the batch is a lane that plays whole shots back to back. A patch is the next few time
steps of every lane, and the network's state carries from one patch to the next, reset wherever a
shot begins. Every step of every shot is seen once an epoch; only the lanes' tails are masked.
"""

import heapq
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from frnn.preprocess.normalise import Normaliser
from frnn.primitives.shot import Shot, lead_of

MASKED = -1


class Tape(NamedTuple):
    """Shots end to end, one row a time step, ready for a network."""

    inputs: np.ndarray
    """(rows, features), normalised."""
    lead: np.ndarray
    """(rows,) float32 seconds to the disruption; infinite where none comes."""
    first: np.ndarray
    """(rows,) bool: a shot begins here."""
    shot: np.ndarray
    """(rows,) int32: which, by its position among all the lanes' shots."""


@dataclass(frozen=True)
class Lanes:
    """Which shots each lane plays. A function of the lengths alone, so all ranks agree on it.

    Shots keep their lane for the whole run, so a worker only ever needs its own shots.
    """

    lengths: Sequence[int]
    """Steps of each shot; shots are named by their position here."""
    shots: Sequence[Sequence[int]]
    """Of each lane."""
    workers: int
    patch_length: int

    @classmethod
    def pack(cls, lengths: Sequence[int], workers: int, batch: int, patch_length: int) -> "Lanes":
        """Give each shot, longest first, to the shortest lane so far, so lanes end together."""
        shots: list[list[int]] = [[] for _ in range(workers * batch)]
        loads = [(0, lane) for lane in range(len(shots))]
        for shot in sorted(range(len(lengths)), key=lambda shot: -lengths[shot]):
            load, lane = loads[0]
            shots[lane].append(shot)
            heapq.heapreplace(loads, (load + lengths[shot], lane))
        return cls(lengths, shots, workers, patch_length)

    @property
    def batch(self) -> int:
        return len(self.shots) // self.workers

    @property
    def patches(self) -> int:
        """In an epoch, and the same for every worker."""
        return -(-max(self._load(lane) for lane in self.shots) // self.patch_length)

    def steps(self, worker: int) -> int:
        """Unmasked time steps of a worker in an epoch."""
        return sum(self._load(self.shots[lane]) for lane in self._lanes(worker))

    def starts(self, worker: int) -> dict[int, int]:
        """A worker's shots, each with the row of that worker's tape at which it begins."""
        shots = sorted(shot for lane in self._lanes(worker) for shot in self.shots[lane])
        rows = np.cumsum([0, *(self.lengths[shot] for shot in shots)])
        return dict(zip(shots, rows[:-1].tolist(), strict=True))

    def tape(
        self, worker: int, read: Callable[[int], Shot], normaliser: Normaliser, dtype: DTypeLike
    ) -> Tape:
        """A worker's shots, normalised before they are cast down. All tapes are equally long."""
        size = max(self.steps(other) for other in range(self.workers))
        inputs, lead = np.zeros((size, normaliser.features), dtype), np.zeros(size, np.float32)
        tape = Tape(inputs, lead, np.zeros(size, bool), np.zeros(size, np.int32))
        for index, start in self.starts(worker).items():
            shot, rows = read(index), slice(start, start + self.lengths[index])
            tape.inputs[rows], tape.lead[rows] = normaliser(shot), lead_of(shot.time, shot.label)
            tape.first[start], tape.shot[rows] = True, index
        return tape

    def rows(self, worker: int, shuffle: Sequence[int] | None = None) -> np.ndarray:
        """(patches, patch_length, batch) int32 rows of the worker's tape, or MASKED.

        `shuffle` seeds the order of the shots within each lane.
        """
        count = len(self.lengths)
        turn = (
            range(count) if shuffle is None else np.random.default_rng(shuffle).permutation(count)
        )
        starts, lanes = self.starts(worker), self._lanes(worker)
        rows = np.full((len(lanes), self.patches * self.patch_length), MASKED, np.int32)
        for played, lane in zip(rows, lanes, strict=True):
            at = 0
            for shot in sorted(self.shots[lane], key=turn.__getitem__):
                length = self.lengths[shot]
                played[at : at + length] = np.arange(starts[shot], starts[shot] + length)
                at += length
        return rows.T.reshape(self.patches, self.patch_length, len(lanes))

    def _lanes(self, worker: int) -> range:
        # Dealt in turn: with fewer shots than lanes the first lanes are the full ones.
        return range(worker, len(self.shots), self.workers)

    def _load(self, shots: Iterable[int]) -> int:
        return sum(self.lengths[shot] for shot in shots)
