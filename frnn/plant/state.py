"""The plant's inputs (`Action`) and its state. Every field is a scalar of one shot."""

from typing import NamedTuple

from jax import Array

DENSITY_UNIT = 1e20
"""Particles are counted in these units, because the square of a density overflows float32."""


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
