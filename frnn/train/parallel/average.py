"""MPI parameter averaging: ranks step on their own, then meet at their weighted mean."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from frnn.hardware.devices import first_replica, replicate, spread
from frnn.train.parallel.sync import Flat, Sync, Terms, Verdict

_LARGEST_HALF_SUM = 2.0**15


class Average(Sync):
    """Averages what changed since the last meeting rather than the weights themselves.

    The two are equal but for rounding: shares never sum to exactly one, and over many steps that
    would rescale the weights. Changes also survive half precision, where weights would not.

    With `overlap`, a change is averaged one meeting late, while the devices work on the next step;
    until then its rank alone has the use of it.
    """

    def __init__(self, terms: Terms, weights: Any) -> None:
        super().__init__(terms, weights)
        self._flat = flat = Flat(weights)
        self._common = replicate(flat.ravel_on_host(weights), self.group)
        self._unsent: jax.Array | None = None
        self._apart = False

        def arrive(common: jax.Array, mean: jax.Array) -> tuple[jax.Array, Any]:
            return common + mean, flat.unravel(common + mean)

        def arrive_late(
            common: jax.Array, mean: jax.Array, sent: jax.Array, weights: Any
        ) -> tuple[jax.Array, jax.Array, Any]:
            unsent = flat.ravel(weights) - common - sent
            return common + mean, unsent, flat.unravel(common + mean + unsent)

        self._change = spread(lambda weights, common: flat.ravel(weights) - common, self.group)
        self._arrive, self._arrive_late = (spread(f, self.group) for f in (arrive, arrive_late))

    def after_step(self, weights: Any, pause: bool) -> tuple[Any, Verdict]:
        step, terms = self.done + 1, self.terms
        meeting, last = step % terms.every == 0, step == terms.patches
        self._apart = not last and (terms.settings.overlap or not meeting)
        if not self._apart:
            mean = self._mean(self._change(weights, self._common))
            (self._common, weights), self._unsent = self._arrive(self._common, mean), None
        elif meeting and self._unsent is None:
            self._unsent = self._change(weights, self._common)
        elif meeting:
            late = self._common, self._mean(self._unsent), self._unsent, weights
            self._common, self._unsent, weights = self._arrive_late(*late)
        return super().after_step(weights, pause)

    def agreed(self, weights: Any) -> Any:
        return self._flat.unravel(first_replica(self._common))

    def departure(self, weights: Any) -> dict[str, np.ndarray]:
        own = {"weights": self._flat.ravel_on_host(first_replica(weights))} if self._apart else {}
        return own if self._unsent is None else own | {"unsent": first_replica(self._unsent)}

    def restore(self, weights: Any, departure: Mapping[str, np.ndarray]) -> Any:
        self._apart = "weights" in departure
        if "unsent" in departure:
            self._unsent = replicate(departure["unsent"], self.group)
        if self._apart:
            return replicate(self._flat.unravel(departure["weights"]), self.group)
        return weights

    def _mean(self, change: Any) -> jax.Array:
        world, share = self.terms.world, self.terms.share
        change.block_until_ready()  # that wait is for the step, and not charged to the meeting
        with self.terms.clock("synchronisation"):
            own = first_replica(change)
            if self.terms.settings.messages == "fp16":
                # Scaled to the top of its range, so that a small share does not underflow.
                peak = world.max(float(np.abs(own).max()))
                scale = 2.0 ** min(-math.frexp(peak)[1], 64) * _LARGEST_HALF_SUM
                total = world.sum((own * (share * scale)).astype(np.float16))
                return replicate(total.astype(np.float32) / scale, self.group)
            return replicate(world.sum(own * share), self.group)
