"""The textbook figures of a tokamak plasma. SI units, but densities in 1e20 m^-3.

The shapes are prescribed, not solved for. Each instability leaves its own mark: a flat spot at the
island, a cold edge, a hollow core, a steep barrier.
"""

import jax.numpy as jnp
from jax import Array
from jax.nn import sigmoid
from scipy.constants import electron_volt, mu_0, pi

from frnn.plant.machines import Machine, Parameters
from frnn.plant.state import DENSITY_UNIT, State

SHAPING = 1.3
"""What triangularity and toroidicity add to the safety factor of an elliptical cylinder."""


def q95(params: Parameters, current: Array) -> Array:
    machine = params.machine
    cylinder = machine.minor_radius * params.field / machine.major_radius
    shape = SHAPING * (1 + machine.elongation**2) / 2
    return shape * cylinder / poloidal_field(machine, current)


def full_current(params: Parameters) -> Array:
    """The current in A at which q95 is 3."""
    return q95(params, jnp.asarray(1.0)) / 3


def poloidal_field(machine: Machine, current: Array) -> Array:
    """At the edge of a circular plasma, in T."""
    return mu_0 * current / (2 * pi * machine.minor_radius)


def resonant_radius(params: Parameters, state: State) -> Array:
    """The rho at which q = 2, where q rises from 1 on the axis as rho cubed."""
    return jnp.maximum(q95(params, state.current) - 1, 1.01) ** (-1 / 3)


def greenwald_density(machine: Machine, current: Array) -> Array:
    return (current / 1e6) / (pi * machine.minor_radius**2)


def normalised_beta(params: Parameters, state: State) -> Array:
    """Troyon's beta a B / I, in % m T / MA."""
    pressure = 2 / 3 * state.energy / params.machine.volume
    beta = 2 * mu_0 * pressure / params.field**2
    return 100 * beta * params.machine.minor_radius * params.field / (state.current / 1e6)


def temperature(machine: Machine, state: State) -> Array:
    """Mean temperature in eV, of electrons and ions alike."""
    return state.energy / (3 * DENSITY_UNIT * electron_volt * state.density * machine.volume)


def electron_density(state: State, rho: Array) -> Array:
    """(points,) in 1e20 m^-3. Gas from the wall piles up at the edge and flattens it."""
    peaking = (0.6 + 0.5 * state.cold_core) / (1 + 2 * state.upsets.outgassing)
    shape = (1 + peaking * (1 - rho**2)) * _pedestal(rho, 1.0)
    return state.density * shape / _volume_mean(shape, rho)


def electron_temperature(params: Parameters, state: State, rho: Array) -> Array:
    """(points,) in eV, scaled so that with the density it holds the stored energy."""
    offset = rho - resonant_radius(params, state)
    flattened = rho - jnp.clip(offset, -state.island / 2, state.island / 2)
    shape = 1 + 4 * state.inductance * jnp.maximum(1 - flattened**2, 0) ** 2
    shape *= 1 + state.upsets.barrier * sigmoid((0.45 - rho) / 0.04)
    shape *= 1 - 0.8 * jnp.minimum(state.cold_core, 1) * jnp.exp(-((rho / 0.4) ** 2))
    shape *= _pedestal(rho, 0.98 - state.cold_edge)
    weight = electron_density(state, rho) / state.density
    return temperature(params.machine, state) * shape / _volume_mean(weight * shape, rho)


def _pedestal(rho: Array, edge: Array | float) -> Array:
    return 0.02 + 0.98 * sigmoid((edge - rho) / 0.02)


def _volume_mean(values: Array, rho: Array) -> Array:
    return jnp.sum(values * rho) / jnp.sum(rho)
