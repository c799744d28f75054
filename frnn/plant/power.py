"""The power balance: what heats the plasma and how it loses that heat. Powers are in W."""

import jax.numpy as jnp
from jax import Array
from scipy.constants import pi

from frnn.plant.equilibrium import resonant_radius, temperature
from frnn.plant.machines import Parameters
from frnn.plant.state import State

POWER_DEGRADATION = 0.69
"""Confinement time falls as the loss power to this exponent."""
RESISTIVITY = 8e-8
"""Ohm m at 1 keV: Spitzer's, about tripled by impurities and trapped electrons."""
BREMSSTRAHLUNG = 5.35e3
"""W m^-3 from hydrogen at 1e20 m^-3 and 1 keV."""
COOLING_RATE = 2e9
"""W m^-3 with electrons and impurity each at 1e20 m^-3: 2e-31 W m^3, of the order of tungsten's."""


def confinement_time(params: Parameters, current: Array, density: Array, loss: Array) -> Array:
    """The IPB98(y,2) scaling for deuterium, in seconds."""
    machine = params.machine
    return (
        0.0562
        * (current / 1e6) ** 0.93
        * params.field**0.15
        * (loss / 1e6) ** -POWER_DEGRADATION
        * (10 * density) ** 0.41
        * 2.0**0.19
        * machine.major_radius**1.97
        * (machine.minor_radius / machine.major_radius) ** 0.58
        * machine.elongation**0.78
    )


def confinement_quality(params: Parameters, state: State) -> Array:
    """Confinement over the scaling. An island shorts out a belt of plasma (Chang and Callen)."""
    belt = 4 * resonant_radius(params, state) ** 3 * state.island
    intact = jnp.maximum(1 - belt - 0.5 * state.cold_edge - 0.2 * state.kink, 0.3)
    return params.h_factor * intact * (1 + state.upsets.barrier + state.upsets.heat_turbulence)


def transport_loss(params: Parameters, state: State) -> Array:
    """The power P that solves W = P tau(P), so that loss follows the energy, not the heating."""
    megawatt = jnp.asarray(1e6)
    tau = confinement_time(params, state.current, state.density, megawatt)
    held_by_a_megawatt = megawatt * tau * confinement_quality(params, state)
    return megawatt * (state.energy / held_by_a_megawatt) ** (1 / (1 - POWER_DEGRADATION))


def input_power(params: Parameters, state: State) -> Array:
    """Auxiliary and ohmic heating. The current keeps to a channel of at least 1 keV."""
    machine = params.machine
    kev = jnp.maximum(temperature(machine, state) / 1e3, 1)
    resistivity = RESISTIVITY * kev**-1.5
    resistance = resistivity * 2 * pi * machine.major_radius / machine.cross_section
    return state.heating + resistance * state.current**2


def core_radiation(params: Parameters, state: State) -> Array:
    """Bremsstrahlung, and impurity lines, which brighten as the core cools."""
    kev = temperature(params.machine, state) / 1e3
    continuum = BREMSSTRAHLUNG * state.density * jnp.sqrt(kev)
    lines = COOLING_RATE * state.impurity * (1 + state.cold_core)
    return (continuum + lines) * state.density * params.machine.volume


def radiated_power(params: Parameters, state: State) -> Array:
    """The core's, and the share of the heating that a cold edge radiates on its way out."""
    return core_radiation(params, state) + 2 * state.cold_edge * input_power(params, state)


def net_power(params: Parameters, state: State) -> Array:
    """The rate of change of the stored energy."""
    losses = radiated_power(params, state) + transport_loss(params, state)
    return input_power(params, state) - losses
