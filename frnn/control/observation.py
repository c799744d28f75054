"""All that a controller may know: noisy signals, the predictor, the programme and its own trim.

Nothing here is given the plant's state or its hidden parameters, so none of it can leak.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from frnn.plant import Action, Machine, Parameters, State
from frnn.plant.equilibrium import (
    DENSITY_UNIT,
    confinement_time,
    greenwald_density,
    normalised_beta,
    poloidal_field,
)

SIGNALS = ("ip", "lm", "dens", "pradtot", "pin", "energy", "energydt", "li", "q95")
GAUGES: Mapping[str, tuple[float, float]] = {
    "Greenwald fraction": (0.6, 0.2),
    "normalised beta over li": (1.7, 0.7),
    "log of the radiated share": (-1.2, 0.6),
    "log of the n = 1 field over the poloidal": (-8.7, 0.6),
    "li": (1.0, 0.15),
    "3 over q95": (0.75, 0.2),
    "confinement over the scaling": (1.0, 0.15),
    "energydt over full heating": (0.0, 0.1),
    "pin over full heating": (0.5, 0.3),
}
"""Dimensionless ratios of the signals, each with the typical value and spread that scale it."""

SMOOTHING = (0.03, 0.2)
"""The time constants, in seconds, of each gauge's quick and slow moving averages."""
BOUND = 8.0
FEATURES = 3 * len(GAUGES) + 11


class Cue(NamedTuple):
    """The programme's setpoints and timing at one moment."""

    time: Array
    time_left: Array
    field: Array
    """Toroidal, in T."""
    demand: Action


class Observation(NamedTuple):
    """What a controller is given each period. Checkpoints and exports store these field names."""

    gauges: Array
    """(gauges,) from the newest sample, in spreads from the typical value."""
    quick: Array
    slow: Array
    score: Array
    alarm: Array
    cue: Cue
    trim: Array


def blank_observation() -> Observation:
    """The observation before a shot's first sample."""
    zero, gauges = jnp.zeros(()), jnp.zeros(len(GAUGES))
    cue = Cue(zero, zero, zero, Action(zero, zero, zero))
    return Observation(gauges, gauges, gauges, zero, zero > 0, cue, jnp.zeros(3))


def with_sample(
    observation: Observation,
    machine: Machine,
    period: float,
    signals: Mapping[str, Array],
    cue: Cue,
) -> Observation:
    """Update the observation. A gauge whose signal is missing keeps its last value."""
    typical, spread = np.array(list(GAUGES.values()), np.float32).T
    signals = {name: jnp.where(jnp.isinf(signals[name]), np.nan, signals[name]) for name in SIGNALS}
    gauges = (_gauges(machine, cue.field, signals) - typical) / spread
    gauges = jnp.where(jnp.isfinite(gauges), jnp.clip(gauges, -BOUND, BOUND), observation.gauges)
    quick, slow = (
        gauges + math.exp(-period / time) * (average - gauges)
        for time, average in zip(SMOOTHING, (observation.quick, observation.slow), strict=True)
    )
    return observation._replace(gauges=gauges, quick=quick, slow=slow, cue=cue)


def features(machine: Machine, observation: Observation) -> Array:
    """(FEATURES,) a network's inputs, of about unit size and within BOUND."""
    cue, demand = observation.cue, observation.cue.demand
    fuelled = demand.gas * machine.particle_time / machine.volume
    others = [
        3 * jnp.clip(observation.score, -1, 1),
        observation.alarm,
        2 * jnp.minimum(cue.time, 1) - 1,
        2 * jnp.minimum(cue.time_left, 1.5) - 2,
        5 * cue.field / machine.max_field - 4,
        50 * poloidal_field(machine, demand.current) / cue.field - 8,
        5 * fuelled / greenwald_density(machine, demand.current) - 3,
        4 * demand.heating / machine.max_heating - 2,
    ]
    trends = [
        3 * (observation.gauges - observation.quick),
        2 * (observation.quick - observation.slow),
    ]
    joined = jnp.concatenate([observation.gauges, *trends, jnp.array(others), 2 * observation.trim])
    return jnp.clip(joined, -BOUND, BOUND)


def _gauges(machine: Machine, field: Array, signals: Mapping[str, Array]) -> Array:
    current, energy, power = signals["ip"], signals["energy"], signals["pin"]
    density = signals["dens"] / DENSITY_UNIT
    known = _only(Parameters, machine=machine, field_share=field / machine.max_field)
    loss = jnp.maximum(power - signals["pradtot"] - signals["energydt"], 0.02 * machine.max_heating)
    return jnp.array(
        [
            density / greenwald_density(machine, current),
            normalised_beta(known, _only(State, current=current, energy=energy)) / signals["li"],
            jnp.log(signals["pradtot"] / power),
            jnp.log(signals["lm"] / poloidal_field(machine, current)),
            signals["li"],
            3 / signals["q95"],
            energy / (loss * confinement_time(known, current, density, loss)),
            signals["energydt"] / machine.max_heating,
            power / machine.max_heating,
        ]
    )


def _only(kind: Any, **known: Any) -> Any:
    """A state or parameters with only these fields, so that a formula cannot use a hidden one."""
    return kind(**dict.fromkeys(kind._fields) | known)
