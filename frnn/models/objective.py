"""The losses that train a network: its target's, the cause head's and the ranking loss."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from frnn.evaluate import AlarmSettings
from frnn.evaluate.alarms import TIME_TOLERANCE
from frnn.models.settings import TargetSettings
from frnn.models.targets import TARGETS, Target, Truth

_NO_STEP = -1e4


@dataclass(frozen=True)
class Objective:
    """A network has one output for each horizon of its target, then one for each cause."""

    target: TargetSettings
    causes: tuple[str, ...] = ()

    @property
    def variant(self) -> Target:
        return TARGETS[self.target.type](self.target)

    @property
    def warning(self) -> float:
        return self.variant.warning

    @property
    def horizons(self) -> tuple[float, ...]:
        return self.variant.horizons

    @property
    def outputs(self) -> int:
        return len(self.horizons) + len(self.causes)

    def danger(self, outputs: jax.Array) -> jax.Array:
        """The score before it is squashed to a probability; under the hazard, nearly that."""
        return jax.nn.logsumexp(outputs[..., : self.horizons.index(self.warning) + 1], axis=-1)

    def readings(self, outputs: jax.Array) -> jax.Array:
        """The score at each horizon, then each cause's probability. An ensemble averages these."""
        risk, causes = jnp.split(outputs, [len(self.horizons)], axis=-1)
        probabilities = jax.nn.softmax(causes) if self.causes else causes
        return jnp.concatenate([self.variant.scores(risk), probabilities], axis=-1)

    def loss(self, outputs: jax.Array, truth: Truth) -> jax.Array:
        """The weighted sum over the time steps of outputs (time, batch, outputs)."""
        risk, causes = jnp.split(outputs, [len(self.horizons)], axis=-1)
        positive = truth.lead < self.warning - TIME_TOLERANCE
        losses = self.variant.losses(risk, positive, truth)
        losses *= jnp.where(positive, self.target.positive_weight, 1.0)
        if self.causes:
            named = jax.nn.one_hot(truth.cause, len(self.causes))  # all zero where unknown
            cross_entropy = -jnp.sum(named * jax.nn.log_softmax(causes), axis=-1)
            losses += self.target.cause_weight * positive * cross_entropy
        counted = (truth.weight > 0) & (truth.lead >= self.target.ignore_last - TIME_TOLERANCE)
        return jnp.sum(truth.weight * losses, where=counted)


@dataclass(frozen=True)
class Ranking:
    """A loss on whole shots that ranks their peaks, as the two areas do.

    For every pair of a disruptive and a clean shot in a patch, the disruptive one should peak
    higher within the warning window, and should not have peaked higher before it. The first term
    is a smooth 1 - auc; with the second, it is a smooth 1 - strict_auc.
    """

    target: TargetSettings
    alarm: AlarmSettings
    slots: int
    """The most shots that one batch row holds in a patch. No shot reaches beyond its patch."""

    def loss(self, output: jax.Array, truth: Truth) -> jax.Array:
        """For output (time, batch). It is scaled as a sum over time steps, like the other loss."""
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
    """The logistic loss, summed over pairs, of the peaks in `low` lying under those in `high`."""
    (lows, low_weights), (highs, high_weights) = low, high
    weights = low_weights[:, None] * high_weights[None]
    return jnp.sum(weights * jax.nn.softplus(lows[:, None] - highs[None]))
