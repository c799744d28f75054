"""Patches drawn at random, each from a stored state, as in R2D2 (Kapturowski et al., ICLR 2019).

The states are in a table on each device, which takes one of three forms.

- If patches hold whole shots, no state is needed, and the table is only the fresh state.
- If the states of all patches fit in STATE_BYTES, each patch has a slot. The slot holds the state
  in which the patch before it last ended, and the fresh state until that one is drawn.
- Otherwise a cache would seldom hold the state that a draw needs. So each draw is then a chain of
  consecutive patches, which are trained on many updates apart. The first starts from the fresh
  state, and the table holds only the states of the chains under way.

In no form does oversampling change how often a patch has a stored state, or how old that is. The
network would otherwise learn that a well-kept state means danger, and in use every state is such.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import DTypeLike

from frnn.models.model import NetworkModel
from frnn.models.network import State
from frnn.preprocess.batches import MASKED, PackedShots, ShotInputs
from frnn.primitives.errors import InputError
from frnn.train.samplers.patches import PatchLayout
from frnn.train.samplers.sampler import BatchIndices, Choice, Cursor, Patch, Sampler, read_patch

STATE_BYTES = 2**25
"""The most that all workers' stored states take together, unless one batch each takes more."""
CHAIN = 2
"""The number of patches in a chain."""
_WIDEST_GAP = 64  # updates between the patches of a chain


def state_bytes(model: NetworkModel) -> int:
    """Give the size of the state of one sequence, over all members of the ensemble."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in _state_shapes(model, 1))


def require_batch_first(model: NetworkModel) -> None:
    """Refuse a state that cannot be parted into its sequences, since rows would be mixed up."""
    for batch in 1, 2:
        if any(leaf.shape[1:2] != (batch,) for leaf in _state_shapes(model, batch)):
            raise InputError(
                f"model.type {model.settings.type}: under training.sampler=random, the first axis "
                "of every array in the network's state must be the batch; "
                "or set training.sampler=sequential"
            )


def _state_shapes(model: NetworkModel, batch: int) -> list[jax.ShapeDtypeStruct]:
    return jax.tree.leaves(
        jax.eval_shape(lambda weights: model.init_state(weights, batch), model.weight_shapes)
    )


class _Pool(NamedTuple):
    """The patches that one worker draws from. An array has an entry for each."""

    start: np.ndarray
    """The index of its first time step in the worker's packed shots."""
    steps: np.ndarray
    cumulative: np.ndarray
    """The probability of drawing it or an earlier one."""
    weight: np.ndarray
    """Its importance weight: its probability if all workers' patches were alike, over its own."""
    least: float
    """The probability of drawing a patch that is not oversampled."""

    def indices(self, patches: np.ndarray, length: int) -> np.ndarray:
        """Give these patches' indices into the packed shots, along a new axis of `length`."""
        kind = np.int32 if self.start.max() < 2**30 else np.int64
        time = np.arange(length, dtype=kind)
        indices = self.start[patches].astype(kind)[..., None] + time
        indices[time >= self.steps[patches][..., None]] = MASKED
        return indices


class _Details(NamedTuple):
    """What the step needs to know of each chosen patch. Each array is (batch, patches)."""

    weight: np.ndarray
    fresh: np.ndarray
    """Whether it starts from the fresh state, whatever its slot holds."""
    read: np.ndarray
    """The slot from which it starts."""
    write: np.ndarray
    """The slot for its last state, or one beyond the table. No two rows of an update share one."""


class RandomSampler(Sampler):
    """Draws with replacement. Importance weights undo the oversampling, in the loss's mean."""

    def __init__(
        self,
        layout: PatchLayout,
        workers: range,
        seed: int,
        batch: int,
        state_bytes: int,
        updates: int | None,
        oversample: float,
        approaches: Sequence[int],
    ) -> None:
        """`state_bytes` is the size of the network's state for one sequence.

        The share `oversample` of the draws is from the last `approaches` time steps of each shot.
        """
        self._layout, self.workers, self.seed, self.batch = layout, workers, seed, batch
        self.all_workers, self.patch_length = layout.workers, layout.patch_length
        self.updates_a_pass = layout.patches / (layout.workers * batch)
        self.updates = updates or math.ceil(self.updates_a_pass)
        self.filled = float(layout.steps.mean()) / layout.patch_length
        self.shots_a_patch, self.packed_steps = layout.shots_a_patch, layout.most_steps
        fitting = STATE_BYTES // (max(state_bytes, 1) * layout.workers)
        self.slots = 1 if layout.whole else math.ceil(layout.patches / layout.workers)
        """The number of states that each worker stores."""
        self.chain = 1
        """The number of consecutive patches that one draw gives."""
        self._gap = _WIDEST_GAP
        if self.slots > max(fitting, batch):
            self.chain, self._gap = CHAIN, min(max(fitting // batch, 1), _WIDEST_GAP)
            self.slots = self._gap * batch
        near = layout.reaching(approaches)
        self._pools = {worker: self._pool(worker, near, oversample) for worker in workers}

    @property
    def shape(self) -> list[int]:
        return [self.slots, self.chain, *super().shape]

    def steps(self, workers: range) -> int:
        return int(self._layout.steps[self._layout.part(workers)].sum())

    def pack(self, worker: int, inputs: ShotInputs, dtype: DTypeLike) -> PackedShots:
        return inputs.pack_whole(self._layout.shot_starts(worker), self.packed_steps, dtype)

    def choose(self, epoch: int, first: int, count: int) -> list[Choice]:
        updates = (epoch - 1) * self.updates + first + np.arange(count)
        return [self._choose(worker, updates) for worker in self.workers]

    def initial_cursor(self, init_state: Callable[[int], State]) -> Cursor:
        # Slots come before the ensemble's members, since XLA would transpose the table to that.
        return Cursor(_swap_members_and_rows(jax.device_get(init_state(self.slots))))

    def draw(self, batch: BatchIndices, cursor: Cursor) -> Patch:
        number, details = cursor.patch % self.updates, self._details(batch, cursor)
        stored = jax.tree.map(lambda table: table[details.read], cursor.recurrent)
        # Or XLA may read the table again for the gradients, and so copy it before writing to it.
        stored = jax.lax.optimization_barrier(stored)
        patch = read_patch(batch, number, _swap_members_and_rows(stored), details.fresh)
        return patch._replace(weight=patch.weight * details.weight[None])

    def advance(self, batch: BatchIndices, cursor: Cursor, recurrent: State) -> Cursor:
        write = self._details(batch, cursor).write

        def store(table: jax.Array, states: jax.Array) -> jax.Array:
            return table.at[write].set(states.astype(table.dtype), mode="drop", unique_indices=True)

        tables = jax.tree.map(store, cursor.recurrent, _swap_members_and_rows(recurrent))
        return Cursor(tables, cursor.patch % self.updates + 1)

    def _details(self, batch: BatchIndices, cursor: Cursor) -> _Details:
        column = cursor.patch % self.updates % batch.indices.shape[1]
        return jax.tree.map(lambda x: x[:, column], batch.details)

    def _pool(self, worker: int, near: np.ndarray, oversample: float) -> _Pool:
        layout, start = self._layout, self._layout.patch_starts(worker)
        if not len(start):  # with more workers than patches, this one draws padding
            return _Pool(np.zeros(1, int), np.zeros(1, int), np.ones(1), np.zeros(1), 1.0)
        own, chance = layout.part(range(worker, worker + 1)), np.full(len(start), 1 / len(start))
        if near[own].any():
            chance = (1 - oversample) * chance + oversample * near[own] / near[own].sum()
        weight = layout.workers / layout.patches / chance
        return _Pool(start, layout.steps[own], np.cumsum(chance), weight, chance.min())

    def _choose(self, worker: int, updates: np.ndarray) -> Choice:
        """`updates` count over the whole run, so that chains carry on from epoch to epoch."""
        pool, rows = self._pools[worker], np.arange(self.batch)[:, None]
        uniform, link = self._random_numbers(worker, updates)
        drawn = np.searchsorted(pool.cumulative[:-1], uniform, side="right")
        # A chain ends at the patch that was drawn. Each link is that draw shifted around the pool,
        # so the draw's weight is the right one for every link.
        patch, weight = (drawn + link + 1 - self.chain) % len(pool.start), pool.weight[drawn]
        if self.chain > 1:
            read = write = updates % self._gap * self.batch + rows
            fresh = (link == 0) | (patch == 0)
        else:
            # Only so many draws of a patch store their state that all slots are renewed alike.
            stores = (pool.cumulative[drawn] - uniform <= pool.least) & (patch + 1 < self.slots)
            write = _once_a_column(np.where(stores, patch + 1, self.slots + rows), self.slots)
            read, fresh = np.minimum(patch, self.slots - 1), patch == 0
        slots = read.astype(np.int32), write.astype(np.int32)
        return Choice(
            indices=pool.indices(patch, self.patch_length),
            time_steps=(weight * pool.steps[patch]).sum(axis=0),
            details=_Details(weight.astype(np.float32), fresh, *slots),
        )

    def _random_numbers(self, worker: int, updates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give each row's uniform number and its place in its chain, both (batch, updates).

        A row takes turns among `_gap` chains, and all links of a chain get the same number. Chains
        are staggered, so that every update has equally many first links. Without chains, a patch
        counts as a chain of one.
        """
        rows, shape = np.arange(self.batch)[:, None], (self.batch, self._gap)
        lap, turn = np.divmod(updates, self._gap)
        generation, link = np.divmod(lap + (rows + turn) % self.chain, self.chain)
        generations = range(generation.min(), generation.max() + 1)
        uniform = np.stack(
            [np.random.default_rng([self.seed, worker, k, 2]).random(shape) for k in generations]
        )
        return uniform[generation - generations.start, rows, turn], link


def _once_a_column(slots: np.ndarray, beyond: int) -> np.ndarray:
    """Where a column repeats a slot, put `beyond` plus the row, so that writes never race."""
    rows, columns = slots.shape
    first = np.zeros(slots.shape, bool)
    first.flat[np.unique(slots * columns + np.arange(columns), return_index=True)[1]] = True
    return np.where(first, slots, beyond + np.arange(rows)[:, None])


def _swap_members_and_rows(state: State) -> State:
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), state)
