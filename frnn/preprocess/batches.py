"""Packing shots of unequal lengths into batches, for training and for scoring.

Each batch row holds whole shots back to back. A patch is the next few time steps of every row: one
sequence of truncated backpropagation. The network's state carries from one patch to the next, and
is reset wherever a shot begins. Every time step of every shot is seen once an epoch, and only the
ends of the rows are masked.

Rows that begin and end together would show no disruption early in an epoch and little else at its
end, which biases the very weights that are validated. So a row whose first shot is long is
staggered: it begins somewhere within that shot, and takes the part that it skipped last.
"""

import bisect
import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
"""The fewest patches that a shot must span for its row to be staggered."""
_VALUES_FOR_THREADS = 2**15
"""With fewer inputs than this in a typical shot, threads would only wait for the GIL."""

Place = Callable[[int], slice | np.ndarray]
"""A function that gives the indices at which a shot's time steps are to be packed."""


class PackedShots(NamedTuple):
    """The time steps of many shots in one set of arrays, ready for a network."""

    inputs: np.ndarray
    """(time steps, features), normalised."""
    lead: np.ndarray
    """(time steps,) float32 seconds to the disruption; infinite where none comes."""
    first: np.ndarray
    """(time steps,) bool: a shot begins here."""
    shot: np.ndarray
    """(time steps,) int32: the shot's position in `ShotInputs.lengths`, or MASKED for padding."""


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

    def allocate(self, size: int, dtype: DTypeLike) -> PackedShots:
        """Give `size` masked time steps, in the scratch folder if there is one."""
        packed = PackedShots(
            inputs=zeros((size, self.normaliser.features), dtype, self.scratch),
            lead=zeros((size,), np.float32, self.scratch),
            first=zeros((size,), bool, self.scratch),
            shot=zeros((size,), np.int32, self.scratch),
        )
        packed.shot.fill(MASKED)
        return packed

    def pack(self, shots: Iterable[int], place: Place, size: int, dtype: DTypeLike) -> PackedShots:
        """Write each of these shots at the indices that `place` gives, among `size` time steps.

        Inputs are normalised before they are cast down to `dtype`.
        """
        packed = self.allocate(size, dtype)

        def write(index: int) -> None:
            shot, where = self.read(index), place(index)
            packed.inputs[where] = self.normaliser(shot)
            packed.lead[where] = lead_of(shot.time, shot.label)
            packed.first[where] = np.arange(len(shot.time)) == 0
            packed.shot[where] = index
            release(*packed)

        values = sum(self.lengths) * self.normaliser.features
        are_small = values < _VALUES_FOR_THREADS * len(self.lengths)
        for_each(write, shots, threads=1 if are_small else 0)
        return packed

    def pack_whole(self, starts: Mapping[int, int], size: int, dtype: DTypeLike) -> PackedShots:
        """Write each of these shots in one piece, from the index that `starts` gives it."""

        def place(shot: int) -> slice:
            return slice(starts[shot], starts[shot] + self.lengths[shot])

        return self.pack(starts, place, size, dtype)


class Schedule(NamedTuple):
    """Where a worker puts each shot, or each part of one. Entries are by row, and then by time."""

    shot: np.ndarray
    row: np.ndarray
    begins: np.ndarray
    """The time step of the batch row at which it begins."""
    steps: np.ndarray
    start: np.ndarray
    """The index of its first time step in what `pack_by_shot` gives."""


class ShotGroup(NamedTuple):
    """Shots that stay together, usually just one, and the time steps that they take up."""

    shots: Sequence[int]
    span: int


@dataclass(frozen=True)
class BatchLayout:
    """Which shots each batch row holds. It depends on the lengths alone, so all ranks agree on it.

    Shots keep their row for the whole run, so a worker only ever needs its own shots.
    """

    lengths: Sequence[int]
    """The number of time steps of each shot. Shots are named by their position here."""
    rows: Sequence[Sequence[ShotGroup]]
    """The batch rows of all the workers."""
    workers: int
    patch_length: int

    @classmethod
    def assign(
        cls,
        lengths: Sequence[int],
        workers: int,
        batch: int,
        patch_length: int,
        whole: bool = False,
    ) -> "BatchLayout":
        """Give each shot, longest first, to the shortest row so far, so that rows end together.

        With `whole`, no shot crosses from one patch into the next, and so each must fit in one.
        """
        order = sorted(range(len(lengths)), key=lambda shot: -lengths[shot])
        if whole:
            groups = fill_patches(order, lengths, patch_length)
        else:
            groups = [ShotGroup([shot], lengths[shot]) for shot in order]
        rows: list[list[ShotGroup]] = [[] for _ in range(workers * batch)]
        loads = [(0, row) for row in range(len(rows))]
        for group in groups:
            load, row = loads[0]
            rows[row].append(group)
            heapq.heapreplace(loads, (load + group.span, row))
        return cls(lengths, rows, workers, patch_length)

    @property
    def batch(self) -> int:
        return len(self.rows) // self.workers

    @cached_property
    def patches(self) -> int:
        """How many patches the longest row spans."""
        longest = max(sum(group.span for group in row) for row in self.rows)
        return math.ceil(longest / self.patch_length)

    @property
    def filled(self) -> float:
        """The share of the patches' time steps that are not masked."""
        return sum(self.lengths) / (self.patches * self.patch_length * len(self.rows))

    @property
    def largest_group(self) -> int:
        return max(len(group.shots) for row in self.rows for group in row)

    @cached_property
    def most_steps(self) -> int:
        """The most time steps that any worker has."""
        return max(map(self.steps, range(self.workers)))

    def steps(self, worker: int) -> int:
        return sum(self.lengths[shot] for shot in self._shots(worker))

    def starts(self, worker: int) -> dict[int, int]:
        """Give the index at which each of a worker's shots begins, if they lie end to end."""
        shots = sorted(self._shots(worker))
        ends = np.cumsum([0, *(self.lengths[shot] for shot in shots)])
        return dict(zip(shots, ends[:-1].tolist(), strict=True))

    def pack_by_shot(self, worker: int, inputs: ShotInputs, dtype: DTypeLike) -> PackedShots:
        """Pack a worker's shots end to end, for training to take in any order by `indices`."""
        return inputs.pack_whole(self.starts(worker), self.most_steps, dtype)

    def pack_by_patch(
        self, schedule: Schedule, inputs: ShotInputs, dtype: DTypeLike
    ) -> PackedShots:
        """Pack an unshuffled schedule's shots in the order (patches, batch, time), for scoring."""
        entries = {shot: entry for entry, shot in enumerate(schedule.shot.tolist())}
        length = self.patch_length

        def place(shot: int) -> np.ndarray:
            row, begins = schedule.row[entries[shot]], schedule.begins[entries[shot]]
            patches = np.arange(begins // length, (begins + self.lengths[shot]) // length + 1)
            whole = ((patches * self.batch + row) * length)[:, None] + np.arange(length)[None]
            return whole.ravel()[begins % length :][: self.lengths[shot]]

        return inputs.pack(entries, place, self.patches * self.batch * length, dtype)

    def schedule(self, worker: int, shuffle: Sequence[int] | None = None) -> Schedule:
        """`shuffle` seeds the order of the groups within each row, and staggers the rows."""
        turn, skipped = np.arange(len(self.lengths)), np.zeros(len(self.lengths), int)
        if shuffle is not None:
            rng, lengths = np.random.default_rng(shuffle), np.array(self.lengths, int)
            turn = rng.permutation(turn)
            skipped = np.where(lengths >= LONG_SHOT * self.patch_length, rng.integers(lengths), 0)
        starts, entries = self.starts(worker), []
        for number, row in enumerate(self._rows(worker)):
            groups = sorted(row, key=lambda group: turn[group.shots[0]])
            skip = skipped[groups[0].shots[0]] if groups else 0
            begins = -skip
            for group in groups:
                at, begins = begins, begins + group.span
                for shot in group.shots:
                    early, steps = max(-at, 0), self.lengths[shot]
                    entries.append((shot, number, at + early, steps - early, starts[shot] + early))
                    at += steps
            if skip:
                shot = groups[0].shots[0]
                entries.append((shot, number, begins, skip, starts[shot]))
        return Schedule(*np.array(entries, np.int64).reshape(-1, 5).T)

    def indices(self, schedule: Schedule, first: int, patches: int) -> np.ndarray:
        """Give (batch, patches, time) indices into `pack_by_shot`, or MASKED, from a patch on."""
        span, begins = patches * self.patch_length, schedule.begins - first * self.patch_length
        # With the rows end to end, an index is its place plus an offset, or masked between shots.
        edges = np.stack([begins, begins + schedule.steps]).clip(0, span) + schedule.row * span
        runs = np.diff(edges.T.ravel(), prepend=0, append=self.batch * span)
        kind = np.int32 if max(self.most_steps, self.batch * span) < 2**30 else np.int64
        offsets = np.full(len(runs), -self.batch * span, kind)
        offsets[1::2] = schedule.start - begins - schedule.row * span
        indices = np.repeat(offsets, runs) + np.arange(self.batch * span, dtype=kind)
        return np.maximum(indices, MASKED).reshape(self.batch, patches, self.patch_length)

    def _rows(self, worker: int) -> Sequence[Sequence[ShotGroup]]:
        # Workers take rows in turn, since with fewer shots than rows only the first rows have any.
        return self.rows[worker :: self.workers]

    def _shots(self, worker: int) -> list[int]:
        return [shot for row in self._rows(worker) for group in row for shot in group.shots]


def fill_patches(order: Sequence[int], lengths: Sequence[int], size: int) -> list[ShotGroup]:
    """Put each shot into the fullest patch that has space for it."""
    patches: list[list[int]] = []
    spaces: list[tuple[int, int]] = []  # time steps left and the patch that has them, sorted
    for shot in order:
        place = bisect.bisect_left(spaces, (lengths[shot], 0))
        if place < len(spaces):
            space, patch = spaces.pop(place)
        else:
            space, patch = size, len(patches)
            patches.append([])
        patches[patch].append(shot)
        bisect.insort(spaces, (space - lengths[shot], patch))
    return [ShotGroup(shots, size) for shots in patches]
