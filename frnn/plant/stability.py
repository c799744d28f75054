"""The 2/1 tearing mode, and the four limits at which the plasma disrupts.

Crossing an operating limit does not disrupt the plasma. It starts an instability, which takes time
to grow and dies away if the plasma gets back inside in time: that is a near miss.
"""

import jax.numpy as jnp
from jax import Array

from frnn.plant.equilibrium import (
    core_radiation,
    greenwald_density,
    input_power,
    normalised_beta,
    resonant_radius,
)
from frnn.plant.machines import Parameters
from frnn.plant.state import State

CAUSES = ("", "density limit", "locked mode", "beta limit", "impurity radiation")
"""Indexed by `State.cause`."""
THRESHOLD_WIDTH = 0.04
"""A narrower island does not flatten the pressure, so loses little bootstrap current."""
WALL_ROTATION = 0.06
"""The rotation below which the mode's field penetrates the wall."""


def proximity(params: Parameters, state: State) -> Array:
    """The growth (4,) of each instability, in the order of CAUSES[1:]. The plasma disrupts at 1.

    The cold edge must reach the q = 2 surface, and a locked island must span most of the way from
    there to the edge, so both have less room at low q95.
    """
    room = 1 - resonant_radius(params, state)
    locked_width = state.island * locking(state)
    return jnp.stack(
        [state.cold_edge / room, locked_width / (0.6 * room), state.kink, state.cold_core], axis=-1
    )


def disruption_cause(params: Parameters, state: State) -> Array:
    reached = proximity(params, state)
    return jnp.where(reached.max() >= 1, reached.argmax() + 1, 0)


def locking(state: State) -> Array:
    """How locked the mode is: near 0 while it rotates and the wall screens it, near 1 at rest."""
    return WALL_ROTATION**2 / (WALL_ROTATION**2 + state.rotation**2)


def next_island(params: Parameters, state: State, dt: float) -> Array:
    """Advance the island's width by the modified Rutherford equation.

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
    rate = dt / (0.02 * params.machine.resistive_time)
    return (state.rotation + rate * free) / (1 + rate * (1 + braking))


def next_cold_edge(params: Parameters, state: State, dt: float) -> Array:
    """Above about the Greenwald density the edge cools, and then radiates even more."""
    machine = params.machine
    heated = 0.9 + 0.2 * state.heating / machine.max_heating
    limit = params.density_limit * heated * greenwald_density(machine, state.current)
    excess = state.density / limit * (1 + 0.8 * state.cold_edge) - 1
    rate = 1.5 * jnp.maximum(excess, 0) - state.cold_edge
    return state.cold_edge + dt * rate / machine.cooling_time


def next_cold_core(params: Parameters, state: State, dt: float) -> Array:
    """The core turns hollow when it radiates most of the power put in.

    If it radiates more than the input power, it also drains the stored energy, ever faster.
    """
    radiated, heating = core_radiation(params, state), input_power(params, state)
    hollowing = 0.8 * jnp.maximum(radiated / heating - 0.7, 0) - state.cold_core
    drain = 0.25 * jnp.maximum(radiated - heating, 0) / state.energy
    return state.cold_core + dt * (hollowing / params.machine.cooling_time + drain)


def next_kink(params: Parameters, state: State, dt: float) -> Array:
    """A resistive wall mode: it amplifies the error field near the beta limit, and grows above."""
    excess = normalised_beta(params, state) / (params.beta_limit * state.inductance) - 1
    rate = excess * state.kink + params.error_field
    return state.kink + dt * rate / params.machine.wall_time
