"""What a network's output is trained to mean, as functions of the lead: seconds to the disruption.

The lead is infinite throughout a clean shot.
"""

import jax
import jax.numpy as jnp

from frnn.models.settings import TargetSettings

# Leads are differences of times, so one that is meant to equal the warning misses it by rounding.
_ROUNDING = 1e-6


def step_losses(output: jax.Array, lead: jax.Array, target: TargetSettings) -> jax.Array:
    """The loss of each step, in the shape of `output`."""
    assert target.warning is not None, "a resolved configuration has a warning time"
    positive = lead < target.warning - _ROUNDING
    margin = jnp.where(positive, output, -output)
    loss = jax.nn.relu(1 - margin) if target.type == "hinge" else jax.nn.softplus(-margin)
    return jnp.where(positive, target.positive_weight, 1.0) * loss


def to_score(output: jax.Array, target: TargetSettings) -> jax.Array:
    """A probability under the binary target, the signed margin under the hinge."""
    return jax.nn.sigmoid(output) if target.type == "binary" else output
