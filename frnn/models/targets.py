"""What a network's output is trained to mean, as functions of the lead: seconds to the disruption.

The lead is infinite throughout a clean shot. Under every target, higher means more dangerous.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from frnn.evaluate.alarms import TIME_TOLERANCE
from frnn.models.settings import TargetSettings

UNKNOWN_CAUSE = -1

_USUAL_HORIZONS = (0.25, 0.5, 2.0)

# Of u, the lead as a share of the warning time and at most 1. The offsets keep them of order one.
_REGRESSIONS = {
    "ttd": lambda u: -jnp.log10(u + 0.01),
    "ttdinv": lambda u: 0.25 / (u + 0.1),
    "ttdlinear": lambda u: 1 - u,
}


class Truth(NamedTuple):
    """Of a patch; each (time, batch)."""

    lead: jax.Array
    first: jax.Array
    weight: jax.Array
    """Of each step's shot; zero where masked."""
    cause: jax.Array
    """int32, counting in `Objective.causes`, or UNKNOWN_CAUSE."""


@dataclass(frozen=True)
class Objective:
    """A network's outputs are those of the target, then one for each cause."""

    target: TargetSettings
    causes: tuple[str, ...] = ()

    @property
    def warning(self) -> float:
        assert self.target.warning is not None, "a resolved configuration has a warning time"
        return self.target.warning

    @property
    def horizons(self) -> tuple[float, ...]:
        """The leads, in rising order, that the target tells apart."""
        if self.target.type != "hazard":
            return (self.warning,)
        others = self.target.horizons or [share * self.warning for share in _USUAL_HORIZONS]
        return tuple(sorted({self.warning, *others}))

    @property
    def outputs(self) -> int:
        return len(self.horizons) + len(self.causes)

    @property
    def is_probability(self) -> bool:
        """Whether a score is the chance of a disruption within the warning time."""
        return self.target.type in ("binary", "hazard")

    def danger(self, outputs: jax.Array) -> jax.Array:
        """The score before it is squashed to a probability, or nearly so under the hazard."""
        return jax.nn.logsumexp(outputs[..., : self.horizons.index(self.warning) + 1], axis=-1)

    def readings(self, outputs: jax.Array) -> jax.Array:
        """Outputs as they are shown and averaged: one for each horizon, then for each cause."""
        risk, causes = jnp.split(outputs, [len(self.horizons)], axis=-1)
        if self.is_probability:
            risk = -jnp.expm1(-jnp.cumsum(jax.nn.softplus(risk), axis=-1))
        return jnp.concatenate([risk, jax.nn.softmax(causes) if self.causes else causes], axis=-1)

    def loss(self, outputs: jax.Array, truth: Truth) -> jax.Array:
        """Summed over the steps of outputs (time, batch, outputs)."""
        risk, causes = jnp.split(outputs, [len(self.horizons)], axis=-1)
        positive = truth.lead < self.warning - TIME_TOLERANCE
        losses = self._step_losses(risk, positive, truth)
        losses *= jnp.where(positive, self.target.positive_weight, 1.0)
        if self.causes:
            named = jax.nn.one_hot(truth.cause, len(self.causes))  # all zero where unknown
            surprise = -jnp.sum(named * jax.nn.log_softmax(causes), axis=-1)
            losses += self.target.cause_weight * positive * surprise
        counted = (truth.weight > 0) & (truth.lead >= self.target.ignore_last - TIME_TOLERANCE)
        return jnp.sum(truth.weight * losses, where=counted)

    def _step_losses(self, risk: jax.Array, positive: jax.Array, truth: Truth) -> jax.Array:
        kind, output = self.target.type, risk[..., 0]
        if kind in _REGRESSIONS:
            return (output - _REGRESSIONS[kind](jnp.clip(truth.lead / self.warning, 0, 1))) ** 2
        if self.is_probability:
            return _hazard_losses(risk, truth.lead, self.horizons)
        hinge = jax.nn.relu(1 - jnp.where(positive, output, -output))
        return hinge * _peak_shares(output, truth) if kind == "maxhinge" else hinge


def _pieces(first: jax.Array) -> jax.Array:
    """Numbers, under `first.size`, that tell apart the shots of a patch (time, batch)."""
    length, batch = first.shape
    return jnp.cumsum(first.at[0].set(False), axis=0) + length * jnp.arange(batch)[None]


def _hazard_losses(logits: jax.Array, lead: jax.Array, horizons: tuple[float, ...]) -> jax.Array:
    """Output k is the log-odds of disrupting by horizon k, having lasted to the one before.

    With a single horizon this is plain cross-entropy.
    """
    ends = jnp.array([-jnp.inf, *horizons])[None, None] - TIME_TOLERANCE
    at_risk, happens = lead[..., None] >= ends[..., :-1], lead[..., None] < ends[..., 1:]
    return jnp.sum(at_risk * jax.nn.softplus(jnp.where(happens, -logits, logits)), axis=-1)


def _peak_shares(output: jax.Array, truth: Truth) -> jax.Array:
    """Put the weight of all of a shot's steps in the patch on its highest one."""
    piece, live = _pieces(truth.first), truth.weight > 0
    output = jnp.where(live, jax.lax.stop_gradient(output), -jnp.inf)
    highest = live & (output == jnp.full(piece.size, -jnp.inf).at[piece].max(output)[piece])
    steps, peaks = (jnp.zeros(piece.size).at[piece].add(marks)[piece] for marks in (live, highest))
    return highest * steps / jnp.maximum(peaks, 1)
