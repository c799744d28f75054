"""Chance: the only way in which randomness enters a running plasma.

An upset does not know whether it will disrupt the shot. That depends on its size and on how much
margin the plasma has when it strikes.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from frnn.plant.state import Upsets


class Strikes(NamedTuple):
    """A Poisson process whose sizes follow a generalised Pareto law: most small, a few huge."""

    rate: float
    """Events a second, in a plasma at working pressure."""
    size: float
    """Typical size, in the units of its field of `Upsets`."""
    lifetime: float
    """Seconds in which an event fades by a factor of e."""
    tail: float = 0.05
    """Near 0 the sizes are exponential; near 1 the rare ones dwarf the rest."""


OUTGASSING = Strikes(rate=0.3, size=0.6, lifetime=0.4)
FLAKE = Strikes(rate=0.24, size=3.0, lifetime=0.2, tail=0.8)
SAWTOOTH = Strikes(rate=0.25, size=1.5, lifetime=0.03)
BARRIER = Strikes(rate=0.35, size=0.85, lifetime=0.5)

LARGEST = 60
"""No event exceeds its typical size by more than this factor."""
TURBULENCE = 0.03
"""Standard deviation of the relative wander of confinement."""
TURBULENCE_TIME = 0.05


def next_upsets(upsets: Upsets, beta: Array, key: Array, dt: float) -> Upsets:
    """Upsets come with pressure (normalised beta), so are rare at the two ends of a shot."""
    dice = jax.random.uniform(key, (len(upsets),), minval=1e-9)
    exposure = dt * jnp.clip(beta - 0.5, 1e-6, 1)
    return Upsets(
        outgassing=_strike(upsets.outgassing, OUTGASSING, exposure, dice[0], dt),
        flake=_strike(upsets.flake, FLAKE, exposure, dice[1], dt),
        sawtooth=_strike(upsets.sawtooth, SAWTOOTH, exposure, dice[2], dt),
        barrier=_strike(upsets.barrier, BARRIER, exposure, dice[3], dt),
        heat_turbulence=_wander(upsets.heat_turbulence, dice[4], dt),
        particle_turbulence=_wander(upsets.particle_turbulence, dice[5], dt),
    )


def _strike(level: Array, strikes: Strikes, exposure: Array, die: Array, dt: float) -> Array:
    """A die below the chance is a strike, and how far below gives its size."""
    rarity = jnp.maximum(strikes.rate * exposure / die, 1)
    factor = jnp.minimum((rarity**strikes.tail - 1) / strikes.tail, LARGEST)
    return level * jnp.exp(-dt / strikes.lifetime) + factor * strikes.size


def _wander(level: Array, die: Array, dt: float) -> Array:
    """An Ornstein-Uhlenbeck step, whose spread does not depend on dt."""
    memory = jnp.exp(-dt / TURBULENCE_TIME)
    unit_kick = jnp.sqrt(12.0) * (die - 0.5)
    return memory * level + TURBULENCE * jnp.sqrt(1 - memory**2) * unit_kick
