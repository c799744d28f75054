"""The simulated tokamaks, as data."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple


class Machine(NamedTuple):
    """What all shots of a tokamak share, in SI units. A pytree: one compilation serves all."""

    major_radius: float
    minor_radius: float
    elongation: float
    max_field: float
    max_heating: float
    particle_time: float
    """Confinement time of the fuel, recycling included; impurities stay as long."""
    cooling_time: float
    """How soon the temperature profile gives way where radiation outweighs heating."""
    resistive_time: float
    """Sets the pace of tearing modes and of the current profile."""
    wall_time: float
    """How long the vessel's eddy currents hold back a kink."""

    @property
    def cross_section(self) -> float:
        return math.pi * self.minor_radius**2 * self.elongation

    @property
    def volume(self) -> float:
        return 2 * math.pi * self.major_radius * self.cross_section


MACHINES: Mapping[str, Machine] = MappingProxyType(
    {
        # About the size of JET.
        "large": Machine(
            major_radius=2.96,
            minor_radius=0.95,
            elongation=1.65,
            max_field=3.0,
            max_heating=32e6,
            particle_time=0.20,
            cooling_time=0.13,
            resistive_time=2.0,
            wall_time=0.008,
        ),
        # About the size of ASDEX Upgrade.
        "small": Machine(
            major_radius=1.65,
            minor_radius=0.50,
            elongation=1.70,
            max_field=2.6,
            max_heating=6.5e6,
            particle_time=0.14,
            cooling_time=0.10,
            resistive_time=1.6,
            wall_time=0.007,
        ),
    }
)
