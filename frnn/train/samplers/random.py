"""Patches drawn at random, each from a stored state, as in R2D2 (Kapturowski et al., ICLR 2019).

If the states of all patches fit in STATE_BYTES, each patch has a slot in a table. The slot holds
the state in which the patch before it last ended, and the fresh state until that one is drawn.

Otherwise a cache would seldom hold the state that a draw needs, and would hold it more often for
oversampled patches, from which the network would learn that a carried state means danger. So each
draw is then a short chain of consecutive patches, which are trained on many updates apart. The
first starts from the fresh state, and the table holds only the states of the chains under way.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from frnn.models.model import NetworkModel
from frnn.models.network import State
from frnn.preprocess.batches import MASKED, PackedShots, ShotInputs
from frnn.train.samplers.sampler import BatchIndices, Choice, Cursor, Patch, Sampler, read_patch

STATE_BYTES = 2**25
"""The most that all workers' stored states take together, unless one batch each takes more."""
CHAIN = 2
"""The number of patches in a chain."""
_WIDEST_GAP = 64  # updates between the patches of a chain


def state_bytes(model: NetworkModel) -> int:
    """Give the size of the state of one sequence, over all members of the ensemble."""
    shapes = jax.eval_shape(lambda weights: model.init_state(weights, 1), model.weight_shapes)
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


class PatchLayout:
    """Every shot cut into patches from its start, and equally many patches for each worker.

    It depends on the lengths alone, so all ranks agree on it. The shots are shuffled, so that no
    worker gets a single campaign, and one shot's patches may go to several workers.
    """

    def __init__(self, lengths: Sequence[int], workers: int, patch_length: int) -> None:
        self.lengths, self.workers, self.patch_length = np.array(lengths), workers, patch_length
        order = np.random.default_rng(0).permutation(len(lengths))
        counts = -(-self.lengths[order] // patch_length)
        self.patches = int(counts.sum())
        self.shot = np.repeat(order, counts)
        """(patches,) the shot of each patch."""
        earlier = np.repeat(np.cumsum(counts) - counts, counts)
        self.begins = (np.arange(self.patches) - earlier) * patch_length
        """(patches,) the time step of its shot at which it begins."""
        self.steps = np.minimum(self.lengths[self.shot] - self.begins, patch_length)
        """(patches,) its unmasked time steps."""

    def part(self, workers: range) -> slice:
        """Give the patches of these workers."""
        start, stop = (-(-k * self.patches // self.workers) for k in (workers.start, workers.stop))
        return slice(start, stop)

    def starts(self, worker: int) -> tuple[dict[int, int], int]:
        """Lay end to end the shots of a worker's patches: give where each begins, and the end."""
        shots = np.unique(self.shot[self.part(range(worker, worker + 1))])
        edges = np.append(0, np.cumsum(self.lengths[shots])).tolist()
        return dict(zip(shots.tolist(), edges[:-1], strict=True)), edges[-1]

    def updates_a_pass(self, batch: int) -> float:
        return self.patches / (self.workers * batch)


class _Pool(NamedTuple):
    """The patches that one worker draws from. Each array has an entry for each."""

    start: np.ndarray
    """The index of its first time step in the worker's packed shots."""
    steps: np.ndarray
    cumulative: np.ndarray
    """The probability of drawing it or an earlier one."""
    weight: np.ndarray
    """Its importance weight: its probability if all workers' patches were alike, over its own."""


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
        updates: int | None = None,
        oversample: float = 0.0,
        approaches: Sequence[int] | None = None,
    ) -> None:
        """`state_bytes` is the size of the network's state for one sequence.

        The share `oversample` of the draws is from the last `approaches` time steps of each shot.
        """
        self._layout, self.workers, self.seed, self.batch = layout, workers, seed, batch
        self.all_workers, self.patch_length = layout.workers, layout.patch_length
        self.updates_a_pass = layout.updates_a_pass(batch)
        self.updates = updates or math.ceil(self.updates_a_pass)
        self.filled = float(layout.steps.mean()) / layout.patch_length
        fitting = STATE_BYTES // (max(state_bytes, 1) * layout.workers)
        self.slots = math.ceil(layout.patches / layout.workers)
        """The number of states that each worker stores."""
        self.chain, self._gap = 1, _WIDEST_GAP
        if self.slots > max(fitting, batch):
            self.chain, self._gap = CHAIN, min(max(fitting // batch, 1), _WIDEST_GAP)
            self.slots = self._gap * batch
        calm = layout.lengths - np.array(approaches or 0)
        near = layout.begins + layout.steps > calm[layout.shot]
        self._pools = {worker: self._pool(worker, near, oversample) for worker in workers}

    @property
    def shape(self) -> list[int]:
        return [self.slots, self.chain, *super().shape]

    def steps(self, workers: range) -> int:
        return int(self._layout.steps[self._layout.part(workers)].sum())

    def pack(self, worker: int, inputs: ShotInputs, dtype: DTypeLike) -> PackedShots:
        size = max(self._layout.starts(other)[1] for other in range(self.all_workers))
        return inputs.pack_whole(self._layout.starts(worker)[0], size, dtype)

    def choose(self, epoch: int, first: int, count: int) -> list[Choice]:
        updates = (epoch - 1) * self.updates + first + np.arange(count)
        return [self._choose(worker, updates) for worker in self.workers]

    def initial_cursor(self, init_state: Callable[[int], State]) -> Cursor:
        # Slots come before the ensemble's members, since XLA would transpose the table to that.
        return Cursor(_swap_members_and_rows(init_state(self.slots)))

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
        layout, (starts, _) = self._layout, self._layout.starts(worker)
        own = layout.part(range(worker, worker + 1))
        if not starts:  # with more workers than patches, this one draws padding
            return _Pool(np.zeros(1, int), np.zeros(1, int), np.ones(1), np.zeros(1))
        chance = np.full(own.stop - own.start, 1 / (own.stop - own.start))
        if near[own].any():
            chance = (1 - oversample) * chance + oversample * near[own] / near[own].sum()
        start = np.array([starts[shot] for shot in layout.shot[own].tolist()]) + layout.begins[own]
        weight = layout.workers / layout.patches / chance
        return _Pool(start, layout.steps[own], np.cumsum(chance), weight)

    def _choose(self, worker: int, updates: np.ndarray) -> Choice:
        """`updates` count over the whole run, so that chains carry on from epoch to epoch."""
        pool, rows = self._pools[worker], np.arange(self.batch)[:, None]
        # A row takes turns among `_gap` chains. Rows are staggered, so that updates are all alike.
        turn, chain = np.divmod(updates, self._gap)
        generation, link = np.divmod(turn + (rows + chain) % self.chain, self.chain)
        generations = range(generation.min(), generation.max() + 1)
        shape = self.batch, self._gap
        uniform = np.stack(
            [np.random.default_rng([self.seed, worker, k, 2]).random(shape) for k in generations]
        )[generation - generations.start, rows, chain]
        drawn = np.searchsorted(pool.cumulative[:-1], uniform, side="right")
        # A chain ends at the patch that was drawn. Each link is that draw shifted around the pool,
        # so the draw's weight is the right one for every link.
        patch, weight = (drawn + link + 1 - self.chain) % len(pool.start), pool.weight[drawn]
        if self.chain > 1:
            read = write = chain * self.batch + rows
            fresh = (link == 0) | (patch == 0)
        else:
            kept = _first_in_its_column(patch) & (patch + 1 < self.slots)
            read, write, fresh = patch, np.where(kept, patch + 1, self.slots + rows), patch == 0
        kind = np.int32 if pool.start.max() < 2**30 else np.int64
        time, steps = np.arange(self.patch_length, dtype=kind), pool.steps[patch]
        indices = pool.start[patch].astype(kind)[..., None] + time
        indices[time >= steps[..., None]] = MASKED
        slots = read.astype(np.int32), write.astype(np.int32)
        details = _Details(weight.astype(np.float32), fresh, *slots)
        return Choice(indices, (weight * steps).sum(axis=0), details)


def _first_in_its_column(values: np.ndarray) -> np.ndarray:
    """Mark the entries of a matrix of natural numbers that equal none above them."""
    first, columns = np.zeros(values.shape, bool), values.shape[1]
    first.flat[np.unique(values * columns + np.arange(columns), return_index=True)[1]] = True
    return first


def _swap_members_and_rows(state: State) -> State:
    return jax.tree.map(lambda leaf: jnp.swapaxes(leaf, 0, 1), state)
