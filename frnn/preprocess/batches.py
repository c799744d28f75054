"""Packing shots into stateful patches.

Each row of the batch is a lane that plays whole shots back to back. A patch is the next few time
steps of every lane, and the network's state carries from one patch to the next, reset wherever a
shot begins. Every step of every shot is seen once an epoch; only the lanes' tails are masked.

Lanes that begin and end together would show no disruption early in an epoch and little else at its
end, which biases the very weights that are validated. So a lane whose first shot is long is
staggered: it begins somewhere within that shot, and plays the part that it skipped last.
"""

import bisect
import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from frnn.preprocess.normalise import Normaliser
from frnn.primitives.scratch import release, zeros
from frnn.primitives.shot import Shot, lead_of
from frnn.primitives.threads import for_each

MASKED = -1
LONG_SHOT = 16
"""In patches. A shorter shot's end passes too quickly to be worth starting a lane from cold."""


class PackedShots(NamedTuple):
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
class ShotInputs:
    """Shots as a model takes them: read and normalised one at a time, when they are needed."""

    lengths: Sequence[int]
    """The number of time steps of each shot. Shots are named by their position here."""
    read: Callable[[int], Shot]
    normaliser: Normaliser
    scratch: Path | None = None
    """The folder in which to pack the shots, if they do not fit in memory."""

    def __iter__(self) -> Iterator[np.ndarray]:
        """Yield each shot's inputs, as (time steps, features) float32."""
        return (self.normaliser(self.read(shot)) for shot in range(len(self.lengths)))

    def pack(
        self,
        shots: Iterable[int],
        place: Callable[[int], slice | np.ndarray],
        size: int,
        dtype: DTypeLike,
    ) -> PackedShots:
        """Write each of these shots at the indices that `place` gives, among `size` time steps.

        Inputs are normalised before they are cast down to `dtype`.
        """
        packed = PackedShots(
            inputs=zeros((size, self.normaliser.features), dtype, self.scratch),
            lead=zeros((size,), np.float32, self.scratch),
            first=zeros((size,), bool, self.scratch),
            shot=zeros((size,), np.int32, self.scratch),
        )
        packed.shot.fill(MASKED)

        def write(index: int) -> None:
            shot, where = self.read(index), place(index)
            packed.inputs[where] = self.normaliser(shot)
            packed.lead[where] = lead_of(shot.time, shot.label)
            packed.first[where] = np.arange(len(shot.time)) == 0
            packed.shot[where] = index
            release(*packed)

        for_each(write, shots)
        return packed


class Schedule(NamedTuple):
    """When a worker plays each shot, or each part of one: a row each, by lane and then by time."""

    shot: np.ndarray
    lane: np.ndarray
    begins: np.ndarray
    """In time steps from the lane's start."""
    steps: np.ndarray
    start: np.ndarray
    """Its first row of the tape."""


class ShotGroup(NamedTuple):
    """Shots that are played together, and the steps that they take up: usually just one."""

    shots: Sequence[int]
    span: int


@dataclass(frozen=True)
class BatchLayout:
    """Which shots each lane plays. A function of the lengths alone, so all ranks agree on it.

    Shots keep their lane for the whole run, so a worker only ever needs its own shots.
    """

    lengths: Sequence[int]
    """Steps of each shot; shots are named by their position here."""
    tracks: Sequence[Sequence[ShotGroup]]
    """Of each lane."""
    workers: int
    patch_length: int

    @classmethod
    def pack(
        cls,
        lengths: Sequence[int],
        workers: int,
        batch: int,
        patch_length: int,
        whole: bool = False,
    ) -> "BatchLayout":
        """Give each shot, longest first, to the shortest lane so far, so lanes end together.

        With `whole`, no shot crosses from one patch into the next, and so all must fit in one.
        """
        order = sorted(range(len(lengths)), key=lambda shot: -lengths[shot])
        if whole:
            tracks = _fill_patches(order, lengths, patch_length)
        else:
            tracks = [ShotGroup([shot], lengths[shot]) for shot in order]
        lanes: list[list[ShotGroup]] = [[] for _ in range(workers * batch)]
        loads = [(0, lane) for lane in range(len(lanes))]
        for track in tracks:
            load, lane = loads[0]
            lanes[lane].append(track)
            heapq.heapreplace(loads, (load + track.span, lane))
        return cls(lengths, lanes, workers, patch_length)

    @property
    def batch(self) -> int:
        return len(self.tracks) // self.workers

    @cached_property
    def patches(self) -> int:
        """In an epoch, and the same for every worker."""
        longest = max(sum(track.span for track in lane) for lane in self.tracks)
        return -(-longest // self.patch_length)

    @property
    def most_in_a_track(self) -> int:
        return max(len(track.shots) for lane in self.tracks for track in lane)

    @cached_property
    def most_steps(self) -> int:
        """Of any worker, and so the length of every tape."""
        return max(map(self.steps, range(self.workers)))

    def steps(self, worker: int) -> int:
        """Unmasked time steps of a worker in an epoch."""
        return sum(self.lengths[shot] for shot in self._shots(worker))

    def starts(self, worker: int) -> dict[int, int]:
        """A worker's shots, each with the row of that worker's tape at which it begins."""
        shots = sorted(self._shots(worker))
        rows = np.cumsum([0, *(self.lengths[shot] for shot in shots)])
        return dict(zip(shots, rows[:-1].tolist(), strict=True))

    def tape(
        self,
        worker: int,
        read: Callable[[int], Shot],
        normaliser: Normaliser,
        dtype: DTypeLike,
        scratch: Path | None = None,
    ) -> PackedShots:
        """A worker's shots, normalised before they are cast down; in `scratch`, if given."""
        starts, inputs = self.starts(worker), ShotInputs(self.lengths, read, normaliser, scratch)

        def place(shot: int) -> slice:
            return slice(starts[shot], starts[shot] + self.lengths[shot])

        return inputs.pack(starts, place, self.most_steps, dtype)

    def pack_by_patch(
        self, schedule: Schedule, inputs: ShotInputs, dtype: DTypeLike
    ) -> PackedShots:
        """Pack an unshuffled schedule's shots in the order (patches, batch, time), for scoring."""
        entries = {shot: entry for entry, shot in enumerate(schedule.shot.tolist())}

        def place(shot: int) -> np.ndarray:
            row, begins = schedule.lane[entries[shot]], schedule.begins[entries[shot]]
            patch, time = np.divmod(begins + np.arange(self.lengths[shot]), self.patch_length)
            return (patch * self.batch + row) * self.patch_length + time

        return inputs.pack(entries, place, self.patches * self.batch * self.patch_length, dtype)

    def playlist(self, worker: int, shuffle: Sequence[int] | None = None) -> Schedule:
        """`shuffle` seeds the order of the tracks within each lane, and staggers the lanes."""
        turn, skipped = np.arange(len(self.lengths)), np.zeros(len(self.lengths), int)
        if shuffle is not None:
            rng, lengths = np.random.default_rng(shuffle), np.array(self.lengths, int)
            turn = rng.permutation(turn)
            skipped = rng.integers(lengths) * (lengths >= LONG_SHOT * self.patch_length)
        starts, plays = self.starts(worker), []
        for number, lane in enumerate(self._lanes(worker)):
            tracks = sorted(lane, key=lambda track: turn[track.shots[0]])
            skip = skipped[tracks[0].shots[0]] if tracks else 0
            begins = -skip
            for track in tracks:
                at, begins = begins, begins + track.span
                for shot in track.shots:
                    early, steps = max(-at, 0), self.lengths[shot]
                    plays.append((shot, number, at + early, steps - early, starts[shot] + early))
                    at += steps
            if skip:
                shot = tracks[0].shots[0]
                plays.append((shot, number, begins, skip, starts[shot]))
        return Schedule(*np.array(plays, np.int64).reshape(-1, 5).T)

    def rows(self, playlist: Schedule, first: int = 0, patches: int | None = None) -> np.ndarray:
        """(batch, patches, patch_length) rows of the tape, or MASKED, from patch `first` on."""
        patches = patches or self.patches
        span, begins = patches * self.patch_length, playlist.begins - first * self.patch_length
        # With the lanes end to end, a row is its place plus an offset, or masked between shots.
        edges = np.stack([begins, begins + playlist.steps]).clip(0, span) + playlist.lane * span
        runs = np.diff(edges.T.ravel(), prepend=0, append=self.batch * span)
        kind = np.int32 if max(self.most_steps, self.batch * span) < 2**30 else np.int64
        offsets = np.full(len(runs), -self.batch * span, kind)
        offsets[1::2] = playlist.start - begins - playlist.lane * span
        rows = np.repeat(offsets, runs) + np.arange(self.batch * span, dtype=kind)
        return np.maximum(rows, MASKED).reshape(self.batch, patches, self.patch_length)

    def _lanes(self, worker: int) -> Sequence[Sequence[ShotGroup]]:
        # Dealt in turn: with fewer shots than lanes the first lanes are the full ones.
        return self.tracks[worker :: self.workers]

    def _shots(self, worker: int) -> list[int]:
        return [shot for lane in self._lanes(worker) for track in lane for shot in track.shots]


def _fill_patches(order: Sequence[int], lengths: Sequence[int], size: int) -> list[ShotGroup]:
    """Put each shot into the fullest patch that has room for it."""
    patches: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # steps left and the patch that has them, sorted
    for shot in order:
        place = bisect.bisect_left(rooms, (lengths[shot], 0))
        if place < len(rooms):
            room, patch = rooms.pop(place)
        else:
            room, patch = size, len(patches)
            patches.append([])
        patches[patch].append(shot)
        bisect.insort(rooms, (room - lengths[shot], patch))
    return [ShotGroup(shots, size) for shots in patches]
