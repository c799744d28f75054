"""MPI parameter averaging: ranks step on their own, then meet at their weighted mean."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.flatten_util import ravel_pytree

from frnn.parallel.devices import AXIS, first_replica, replicate
from frnn.parallel.world import World


class Averager:
    """Averages what changed since the last meeting rather than the weights themselves.

    The two are equal but for rounding: shares never sum to exactly one, and over many steps that
    would rescale the weights.
    """

    def __init__(
        self, world: World, devices: Sequence[jax.Device], weights: Any, share: float
    ) -> None:
        """`weights` are those that all ranks start from; `share` is this rank's of the data."""
        self._world, self._devices, self._share = world, devices, share
        flat, unflatten = ravel_pytree(weights)
        self._met_at = jax.device_get(flat)
        self._flatten = jax.pmap(lambda tree: ravel_pytree(tree)[0], AXIS, devices=devices)
        self._unflatten = jax.pmap(unflatten, AXIS, devices=devices)

    def __call__(self, weights: Any) -> Any:
        """Takes and gives weights with a leading device axis. All ranks must call it together."""
        change = first_replica(self._flatten(weights)) - self._met_at
        self._met_at = self._met_at + self._world.sum(self._share * change)
        return self._unflatten(replicate(self._met_at, self._devices))
