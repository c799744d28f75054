"""The 2/1 tearing mode: an island grows, drags on the wall, slows and locks."""

import jax.numpy as jnp
from jax import Array

from frnn.plant.equilibrium import normalised_beta
from frnn.plant.parameters import Parameters
from frnn.plant.state import State

THRESHOLD_WIDTH = 0.04
"""A narrower island does not flatten the pressure, so loses little bootstrap current."""
WALL_ROTATION = 0.06
"""The rotation below which the mode's field soaks through the wall."""


def locking(state: State) -> Array:
    """Near 0 while the wall screens a rotating mode, near 1 once it stands still."""
    return WALL_ROTATION**2 / (WALL_ROTATION**2 + state.rotation**2)


def next_island(params: Parameters, state: State, dt: float) -> Array:
    """The modified Rutherford equation.

    The plasma is metastable: it heals a small island, but a sawtooth can seed one wide enough for
    the lost bootstrap current to take over. A peaked current or a hollow core needs no seed.
    """
    width = state.island
    distortion = 2 * jnp.maximum(state.inductance - 1.1, 0) + state.cold_core
    classical = distortion - params.tearing_stability - 2 * width
    bootstrap = 0.1 * normalised_beta(params, state) * width / (width**2 + THRESHOLD_WIDTH**2)
    unscreened = 1.1 * locking(state)
    seed = 2 * jnp.tanh(state.upsets.sawtooth)
    drive = classical + bootstrap + unscreened + seed
    return jnp.maximum(width + dt * drive / params.machine.resistive_time, 0)


def next_rotation(params: Parameters, state: State, dt: float) -> Array:
    """Viscosity pulls the island along with the beam-driven plasma; eddy currents brake it.

    The braking grows as the mode slows, so below half its free speed no balance is left and it
    locks. That is abrupt, hence the implicit step.
    """
    free = 0.7 + 0.3 * state.heating / params.machine.max_heating
    torque = (state.island / params.locking_width) ** 4 / 4
    braking = torque / (state.rotation**2 + WALL_ROTATION**2)
    pace = dt / (0.02 * params.machine.resistive_time)
    return (state.rotation + pace * free) / (1 + pace * (1 + braking))
