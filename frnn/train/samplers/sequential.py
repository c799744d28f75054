"""Shots in order, back to back in batch rows. preprocess/batches.py lays out the rows."""

import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from frnn.models.network import State
from frnn.preprocess.batches import BatchLayout, PackedShots, ShotInputs
from frnn.train.samplers.sampler import BatchIndices, Choice, Cursor, Patch, Sampler, read_patch


class SequentialSampler(Sampler):
    """Takes each batch row's shots in order, carrying the network's state from patch to patch."""

    def __init__(self, layout: BatchLayout, workers: range, seed: int) -> None:
        self._layout, self.workers, self.seed = layout, workers, seed
        self.all_workers, self.batch = layout.workers, layout.batch
        self.patch_length, self.filled = layout.patch_length, layout.filled
        self.updates_a_pass = self.updates = layout.patches
        self.shots_a_patch, self.packed_steps = layout.largest_group, layout.most_steps
        self._schedules = functools.lru_cache(2)(
            lambda epoch: [layout.schedule(worker, [seed, epoch]) for worker in workers]
        )

    def steps(self, workers: range) -> int:
        return sum(map(self._layout.steps, workers))

    def pack(self, worker: int, inputs: ShotInputs, dtype: DTypeLike) -> PackedShots:
        return self._layout.pack_by_shot(worker, inputs, dtype)

    def choose(self, epoch: int, first: int, count: int) -> list[Choice]:
        chosen = (self._layout.indices(own, first, count) for own in self._schedules(epoch))
        return [Choice(own, np.count_nonzero(own >= 0, axis=(0, 2))) for own in chosen]

    def initial_cursor(self, init_state: Callable[[int], State]) -> Cursor:
        return Cursor(init_state(self.batch))

    def draw(self, batch: BatchIndices, cursor: Cursor) -> Patch:
        number = cursor.patch % self.updates
        # A row may begin an epoch within a shot, and must forget the shot on which it last ended.
        return read_patch(batch, number, cursor.recurrent, fresh=number == 0)

    def advance(self, batch: BatchIndices, cursor: Cursor, recurrent: State) -> Cursor:
        return Cursor(recurrent, cursor.patch % self.updates + 1)
