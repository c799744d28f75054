"""A loss on whole shots that does what the two areas measure: it ranks their peaks.

For every pair of a disruptive and a clean shot in a patch, the disruptive one should peak higher
within the warning window, and should not have peaked higher before it. The first term is a smooth
1 - auc; with the second, a smooth 1 - strict_auc.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from frnn.evaluate import AlarmSettings
from frnn.evaluate.alarms import TIME_TOLERANCE
from frnn.models.settings import TargetSettings
from frnn.models.targets import Truth

_NO_STEP = -1e4


@dataclass(frozen=True)
class Ranking:
    target: TargetSettings
    alarm: AlarmSettings
    slots: int
    """The most shots that one lane holds in a patch. None of them reaches beyond it."""

    def loss(self, output: jax.Array, truth: Truth) -> jax.Array:
        """Of output (time, batch), scaled as a sum over steps so that it adds to those losses."""
        slot = jnp.cumsum(truth.first & (truth.weight > 0), axis=0) - 1
        of_shot = jax.nn.one_hot(slot, self.slots, dtype=bool) & (truth.weight > 0)[..., None]

        def peaks(steps: jax.Array) -> tuple[jax.Array, jax.Array]:
            """Each shot's soft peak over these steps, and its weight: zero if it has none.

            As the log of a mean rather than of a sum, it does not grow with the shot's length.
            """
            within = of_shot & steps[..., None]
            total = jax.nn.logsumexp(jnp.where(within, output[..., None], _NO_STEP), axis=0)
            peak = total - jnp.log(jnp.maximum(within.sum(axis=0), 1))
            return peak.ravel(), jnp.max(within * truth.weight[..., None], axis=0).ravel()

        clean = jnp.isinf(truth.lead)
        early = ~clean & (truth.lead >= self.alarm.max_warning - TIME_TOLERANCE)
        timely = ~clean & ~early & (truth.lead >= self.alarm.min_warning - TIME_TOLERANCE)
        false_alarms, warnings = peaks(clean), peaks(timely)
        total = _misordered(false_alarms, warnings)
        total += self.target.early_weight * _misordered(peaks(early), false_alarms)
        pairs = jnp.maximum(false_alarms[1].sum() * warnings[1].sum(), 1)
        return self.target.ranking_weight * total / pairs * jnp.sum(truth.weight > 0)


def _misordered(low: tuple[jax.Array, jax.Array], high: tuple[jax.Array, jax.Array]) -> jax.Array:
    """How far, summed over pairs, the peaks that should be low are from lying under the high."""
    (lows, low_weights), (highs, high_weights) = low, high
    weights = low_weights[:, None] * high_weights[None]
    return jnp.sum(weights * jax.nn.softplus(lows[:, None] - highs[None]))
