"""The diagnostics. A reading depends on the present state and fresh noise, and on nothing else."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from frnn.plant import power, profiles
from frnn.plant.equilibrium import poloidal_field, q95
from frnn.plant.parameters import Parameters
from frnn.plant.state import DENSITY_UNIT, State
from frnn.plant.tearing import locking

UNITS: Mapping[str, str] = {
    "ip": "A",
    "lm": "T",
    "dens": "m^-3",
    "pradtot": "W",
    "pin": "W",
    "energy": "J",
    "energydt": "W",
    "li": "",
    "q95": "",
    "etemp_profile": "eV",
    "edens_profile": "m^-3",
}

NOISE: Mapping[str, float] = {
    "ip": 0.003,
    "lm": 0.08,
    "dens": 0.015,
    "pradtot": 0.04,
    "pin": 0.01,
    "energy": 0.01,
    "energydt": 0.02,
    "li": 0.01,
    "q95": 0.005,
    "etemp_profile": 0.04,
    "edens_profile": 0.03,
}
"""Standard deviation over the reading; for energydt, over the machine's full heating."""


def observe(params: Parameters, state: State, profile_points: int = 0) -> dict[str, Array]:
    """What perfect diagnostics would read, in UNITS. Profiles run evenly from rho = 0 to 1."""
    signals = {
        "ip": state.current,
        "lm": _saddle_loop_field(params, state),
        "dens": DENSITY_UNIT * state.density,
        "pradtot": power.radiated_power(params, state),
        "pin": power.input_power(params, state),
        "energy": state.energy,
        "energydt": power.net_power(params, state),
        "li": state.inductance,
        "q95": q95(params, state.current),
    }
    if profile_points:
        rho = jnp.linspace(0, 1, profile_points)
        signals["etemp_profile"] = profiles.electron_temperature(params, state, rho)
        signals["edens_profile"] = DENSITY_UNIT * profiles.electron_density(state, rho)
    return signals


def measure(
    params: Parameters, state: State, key: Array, profile_points: int = 0
) -> dict[str, Array]:
    """One noisy sample of every signal. The scalars are the same with or without profiles."""
    signals = observe(params, state, profile_points)
    scalars = [name for name, value in signals.items() if value.ndim == 0]
    scalar_key, profile_key = jax.random.split(key)
    noise = dict(zip(scalars, jax.random.normal(scalar_key, (len(scalars),)), strict=True))
    if profile_points:
        channels = jax.random.normal(profile_key, (2, profile_points))
        noise["etemp_profile"], noise["edens_profile"] = channels
    scale = signals | {"energydt": params.machine.max_heating}
    return {
        name: value + NOISE[name] * scale[name] * noise[name] for name, value in signals.items()
    }


def _saddle_loop_field(params: Parameters, state: State) -> Array:
    """The n = 1 radial field outside the wall: the kink's, and an island's once it slows."""
    island = 0.1 * state.island**2 * jnp.sqrt(locking(state))
    kink = 1e-3 * state.kink
    pickup = 0.02 * params.error_field
    return poloidal_field(params.machine, state.current) * (island + kink + pickup)
