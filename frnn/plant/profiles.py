"""Electron temperature and density over the normalised radius rho, shaped by the state.

The shapes are prescribed, not solved for. Each instability leaves its own mark: a flat spot at the
island, a cold edge, a hollow core, a steep barrier.
"""

import jax.numpy as jnp
from jax import Array
from jax.nn import sigmoid

from frnn.plant.equilibrium import resonant_radius, temperature
from frnn.plant.parameters import Parameters
from frnn.plant.state import State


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
