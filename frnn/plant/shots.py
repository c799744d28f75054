"""Running the programme on the plant, and recording the result as any source would."""

import zlib
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from frnn.plant.dynamics import TICK, initial_state, step
from frnn.plant.limits import CAUSES
from frnn.plant.machines import MACHINES, Machine
from frnn.plant.parameters import Parameters, draw_parameters
from frnn.plant.programme import LONGEST_SHOT, Programme, draw_programme, programmed_action
from frnn.plant.sensors import UNITS, measure
from frnn.plant.state import State
from frnn.primitives.errors import InputError, suggest
from frnn.primitives.shot import Label, RawShot, Series, ShotId

SHOTS_PER_SEED = 1_000_000
BATCH = 128
"""Shots run side by side. Always this many, so that a shot does not depend on how many follow."""
TICKS = round(LONGEST_SHOT / TICK) + 1


def simulate(
    shots: int,
    machine: str = "large",
    seed: int = 0,
    *,
    dt: float = 0.005,
    profile_points: int = 32,
) -> Iterator[RawShot]:
    """Simulated shots, sampled every dt seconds, each ending at its disruption if it has one.

    Machine, seed and position in the sequence fix the plasma; dt and profile_points (0 for no
    profiles) only choose how it is recorded. Memory does not grow with the number of shots.
    """
    if machine not in MACHINES:
        raise InputError(
            f"machine: '{machine}' is not one of the simulated machines "
            f"({', '.join(MACHINES)}){suggest(machine, MACHINES)}"
        )
    _check_whole("shots", shots, 1, SHOTS_PER_SEED)
    _check_whole("seed", seed, 0, 2**32 - 1)
    if profile_points != 0:
        _check_whole("profile_points", profile_points, 4, 256)
    if not 5e-5 <= dt <= 0.1:
        raise InputError(f"dt: must be from 0.00005 to 0.1 seconds, not {dt}")
    return _record(shots, machine, seed, dt, profile_points)


def discharge(params: Parameters, programme: Programme, key: Array) -> State:
    """The states of one shot left to its programme: (TICKS,) a field, at multiples of TICK.

    The plasma is held at the last demands beyond `programme.duration`, which is no part of the shot.
    """

    def tick(state: State, moment: tuple[Array, Array]) -> tuple[State, State]:
        time, key = moment
        return step(params, state, programmed_action(programme, time), key), state

    times = TICK * jnp.arange(TICKS)
    start = initial_state(params, programmed_action(programme, times[0]))
    return jax.lax.scan(tick, start, (times, jax.random.split(key, TICKS)))[1]


def _check_whole(name: str, value: int, low: int, high: int) -> None:
    if not isinstance(value, int | np.integer) or not low <= value <= high:
        raise InputError(f"{name}: must be a whole number from {low} to {high:,}, not {value!r}")


def _record(shots: int, machine: str, seed: int, dt: float, points: int) -> Iterator[RawShot]:
    time = dt * np.arange(_whole(LONGEST_SHOT / dt) + 1)
    latest_tick = jnp.asarray(_whole(time / TICK))
    for index, (params, duration, states, key) in enumerate(_run(shots, machine, seed)):
        label = _label(states.cause[: _whole(duration / TICK) + 1])
        samples = _whole((label.disruption or duration) / dt) + 1
        signals = _sample(params, states, latest_tick, key, points)
        shot_time = time[:samples].copy()
        series = {
            name: Series(shot_time, np.asarray(signals[name])[:samples].copy(), unit)
            for name, unit in UNITS.items()
            if name in signals
        }
        number = int(seed) * SHOTS_PER_SEED + index + 1
        yield RawShot(ShotId(f"simulated-{machine}", number), label, series)


def _run(shots: int, machine: str, seed: int) -> Iterator[tuple[Parameters, float, State, Array]]:
    """Each shot's parameters, duration, states and sensor key, computed a batch at a time."""
    root = np.array([zlib.crc32(machine.encode()), seed], dtype=np.uint32)
    for first in range(0, shots, BATCH):
        batch = jax.device_get(_run_batch(MACHINES[machine], root, first + np.arange(BATCH)))
        leaves, structure = jax.tree.flatten(batch)
        for row in range(min(BATCH, shots - first)):
            params, duration, states, key = structure.unflatten(leaf[row] for leaf in leaves)
            yield params, float(duration), states, key


@jax.jit
@partial(jax.vmap, in_axes=(None, None, 0))
def _run_batch(
    machine: Machine, root: Array, index: Array
) -> tuple[Parameters, Array, State, Array]:
    keys = jax.random.split(jax.random.fold_in(root, index), 4)
    params = draw_parameters(machine, keys[0])
    programme = draw_programme(params, keys[1])
    return params, programme.duration, discharge(params, programme, keys[2]), keys[3]


@partial(jax.jit, static_argnames="points")
def _sample(
    params: Parameters, states: State, ticks: Array, key: Array, points: int
) -> dict[str, Array]:
    """Read the sensors at the given ticks, with fresh noise even where a tick repeats."""
    seen = jax.tree.map(lambda history: history[ticks], states)
    keys = jax.random.split(key, len(ticks))
    return jax.vmap(partial(measure, params, profile_points=points))(seen, keys)


def _label(causes: Array) -> Label:
    if not causes[-1]:
        return Label()
    return Label(TICK * int(np.argmax(causes > 0)), CAUSES[causes[-1]])


def _whole(ratio: float | np.ndarray) -> np.ndarray:
    """Round down, but not a whole number that division left just short."""
    return np.floor(ratio + 1e-6).astype(np.int32)
