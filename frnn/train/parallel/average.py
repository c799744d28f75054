"""MPI parameter averaging: ranks take updates on their own, and then their weighted mean."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from frnn.hardware.devices import first_replica, replicate, spread
from frnn.train.parallel.sync import Status, Sync, SyncSpec, ravel

_LARGEST_HALF_SUM = 2.0**15


class Average(Sync):
    """Averages what changed since the last average, rather than the weights themselves.

    The two are equal but for rounding: shares never sum to exactly one, and over many updates that
    would rescale the weights. Changes also survive half precision, where weights would not.

    With `overlap`, a change is averaged one message late, while the devices take the next update.
    Until then its rank alone has the use of it.
    """

    def __init__(self, spec: SyncSpec, weights: Any) -> None:
        super().__init__(spec, weights)
        vector, unravel = ravel_pytree(weights)
        self._common = replicate(np.asarray(vector), self.group)
        self._ravel, self._unravel = spread(ravel, self.group), spread(unravel, self.group)
        self._unsent: jax.Array | None = None
        self._apart = False  # whether this rank's weights differ from the common ones

        def apply(common: jax.Array, mean: jax.Array) -> tuple[jax.Array, Any]:
            return common + mean, unravel(common + mean)

        def apply_late(
            common: jax.Array, mean: jax.Array, sent: jax.Array, weights: Any
        ) -> tuple[jax.Array, jax.Array, Any]:
            unsent = ravel(weights) - common - sent
            return common + mean, unsent, unravel(common + mean + unsent)

        self._change = spread(lambda weights, common: ravel(weights) - common, self.group)
        self._apply, self._apply_late = (spread(f, self.group) for f in (apply, apply_late))

    def after_update(self, weights: Any, done: float, pause: bool) -> tuple[Any, float, Status]:
        spec = self.spec
        due, last = (done + 1) % spec.every == 0, done + 1 == spec.updates
        self._apart = not last and (spec.settings.overlap or not due)
        if not self._apart:
            mean = self._mean(self._change(weights, self._common))
            self._common, weights = self._apply(self._common, mean)
            self._unsent = None
        elif due and self._unsent is None:
            self._unsent = self._change(weights, self._common)
        elif due:
            self._common, self._unsent, weights = self._apply_late(
                self._common, self._mean(self._unsent), self._unsent, weights
            )
        return super().after_update(weights, done, pause)

    def common_weights(self, weights: Any) -> Any:
        return first_replica(self._unravel(self._common))

    def local_state(self, weights: Any) -> dict[str, np.ndarray]:
        own = {"weights": first_replica(self._ravel(weights))} if self._apart else {}
        return own if self._unsent is None else own | {"unsent": first_replica(self._unsent)}

    def restore(self, weights: Any, local: Mapping[str, np.ndarray]) -> Any:
        self._apart = "weights" in local
        if "unsent" in local:
            self._unsent = replicate(local["unsent"], self.group)
        return self._unravel(replicate(local["weights"], self.group)) if self._apart else weights

    def _mean(self, change: Any) -> jax.Array:
        world, share = self.spec.world, self.spec.share
        change.block_until_ready()  # that wait is for the step, and not charged to synchronisation
        with self.spec.clock("synchronisation"):
            own = first_replica(change)
            if self.spec.settings.messages == "fp16":
                # Scaled to the top of its range, so that a small share does not underflow.
                peak = world.max(float(np.abs(own).max()))
                scale = 2.0 ** min(-math.frexp(peak)[1], 64) * _LARGEST_HALF_SUM
                total = world.sum((own * (share * scale)).astype(np.float16))
                return replicate(total.astype(np.float32) / scale, self.group)
            return replicate(world.sum(own * share), self.group)
