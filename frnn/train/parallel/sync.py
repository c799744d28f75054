"""What the training loop asks of a way of synchronising, and the answer for one rank alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from frnn.config import ParallelSettings
from frnn.hardware.devices import Devices, first_replica
from frnn.hardware.world import World
from frnn.primitives.stopwatch import Stopwatch

_MOST_STEPS_UNHEARD = 8


class Verdict(IntEnum):
    GO_ON = 0
    PAUSE = 1
    EPOCH_OVER = 2


@dataclass(frozen=True)
class Terms:
    """On which a rank takes part."""

    settings: ParallelSettings
    world: World
    devices: Devices
    patches: int
    """Steps in an epoch, for each rank."""
    share: float
    """This rank's, of all training data."""
    clock: Stopwatch

    @property
    def every(self) -> int:
        every = self.settings.every
        return self.patches if every == "epoch" else min(every, self.patches)


class Sync:
    """Ranks that take every step together. Weights come and go with a leading device axis.

    An epoch is trained in stretches, each from `begin` until `after_step` gives another verdict
    than to go on. All ranks then get the same one, and may meet in collectives of their own.
    """

    shares_gradients = False
    """Across ranks, and with them the optimiser's moments and the loss scale."""

    def __init__(self, terms: Terms, weights: Any) -> None:
        """`weights`, without the device axis, are those that all ranks start from."""
        self.terms = terms
        self.group = terms.devices
        """The devices that share gradients with this rank's."""
        self.done: float = 0
        """Steps of the epoch."""

    def begin(self) -> None:
        pass

    def after_step(self, weights: Any, pause: bool) -> tuple[Any, Verdict]:
        """The weights to go on from. If any rank keeps asking to `pause`, all soon do."""
        self.done += 1
        if self.done >= self.terms.patches:
            return weights, Verdict.EPOCH_OVER
        if self.done % min(self.terms.every, _MOST_STEPS_UNHEARD):
            return weights, Verdict.GO_ON
        with self.terms.clock("synchronisation"):
            return weights, Verdict(self.terms.world.any(pause))

    def agreed(self, weights: Any) -> Any:
        """Between stretches: the weights that all ranks last had in common, as NumPy arrays."""
        return first_replica(weights)

    def departure(self, weights: Any) -> dict[str, np.ndarray]:
        """Between stretches: all that sets this rank's weights apart from the agreed ones."""
        return {}

    def restore(self, weights: Any, departure: Mapping[str, np.ndarray]) -> Any:
        """From the agreed weights back to this rank's own."""
        return weights


class Flat:
    """`ravel` and `unravel` are for use in a function that runs on a device."""

    def __init__(self, like: Any) -> None:
        self._leaves, self._structure = jax.tree.flatten(jax.eval_shape(lambda: like))
        self._ends = np.cumsum([leaf.size for leaf in self._leaves]).tolist()

    @staticmethod
    def ravel(weights: Any) -> jax.Array:
        return ravel_pytree(weights)[0]

    @staticmethod
    def ravel_on_host(weights: Any) -> np.ndarray:
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(weights)])

    def unravel(self, vector: jax.Array | np.ndarray) -> Any:
        parts = [
            vector[end - leaf.size : end].reshape(leaf.shape)
            for leaf, end in zip(self._leaves, self._ends, strict=True)
        ]
        return jax.tree.unflatten(self._structure, parts)
