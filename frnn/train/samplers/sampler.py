"""What the loop, the step and the loader ask of a sampler, which chooses each update's time steps.

The choice is a function of the seed and of how many updates the rank has taken. Whatever else a
sampler carries is in its `Cursor`, which checkpoints hold, and so a resumed run sees what an
uninterrupted one would. A worker is here one device of one rank.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from frnn.models.network import State
from frnn.preprocess.batches import PackedShots, ShotInputs


class Choice(NamedTuple):
    """The patches of many updates, as a sampler chooses them for one worker."""

    indices: np.ndarray
    """(batch, patches, time) indices into the worker's packed shots, or MASKED."""
    time_steps: np.ndarray
    """(patches,) how many unmasked time steps each update has, counted by their weights."""
    details: Any = None
    """Any further arrays that the sampler needs in the step."""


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
    details: Any = None
    """As in `Choice`."""


class Cursor(NamedTuple):
    """What a sampler carries from one update to the next, on each device."""

    recurrent: State
    """The network's states from which later patches will start."""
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
    weight: jax.Array
    """What the sampler multiplies a time step's loss by. It is zero in padding."""
    reset: jax.Array
    """Where the network forgets its state."""
    recurrent: State
    """The network's state before the first time step."""
    key: jax.Array
    """The random key of dropout and noise."""


class Sampler(ABC):
    """`draw` and `advance` run inside the compiled step, and the other methods on the host."""

    seed: int
    workers: range
    """Those of this rank, one for each of its devices."""
    all_workers: int
    batch: int
    """The number of batch rows of each worker."""
    patch_length: int
    packed_steps: int
    """The size of the arrays that `pack` gives, in time steps."""
    updates: int
    """The number of updates in an epoch, which is the same for every worker."""
    updates_a_pass: float
    """The number of updates that hold as many time steps as the shots do."""
    filled: float
    """The share of the patches' time steps that are not masked."""
    shots_a_patch: int = 1
    """The most whole shots that one batch row holds in a patch, for the ranking loss."""

    @property
    def share(self) -> float:
        """This rank's share of all the training shots' time steps."""
        return self.steps(self.workers) / self.steps(range(self.all_workers))

    @property
    def shape(self) -> list[int]:
        """The numbers that must be as they were for a stored `Cursor` to hold."""
        return [len(self.workers), self.batch, self.updates]

    def loss_weight(self, all_ranks: bool) -> float:
        """Give one over the mean number of time steps in an update, of this rank or of all."""
        workers = range(self.all_workers) if all_ranks else self.workers
        return self.updates_a_pass / max(self.steps(workers), 1)

    @abstractmethod
    def steps(self, workers: range) -> int:
        """Count the time steps that these workers train on."""

    @abstractmethod
    def pack(self, worker: int, inputs: ShotInputs, dtype: DTypeLike) -> PackedShots:
        """Read the shots that a worker needs, into arrays of the same size for every worker."""

    @abstractmethod
    def choose(self, epoch: int, first: int, count: int) -> list[Choice]:
        """Choose `count` of an epoch's patches from the `first` on, for each of `workers`."""

    @abstractmethod
    def initial_cursor(self, init_state: Callable[[int], State]) -> Cursor:
        """`init_state` makes the network's fresh state for a number of sequences."""

    @abstractmethod
    def draw(self, batch: BatchIndices, cursor: Cursor) -> Patch:
        """Give the patch at the cursor."""

    @abstractmethod
    def advance(self, batch: BatchIndices, cursor: Cursor, recurrent: State) -> Cursor:
        """Move past the patch that was drawn, at whose end the network's state was `recurrent`."""


def read_patch(
    batch: BatchIndices, number: jax.Array | np.int32, recurrent: State, fresh: Any
) -> Patch:
    """Gather the epoch's patch of this number. Rows that are `fresh` ignore their state."""
    indices = jnp.transpose(batch.indices[:, number % batch.indices.shape[1]])
    inputs, lead, first, shot = jax.tree.map(lambda x: x[jnp.maximum(indices, 0)], batch.shots)
    reset = first | (jnp.reshape(fresh, (1, -1)) & (jnp.arange(len(indices)) == 0)[:, None])
    key = jax.random.fold_in(jax.random.key(batch.seed), number)
    return Patch(inputs, lead, first, shot, indices >= 0, reset, recurrent, key)
