"""Moved to `equilibrium`."""

from frnn.plant.equilibrium import confinement_time

__all__ = ["confinement_time"]
