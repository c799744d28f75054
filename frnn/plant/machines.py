"""The simulated tokamaks, and the hidden parameters that differ from shot to shot."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import jax
from jax import Array


class Machine(NamedTuple):
    """The constants of one tokamak, in SI units. As a pytree, it needs no recompilation."""

    major_radius: float
    minor_radius: float
    elongation: float
    max_field: float
    max_heating: float
    particle_time: float
    """Confinement time of the fuel, recycling included, and of impurities."""
    cooling_time: float
    """The time in which the temperature profile collapses where radiation exceeds heating."""
    resistive_time: float
    """The time scale of tearing modes and of current diffusion."""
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


Ranges = Mapping[str, tuple[float, float]]


class Parameters(NamedTuple):
    """The hidden parameters of one shot. All but the machine are dimensionless scalars."""

    machine: Machine
    field_share: Array
    """Toroidal field, as a fraction of the machine's highest."""
    h_factor: Array
    """Energy confinement time, relative to the IPB98(y,2) scaling."""
    fuelling: Array
    """Fuelling efficiency of the gas, relative to what the programme expects."""
    sputtering: Array
    """Share of the heating that wall impurities radiate, at the Greenwald density of q95 = 3."""
    peaking: Array
    """Internal inductance of a steady plasma at low pressure and q95 = 3.5."""
    density_limit: Array
    """Greenwald fraction at which the edge starts to cool, under half the machine's heating."""
    beta_limit: Array
    """Normalised beta over internal inductance, above which the kink grows."""
    tearing_stability: Array
    """Minus the tearing index, times the minor radius, before the current profile distorts."""
    locking_width: Array
    """Island width, as a fraction of the minor radius, that locks a plasma at full speed."""
    error_field: Array
    """The coils' non-axisymmetric field, relative to the kink amplitude that disrupts."""

    @property
    def field(self) -> Array:
        """Toroidal field in T."""
        return self.field_share * self.machine.max_field


RANGES: Ranges = {
    "field_share": (0.6, 1.0),
    "h_factor": (0.85, 1.15),
    "fuelling": (0.92, 1.08),
    "sputtering": (0.2, 0.55),
    "peaking": (0.95, 1.1),
    "density_limit": (1.0, 1.15),
    "beta_limit": (2.8, 3.2),
    "tearing_stability": (0.9, 1.4),
    "locking_width": (0.055, 0.085),
    "error_field": (0.004, 0.012),
}


def draw_parameters(machine: Machine, key: Array, ranges: Ranges = RANGES) -> Parameters:
    return Parameters(machine, **draw_uniform(ranges, key))


def draw_uniform(ranges: Ranges, key: Array) -> dict[str, Array]:
    """Draw one value from each named range. A single draw compiles far faster than many."""
    shares = jax.random.uniform(key, (len(ranges),))
    return {
        name: low + (high - low) * share
        for (name, (low, high)), share in zip(ranges.items(), shares, strict=True)
    }
