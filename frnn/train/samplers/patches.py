"""The patches that the random sampler draws from, and which of them each worker holds."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from frnn.preprocess.batches import fill_patches


class PatchLayout:
    """All shots end to end, cut into patches, with equally many patches for each worker.

    It depends on the lengths alone, so all ranks agree on it. Each shot is cut from its start, and
    its patches may go to several workers. If every shot fits in a patch, then none is cut, and
    short ones share a patch. The order is shuffled, so that no worker gets a single campaign.
    """

    def __init__(self, lengths: Sequence[int], workers: int, patch_length: int) -> None:
        self.workers, self.patch_length = workers, patch_length
        self.whole = max(lengths) <= patch_length
        """Whether every patch holds whole shots."""
        groups: Sequence[Sequence[int]] = [[shot] for shot in range(len(lengths))]
        if self.whole:
            longest_first = sorted(range(len(lengths)), key=lambda shot: -lengths[shot])
            groups = [group.shots for group in fill_patches(longest_first, lengths, patch_length)]
        groups = [groups[k] for k in np.random.default_rng(0).permutation(len(groups))]
        self.shots_a_patch = max(map(len, groups))
        self._shots: np.ndarray = np.concatenate(groups)
        self._edges = np.append(0, np.cumsum(np.array(lengths)[self._shots]))
        ends = self._edges[np.cumsum([0, *map(len, groups)])]
        cuts = [np.arange(begin, end, patch_length) for begin, end in pairwise(ends)]
        self._cuts = np.concatenate([*cuts, ends[-1:]])
        self.steps = np.diff(self._cuts)
        """(patches,) the unmasked time steps of each patch."""
        self.patches = len(self.steps)

    def part(self, workers: range) -> slice:
        """Give the patches of these workers."""
        start, stop = (-(-k * self.patches // self.workers) for k in (workers.start, workers.stop))
        return slice(start, stop)

    def shot_starts(self, worker: int) -> dict[int, int]:
        """Give the index at which each of a worker's shots begins, if they lie end to end."""
        own = self._held(worker)
        starts = self._edges[own] - self._edges[own.start]
        return dict(zip(self._shots[own].tolist(), starts.tolist(), strict=True))

    def patch_starts(self, worker: int) -> np.ndarray:
        """Give the index at which each of a worker's patches begins, among those same shots."""
        own = self.part(range(worker, worker + 1))
        return self._cuts[own] - self._edges[self._held(worker).start]

    @property
    def most_steps(self) -> int:
        """The most time steps that any worker's shots have together."""
        held = map(self._held, range(self.workers))
        return int(max(self._edges[own.stop] - self._edges[own.start] for own in held))

    def reaching(self, last_steps: Sequence[int]) -> np.ndarray:
        """Mark the patches that hold any of so many last time steps of each shot."""
        ends = self._edges[1:]
        begins = np.maximum(ends - np.array(last_steps)[self._shots], self._edges[:-1])
        begun = np.searchsorted(begins[begins < ends], self._cuts[1:], side="left")
        return begun > np.searchsorted(ends[begins < ends], self._cuts[:-1], side="right")

    def _held(self, worker: int) -> slice:
        """Give the part of the shuffled shots that a worker's patches are cut from."""
        own = self.part(range(worker, worker + 1))
        first = int(np.searchsorted(self._edges, self._cuts[own.start], side="right")) - 1
        last = int(np.searchsorted(self._edges, self._cuts[own.stop], side="left"))
        return slice(first, last if own.stop > own.start else first)
