"""The waveforms that an operator sets before a shot: ramp-up, flat top and ramp-down."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from frnn.plant.equilibrium import full_current, greenwald_density
from frnn.plant.machines import Machine, Parameters, Ranges, draw_uniform
from frnn.plant.state import Action

LONGEST_SHOT = 4.0

RANGES: Ranges = {
    "duration": (2.4, LONGEST_SHOT),
    "ramp_up": (0.4, 0.6),
    "ramp_down": (0.6, 0.8),
    "q95": (3.0, 4.6),
    "greenwald_fraction": (0.4, 0.8),
    "heating": (0.3, 0.9),
    "step_at": (0.2, 0.8),
    "gas_step": (0.8, 1.15),
    "heating_step": (0.75, 1.3),
}


class Programme(NamedTuple):
    """One shot's waveforms, with times in seconds. Gas and heating step once in the flat top."""

    duration: Array
    ramp_up: Array
    ramp_down: Array
    step_time: Array
    flat_top: Action
    after_step: Action


def draw_programme(params: Parameters, key: Array, ranges: Ranges = RANGES) -> Programme:
    """Draw a plausible experiment. It depends only on the machine and the field in `params`."""
    machine, plan = params.machine, draw_uniform(ranges, key)
    current = full_current(params) * 3 / plan["q95"]
    gas = _gas_to_sustain(machine, plan["greenwald_fraction"] * greenwald_density(machine, current))
    heating = plan["heating"] * machine.max_heating
    flat_top_length = plan["duration"] - plan["ramp_up"] - plan["ramp_down"]
    return Programme(
        duration=plan["duration"],
        ramp_up=plan["ramp_up"],
        ramp_down=plan["ramp_down"],
        step_time=plan["ramp_up"] + plan["step_at"] * flat_top_length,
        flat_top=Action(current, gas, heating),
        after_step=Action(current, gas * plan["gas_step"], heating * plan["heating_step"]),
    )


def programmed_action(programme: Programme, time: Array) -> Action:
    """The demands at a moment of the shot.

    Heating comes on once the current is up. On the way down, gas goes first and then heating,
    since the density and beta limits both fall with the current.
    """
    up = time / programme.ramp_up
    down = 1 + (time - programme.duration) / programme.ramp_down
    stepped = time >= programme.step_time
    before, after = programme.flat_top, programme.after_step
    current = 0.2 + 0.8 * _ramp(up, 0, 1) - 0.7 * _ramp(down, 0, 1)
    gas = 0.2 + 0.8 * _ramp(up, 0, 1) - 0.4 * _ramp(down, -0.2, 0) - 0.55 * _ramp(down, 0, 0.8)
    heating = _ramp(up, 0.7, 1.3) - 0.4 * _ramp(down, -0.1, 0.1) - 0.45 * _ramp(down, 0.1, 1)
    return Action(
        current=current * before.current,
        gas=gas * jnp.where(stepped, after.gas, before.gas),
        heating=heating * jnp.where(stepped, after.heating, before.heating),
    )


def _ramp(phase: Array, start: float, end: float) -> Array:
    return jnp.clip((phase - start) / (end - start), 0, 1)


def _gas_to_sustain(machine: Machine, density: Array) -> Array:
    return density * machine.volume / machine.particle_time
