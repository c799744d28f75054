"""One step of the plasma under its actuators. Nothing here knows the time or the programme."""

import jax
import jax.numpy as jnp
from jax import Array

from frnn.plant import limits, power, tearing
from frnn.plant.equilibrium import full_current, greenwald_density, normalised_beta, q95
from frnn.plant.parameters import Parameters
from frnn.plant.state import Action, State, Upsets
from frnn.plant.upsets import next_upsets

TICK = 0.002
"""Seconds in a step of the physics, however often the sensors are read."""
ACTUATOR_LAG = 0.02
"""Seconds in which current and heating follow their demands."""
FASTEST_RAMP = 0.3
"""The least time in which the coils could ramp the current from nothing to q95 = 3."""


def initial_state(params: Parameters, action: Action) -> State:
    """A cool, clean, quiet plasma just after breakdown, carrying the current asked for."""
    zero = jnp.zeros_like(action.current)
    current = _allowed_current(params, action)
    density = 0.3 * greenwald_density(params.machine, current)
    loss = zero + 0.01 * params.machine.max_heating
    return State(
        current=current,
        heating=zero,
        density=density,
        energy=loss * power.confinement_time(params, current, density, loss),
        impurity=zero,
        inductance=params.peaking,
        cold_edge=zero,
        cold_core=zero,
        island=zero,
        rotation=zero + 0.7,
        kink=params.error_field,
        upsets=Upsets(*[zero] * len(Upsets._fields)),
        cause=jnp.zeros_like(zero, dtype=jnp.int32),
    )


def step(params: Parameters, state: State, action: Action, key: Array, dt: float = TICK) -> State:
    """Advance one shot by dt, at most TICK. A disrupted plasma stays as it was at that moment."""
    ramp = _current_ramp(params, state, action)
    heating = jnp.clip(action.heating, 0, params.machine.max_heating)
    moved = State(
        current=state.current + dt * ramp,
        heating=state.heating + dt * (heating - state.heating) / ACTUATOR_LAG,
        density=_next_density(params, state, action, dt),
        energy=_next_energy(params, state, dt),
        impurity=_next_impurity(params, state, dt),
        inductance=_next_inductance(params, state, ramp, dt),
        cold_edge=limits.next_cold_edge(params, state, dt),
        cold_core=limits.next_cold_core(params, state, dt),
        island=tearing.next_island(params, state, dt),
        rotation=tearing.next_rotation(params, state, dt),
        kink=limits.next_kink(params, state, dt),
        upsets=next_upsets(state.upsets, normalised_beta(params, state), key, dt),
        cause=state.cause,
    )
    moved = moved._replace(cause=limits.disruption_cause(params, moved))
    return jax.tree.map(lambda old, new: jnp.where(state.disrupted, old, new), state, moved)


def _allowed_current(params: Parameters, action: Action) -> Array:
    """The supplies hold q95 between 2 and 30."""
    full = full_current(params)
    return jnp.clip(action.current, 0.1 * full, 1.5 * full)


def _current_ramp(params: Parameters, state: State, action: Action) -> Array:
    """In A/s."""
    wanted = (_allowed_current(params, action) - state.current) / ACTUATOR_LAG
    fastest = full_current(params) / FASTEST_RAMP
    return jnp.clip(wanted, -fastest, fastest)


def _next_density(params: Parameters, state: State, action: Action, dt: float) -> Array:
    """Gas and the wall fuel the plasma; even a quiet wall gives back a little."""
    machine, upsets = params.machine, state.upsets
    wall = (0.05 + upsets.outgassing) * greenwald_density(machine, state.current)
    gas = params.fuelling * jnp.maximum(action.gas, 0) / machine.volume
    lost = state.density * (1 - upsets.particle_turbulence)
    return state.density + dt * (gas + (wall - lost) / machine.particle_time)


def _next_energy(params: Parameters, state: State, dt: float) -> Array:
    """Transport is stiff in the energy, so the step is linearly implicit."""
    stiffness = power.transport_loss(params, state) / state.energy / (1 - power.POWER_DEGRADATION)
    change = dt * power.net_power(params, state) / (1 + dt * stiffness)
    return jnp.maximum(state.energy + change, 0.5 * state.energy)


def _next_impurity(params: Parameters, state: State, dt: float) -> Array:
    """Heating sputters metal off the wall, and now and then a flake falls in."""
    machine = params.machine
    densest = greenwald_density(machine, full_current(params))
    watts_per_impurity = power.COOLING_RATE * densest * machine.volume
    load = state.heating + state.upsets.flake * machine.max_heating
    settled = params.sputtering * load / watts_per_impurity
    return state.impurity + dt * (settled - state.impurity) / machine.particle_time


def _next_inductance(params: Parameters, state: State, ramp: Array, dt: float) -> Array:
    """Current flows where it is hot, and a ramp adds or strips it at the edge first."""
    settled = (
        params.peaking
        + 0.06 * (jnp.minimum(q95(params, state.current), 6) - 3.5)
        - 0.08 * normalised_beta(params, state)
        + 2.5 * state.cold_edge
        - 0.3 * state.cold_core
    )
    diffusion = (settled - state.inductance) / (0.12 * params.machine.resistive_time)
    skin = -0.3 * state.inductance * ramp / state.current
    return state.inductance + dt * (diffusion + skin)
