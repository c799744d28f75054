"""Advances the plasma by one time step, given the demands on its actuators.

No outcome is decided in advance. A random disturbance may push the plasma over an operating limit,
which starts an instability. That takes time to grow, and disrupts the plasma only if it does not
die away first. Nothing here depends on the time in the shot or on the programme.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from frnn.plant import equilibrium
from frnn.plant.equilibrium import Action, State, Upsets, greenwald_density
from frnn.plant.machines import Parameters

CAUSES = ("", "density limit", "locked mode", "beta limit", "impurity radiation")
"""Indexed by `State.cause`."""
THRESHOLD_WIDTH = 0.04
"""A narrower island does not flatten the pressure, so loses little bootstrap current."""
WALL_ROTATION = 0.06
"""The rotation below which the mode's field penetrates the wall."""
TICK = 0.002
"""Seconds in a step of the physics, however often the sensors are read."""
ACTUATOR_LAG = 0.02
"""The time constant in seconds with which current and heating follow their demands."""
FASTEST_RAMP = 0.3
"""The fewest seconds in which the coils can ramp the current from zero to q95 = 3."""


class Events(NamedTuple):
    """A Poisson process of disturbances, whose sizes follow a generalised Pareto distribution."""

    rate: float
    """Events per second, in a plasma at working pressure."""
    size: float
    """Typical size, in the units of its field of `Upsets`."""
    lifetime: float
    """Seconds in which an event decays by a factor of e."""
    tail: float = 0.05
    """The Pareto shape. Near 0 the sizes are exponential, and near 1 they are heavy-tailed."""


OUTGASSING = Events(rate=0.3, size=0.6, lifetime=0.4)
FLAKE = Events(rate=0.24, size=3.0, lifetime=0.2, tail=0.8)
SAWTOOTH = Events(rate=0.25, size=1.5, lifetime=0.03)
BARRIER = Events(rate=0.35, size=0.85, lifetime=0.5)

LARGEST = 60
"""No event exceeds its typical size by more than this factor."""
TURBULENCE = 0.03
"""Standard deviation of the relative fluctuation of confinement."""
TURBULENCE_TIME = 0.05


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
        energy=loss * equilibrium.confinement_time(params, current, density, loss),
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
    advanced = State(
        current=state.current + dt * ramp,
        heating=state.heating + dt * (heating - state.heating) / ACTUATOR_LAG,
        density=_next_density(params, state, action, dt),
        energy=_next_energy(params, state, dt),
        impurity=_next_impurity(params, state, dt),
        inductance=_next_inductance(params, state, ramp, dt),
        cold_edge=_next_cold_edge(params, state, dt),
        cold_core=_next_cold_core(params, state, dt),
        island=_next_island(params, state, dt),
        rotation=_next_rotation(params, state, dt),
        kink=_next_kink(params, state, dt),
        upsets=_next_upsets(state.upsets, equilibrium.normalised_beta(params, state), key, dt),
        cause=state.cause,
    )
    reached = proximity(params, advanced)
    advanced = advanced._replace(cause=jnp.where(reached.max() >= 1, reached.argmax() + 1, 0))
    return jax.tree.map(lambda old, new: jnp.where(state.disrupted, old, new), state, advanced)


def proximity(params: Parameters, state: State) -> Array:
    """The growth (4,) of each instability, in the order of CAUSES[1:]. The plasma disrupts at 1.

    The cold edge must reach the q = 2 surface, and a locked island must span most of the way from
    there to the edge, so both have less room at low q95.
    """
    room = 1 - equilibrium.resonant_radius(params, state)
    locked_width = state.island * locking(state)
    return jnp.stack(
        [state.cold_edge / room, locked_width / (0.6 * room), state.kink, state.cold_core], axis=-1
    )


def locking(state: State) -> Array:
    """How locked the mode is: near 0 while it rotates and the wall screens it, near 1 at rest."""
    return WALL_ROTATION**2 / (WALL_ROTATION**2 + state.rotation**2)


def _next_island(params: Parameters, state: State, dt: float) -> Array:
    """Advance the island's width by the modified Rutherford equation.

    The plasma is metastable: it heals a small island, but a sawtooth can seed one wide enough for
    the lost bootstrap current to take over. A peaked current or a hollow core needs no seed.
    """
    width = state.island
    distortion = 2 * jnp.maximum(state.inductance - 1.1, 0) + state.cold_core
    classical = distortion - params.tearing_stability - 2 * width
    beta = equilibrium.normalised_beta(params, state)
    bootstrap = 0.1 * beta * width / (width**2 + THRESHOLD_WIDTH**2)
    unscreened = 1.1 * locking(state)
    seed = 2 * jnp.tanh(state.upsets.sawtooth)
    drive = classical + bootstrap + unscreened + seed
    return jnp.maximum(width + dt * drive / params.machine.resistive_time, 0)


def _next_rotation(params: Parameters, state: State, dt: float) -> Array:
    """Viscosity pulls the island along with the beam-driven plasma; eddy currents brake it.

    The braking grows as the mode slows, so below half its free speed no balance is left and it
    locks. That is abrupt, hence the implicit step.
    """
    free = 0.7 + 0.3 * state.heating / params.machine.max_heating
    torque = (state.island / params.locking_width) ** 4 / 4
    braking = torque / (state.rotation**2 + WALL_ROTATION**2)
    rate = dt / (0.02 * params.machine.resistive_time)
    return (state.rotation + rate * free) / (1 + rate * (1 + braking))


def _next_cold_edge(params: Parameters, state: State, dt: float) -> Array:
    """Above about the Greenwald density the edge cools, and then radiates even more."""
    machine = params.machine
    heated = 0.9 + 0.2 * state.heating / machine.max_heating
    limit = params.density_limit * heated * greenwald_density(machine, state.current)
    excess = state.density / limit * (1 + 0.8 * state.cold_edge) - 1
    rate = 1.5 * jnp.maximum(excess, 0) - state.cold_edge
    return state.cold_edge + dt * rate / machine.cooling_time


def _next_cold_core(params: Parameters, state: State, dt: float) -> Array:
    """The core turns hollow when it radiates most of the power put in.

    If it radiates more than the input power, it also drains the stored energy, ever faster.
    """
    radiated = equilibrium.core_radiation(params, state)
    heating = equilibrium.input_power(params, state)
    hollowing = 0.8 * jnp.maximum(radiated / heating - 0.7, 0) - state.cold_core
    drain = 0.25 * jnp.maximum(radiated - heating, 0) / state.energy
    return state.cold_core + dt * (hollowing / params.machine.cooling_time + drain)


def _next_kink(params: Parameters, state: State, dt: float) -> Array:
    """A resistive wall mode: it amplifies the error field near the beta limit, and grows above."""
    excess = equilibrium.normalised_beta(params, state) / (params.beta_limit * state.inductance) - 1
    rate = excess * state.kink + params.error_field
    return state.kink + dt * rate / params.machine.wall_time


def _allowed_current(params: Parameters, action: Action) -> Array:
    """The supplies hold q95 between 2 and 30."""
    full = equilibrium.full_current(params)
    return jnp.clip(action.current, 0.1 * full, 1.5 * full)


def _current_ramp(params: Parameters, state: State, action: Action) -> Array:
    """The rate of change of the current, in A/s."""
    wanted = (_allowed_current(params, action) - state.current) / ACTUATOR_LAG
    fastest = equilibrium.full_current(params) / FASTEST_RAMP
    return jnp.clip(wanted, -fastest, fastest)


def _next_density(params: Parameters, state: State, action: Action, dt: float) -> Array:
    """Gas and the wall fuel the plasma; even a quiet wall releases a little."""
    machine, upsets = params.machine, state.upsets
    wall = (0.05 + upsets.outgassing) * greenwald_density(machine, state.current)
    gas = params.fuelling * jnp.maximum(action.gas, 0) / machine.volume
    lost = state.density * (1 - upsets.particle_turbulence)
    return state.density + dt * (gas + (wall - lost) / machine.particle_time)


def _next_energy(params: Parameters, state: State, dt: float) -> Array:
    """Transport is stiff in the energy, so the step is linearly implicit."""
    loss = equilibrium.transport_loss(params, state)
    stiffness = loss / state.energy / (1 - equilibrium.POWER_DEGRADATION)
    change = dt * equilibrium.net_power(params, state) / (1 + dt * stiffness)
    return jnp.maximum(state.energy + change, 0.5 * state.energy)


def _next_impurity(params: Parameters, state: State, dt: float) -> Array:
    """Heating sputters metal off the wall, and now and then a flake falls in."""
    machine = params.machine
    greenwald = greenwald_density(machine, equilibrium.full_current(params))
    watts_per_impurity = equilibrium.COOLING_RATE * greenwald * machine.volume
    load = state.heating + state.upsets.flake * machine.max_heating
    settled = params.sputtering * load / watts_per_impurity
    return state.impurity + dt * (settled - state.impurity) / machine.particle_time


def _next_inductance(params: Parameters, state: State, ramp: Array, dt: float) -> Array:
    """Current flows where it is hot, and a ramp adds or strips it at the edge first."""
    settled = (
        params.peaking
        + 0.06 * (jnp.minimum(equilibrium.q95(params, state.current), 6) - 3.5)
        - 0.08 * equilibrium.normalised_beta(params, state)
        + 2.5 * state.cold_edge
        - 0.3 * state.cold_core
    )
    diffusion = (settled - state.inductance) / (0.12 * params.machine.resistive_time)
    skin = -0.3 * state.inductance * ramp / state.current
    return state.inductance + dt * (diffusion + skin)


def _next_upsets(upsets: Upsets, beta: Array, key: Array, dt: float) -> Upsets:
    """Advance the disturbances. Their rate grows with normalised beta, so ramps have few."""
    draws = jax.random.uniform(key, (len(upsets),), minval=1e-9)
    exposure = dt * jnp.clip(beta - 0.5, 1e-6, 1)

    def after_events(level: Array, events: Events, draw: Array) -> Array:
        """A draw below the step's probability starts an event. Lower draws give larger ones."""
        rarity = jnp.maximum(events.rate * exposure / draw, 1)
        factor = jnp.minimum((rarity**events.tail - 1) / events.tail, LARGEST)
        return level * jnp.exp(-dt / events.lifetime) + factor * events.size

    return Upsets(
        outgassing=after_events(upsets.outgassing, OUTGASSING, draws[0]),
        flake=after_events(upsets.flake, FLAKE, draws[1]),
        sawtooth=after_events(upsets.sawtooth, SAWTOOTH, draws[2]),
        barrier=after_events(upsets.barrier, BARRIER, draws[3]),
        heat_turbulence=_next_turbulence(upsets.heat_turbulence, draws[4], dt),
        particle_turbulence=_next_turbulence(upsets.particle_turbulence, draws[5], dt),
    )


def _next_turbulence(level: Array, draw: Array, dt: float) -> Array:
    """An Ornstein-Uhlenbeck step, whose spread does not depend on dt."""
    memory = jnp.exp(-dt / TURBULENCE_TIME)
    unit_kick = jnp.sqrt(12.0) * (draw - 0.5)
    return memory * level + TURBULENCE * jnp.sqrt(1 - memory**2) * unit_kick
