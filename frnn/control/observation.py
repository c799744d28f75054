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
from frnn.plant.equilibrium import greenwald_density, normalised_beta, poloidal_field
from frnn.plant.power import confinement_time
from frnn.plant.state import DENSITY_UNIT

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
"""Figures without dimension, each with a typical value and spread that bring it near unit size."""

SMOOTHING = (0.03, 0.2)
"""Seconds over which the quick and the slow average of a gauge forget."""
BOUND = 8.0
FEATURES = 3 * len(GAUGES) + 11


class Cue(NamedTuple):
    """What the programme says at one moment."""

    time: Array
    time_left: Array
    field: Array
    """Toroidal, in T."""
    demand: Action


class View(NamedTuple):
    gauges: Array
    """(gauges,) from the newest sample, in spreads from the typical value."""
    quick: Array
    slow: Array
    score: Array
    alarm: Array
    cue: Cue
    trim: Array


def blank_view() -> View:
    """Before a shot's first sample."""
    zero, gauges = jnp.zeros(()), jnp.zeros(len(GAUGES))
    cue = Cue(zero, zero, zero, Action(zero, zero, zero))
    return View(gauges, gauges, gauges, zero, zero > 0, cue, jnp.zeros(3))


def with_sample(
    view: View, machine: Machine, period: float, signals: Mapping[str, Array], cue: Cue
) -> View:
    """A gauge that a missing signal spoils keeps its last value."""
    typical, spread = np.array(list(GAUGES.values()), np.float32).T
    signals = {name: jnp.where(jnp.isinf(signals[name]), np.nan, signals[name]) for name in SIGNALS}
    gauges = (_gauges(machine, cue.field, signals) - typical) / spread
    gauges = jnp.where(jnp.isfinite(gauges), jnp.clip(gauges, -BOUND, BOUND), view.gauges)
    quick, slow = (
        gauges + math.exp(-period / time) * (average - gauges)
        for time, average in zip(SMOOTHING, (view.quick, view.slow), strict=True)
    )
    return view._replace(gauges=gauges, quick=quick, slow=slow, cue=cue)


def features(machine: Machine, view: View) -> Array:
    """(FEATURES,) a network's inputs, of about unit size and within BOUND."""
    cue, demand = view.cue, view.cue.demand
    fuelled = demand.gas * machine.particle_time / machine.volume
    others = [
        3 * jnp.clip(view.score, -1, 1),
        view.alarm,
        2 * jnp.minimum(cue.time, 1) - 1,
        2 * jnp.minimum(cue.time_left, 1.5) - 2,
        5 * cue.field / machine.max_field - 4,
        50 * poloidal_field(machine, demand.current) / cue.field - 8,
        5 * fuelled / greenwald_density(machine, demand.current) - 3,
        4 * demand.heating / machine.max_heating - 2,
    ]
    trends = [3 * (view.gauges - view.quick), 2 * (view.quick - view.slow)]
    joined = jnp.concatenate([view.gauges, *trends, jnp.array(others), 2 * view.trim])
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
    """For the plant's textbook formulae. One that needed a hidden value would fail on its None."""
    return kind(**dict.fromkeys(kind._fields) | known)
