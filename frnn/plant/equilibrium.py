"""The plasma's state, and what derives from it: q95, beta, the profiles and the power balance.

Every field is a scalar of one shot. Units are SI, except that densities are in 1e20 m^-3. The
profiles' shapes are prescribed rather than solved for, and each instability changes them in its
own way: a flat spot at the island, a cold edge, a hollow core or a steep barrier.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.nn import sigmoid
from scipy.constants import electron_volt, mu_0, pi

from frnn.plant.machines import Machine, Parameters

DENSITY_UNIT = 1e20
"""Particles are counted in these units, because the square of a density overflows float32."""
SHAPING = 1.3
"""The factor by which triangularity and toroidicity raise an elliptical cylinder's q."""
POWER_DEGRADATION = 0.69
"""Confinement time is proportional to the loss power to minus this exponent."""
RESISTIVITY = 8e-8
"""In ohm m at 1 keV: Spitzer's value, about tripled by impurities and trapped electrons."""
BREMSSTRAHLUNG = 5.35e3
"""In W m^-3, from hydrogen at 1e20 m^-3 and 1 keV."""
COOLING_RATE = 2e9
"""In W m^-3 with electrons and impurity at 1e20 m^-3. That is 2e-31 W m^3, like tungsten's."""


class Action(NamedTuple):
    """Demands on the actuators, which follow with a lag and within their limits."""

    current: Array
    """Plasma current in A."""
    gas: Array
    """Fuelling in 1e20 electrons a second."""
    heating: Array
    """Auxiliary power in W."""


class Upsets(NamedTuple):
    """Random disturbances. Each is zero in a quiet plasma, and decays after an event."""

    outgassing: Array
    """Gas from a hot spot on the wall, relative to what would sustain the Greenwald density."""
    flake: Array
    """Influx from a flake of metal, relative to what the machine's full heating would sputter."""
    sawtooth: Array
    """The size of a sawtooth crash, which seeds the island. Its effect saturates at about 1."""
    barrier: Array
    """Relative gain in confinement from an internal transport barrier."""
    heat_turbulence: Array
    """Relative fluctuation of the energy confinement."""
    particle_turbulence: Array
    """Relative fluctuation of the particle confinement."""


class State(NamedTuple):
    current: Array
    """Plasma current in A."""
    heating: Array
    """Auxiliary power delivered, in W."""
    density: Array
    """Mean electron density in 1e20 m^-3."""
    energy: Array
    """Stored thermal energy in J."""
    impurity: Array
    """Density of heavy impurity in 1e20 m^-3."""
    inductance: Array
    """Internal inductance li: how peaked the current is."""
    cold_edge: Array
    """Depth of the cold, radiating layer at the edge, as a fraction of the minor radius."""
    cold_core: Array
    """How hollow radiation has made the temperature: 0 not at all, 1 collapsed."""
    island: Array
    """Width of the 2/1 magnetic island, as a fraction of the minor radius."""
    rotation: Array
    """Rotation frequency of the island, relative to an unbraked plasma's at full heating."""
    kink: Array
    """Amplitude of the pressure-driven kink. The plasma disrupts at 1."""
    upsets: Upsets
    cause: Array
    """int32 index into CAUSES: 0 until the plasma disrupts."""

    @property
    def disrupted(self) -> Array:
        return self.cause > 0


def q95(params: Parameters, current: Array) -> Array:
    machine = params.machine
    cylinder = machine.minor_radius * params.field / machine.major_radius
    shape = SHAPING * (1 + machine.elongation**2) / 2
    return shape * cylinder / poloidal_field(machine, current)


def full_current(params: Parameters) -> Array:
    """The current in A at which q95 is 3."""
    return q95(params, jnp.asarray(1.0)) / 3


def poloidal_field(machine: Machine, current: Array) -> Array:
    """The poloidal field in T at the edge of a circular plasma."""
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
    """The density profile (points,) in 1e20 m^-3. Gas from the wall flattens it."""
    peaking = (0.6 + 0.5 * state.cold_core) / (1 + 2 * state.upsets.outgassing)
    shape = (1 + peaking * (1 - rho**2)) * _pedestal(rho, 1.0)
    return state.density * shape / _volume_mean(shape, rho)


def electron_temperature(params: Parameters, state: State, rho: Array) -> Array:
    """The temperature profile (points,) in eV, scaled to match the stored energy."""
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
    """Confinement relative to the scaling, with Chang and Callen's belt model of the island."""
    belt = 4 * resonant_radius(params, state) ** 3 * state.island
    intact = jnp.maximum(1 - belt - 0.5 * state.cold_edge - 0.2 * state.kink, 0.3)
    return params.h_factor * intact * (1 + state.upsets.barrier + state.upsets.heat_turbulence)


def transport_loss(params: Parameters, state: State) -> Array:
    """The power P that solves W = P tau(P), so that it depends on the stored energy W."""
    megawatt = jnp.asarray(1e6)
    tau = confinement_time(params, state.current, state.density, megawatt)
    energy_at_one_megawatt = megawatt * tau * confinement_quality(params, state)
    return megawatt * (state.energy / energy_at_one_megawatt) ** (1 / (1 - POWER_DEGRADATION))


def input_power(params: Parameters, state: State) -> Array:
    """Auxiliary plus ohmic power. The resistivity is that of a plasma of at least 1 keV."""
    machine = params.machine
    kev = jnp.maximum(temperature(machine, state) / 1e3, 1)
    resistivity = RESISTIVITY * kev**-1.5
    resistance = resistivity * 2 * pi * machine.major_radius / machine.cross_section
    return state.heating + resistance * state.current**2


def core_radiation(params: Parameters, state: State) -> Array:
    """Bremsstrahlung plus impurity line radiation, which grows as the core cools."""
    kev = temperature(params.machine, state) / 1e3
    continuum = BREMSSTRAHLUNG * state.density * jnp.sqrt(kev)
    lines = COOLING_RATE * state.impurity * (1 + state.cold_core)
    return (continuum + lines) * state.density * params.machine.volume


def radiated_power(params: Parameters, state: State) -> Array:
    """The core's radiation, plus the share of the input power that a cold edge radiates."""
    return core_radiation(params, state) + 2 * state.cold_edge * input_power(params, state)


def net_power(params: Parameters, state: State) -> Array:
    """The rate of change of the stored energy."""
    losses = radiated_power(params, state) + transport_loss(params, state)
    return input_power(params, state) - losses
