"""Runs programmed shots on the plant, and records them as `RawShot`s."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import count, islice

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from frnn.plant.dynamics import CAUSES, TICK, initial_state, step
from frnn.plant.machines import MACHINES, Machine, Parameters, draw_parameters
from frnn.plant.programme import LONGEST_SHOT, Programme, draw_programme, programmed_action
from frnn.plant.sensors import UNITS, measure
from frnn.plant.state import State
from frnn.primitives.errors import InputError, suggest
from frnn.primitives.shot import Label, RawShot, Series, ShotId
from frnn.primitives.threads import in_threads

SHOTS_PER_SEED = 1_000_000
BATCH = 128
"""Shots simulated at once. It is fixed, so that a shot does not depend on how many follow."""
TICKS = round(LONGEST_SHOT / TICK) + 1
QUICK_COMPILATION = {"xla_backend_optimization_level": 1}
"""Halves the time to compile, which for a thousand shots is longer than the time to run."""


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


def discharge(params: Parameters, programme: Programme, keys: Array) -> State:
    """Run one shot under its programme, and return a state for each key, TICK seconds apart.

    States after `programme.duration` are not part of the shot.
    """

    def tick(state: State, moment: tuple[Array, Array]) -> tuple[State, State]:
        time, key = moment
        return step(params, state, programmed_action(programme, time), key), state

    times = TICK * jnp.arange(len(keys))
    start = initial_state(params, programmed_action(programme, times[0]))
    return jax.lax.scan(tick, start, (times, keys))[1]


def _check_whole(name: str, value: int, low: int, high: int) -> None:
    if not isinstance(value, int | np.integer) or not low <= value <= high:
        raise InputError(f"{name}: must be a whole number from {low} to {high:,}, not {value!r}")


def _record(shots: int, machine: str, seed: int, dt: float, points: int) -> Iterator[RawShot]:
    grid = dt * np.arange(int(LONGEST_SHOT / dt) + 1, dtype=np.float64)
    first = int(seed) * SHOTS_PER_SEED + 1
    ids = (ShotId(f"simulated-{machine}", first + index) for index in count())

    def read_sensors(run: tuple[ShotId, Parameters, float, State]) -> RawShot:
        shot, params, duration, states = run
        label = _label(states.cause[: int(duration / TICK) + 1])
        time = grid[grid <= (label.disruption or duration)]
        keys = _keys(shot, "sensors", len(grid))
        with _on_cpu():
            signals = _sample(params, states, grid, keys, points)
        series = {
            name: Series(time, np.array(np.asarray(signals[name])[: len(time)], np.float32), unit)
            for name, unit in UNITS.items()
            if name in signals
        }
        return RawShot(shot, label, series)

    runs = islice(_run(MACHINES[machine], ids), shots)
    yield read_sensors(next(runs))  # the first runs alone, so that only one thread compiles
    yield from in_threads(read_sensors, runs)


def _run(
    machine: Machine, ids: Iterator[ShotId]
) -> Iterator[tuple[ShotId, Parameters, float, State]]:
    """Each shot's parameters, programmed duration and states, computed a batch at a time."""
    while batch := list(islice(ids, BATCH)):
        keys = np.stack([_keys(shot, "plasma", 2 + TICKS) for shot in batch])
        with _on_cpu():
            leaves, structure = jax.tree.flatten(jax.device_get(_run_batch(machine, keys)))
        for row, shot in enumerate(batch):
            params, duration, states = jax.tree.unflatten(structure, [leaf[row] for leaf in leaves])
            yield shot, params, float(duration), states


def _on_cpu() -> AbstractContextManager:
    """Use the CPU, because an accelerator's rounding could change how a shot ends."""
    try:
        return jax.default_device(jax.local_devices(backend="cpu")[0])
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        return nullcontext()


def _keys(shot: ShotId, purpose: str, number: int) -> np.ndarray:
    """Make raw JAX keys (number, 2) in NumPy, because each split in JAX costs a compilation."""
    stream = np.random.default_rng(list(f"{shot.machine} {shot.number} {purpose}".encode()))
    return stream.integers(2**32, size=(number, 2), dtype=np.uint32)


@partial(jax.jit, compiler_options=QUICK_COMPILATION)
@partial(jax.vmap, in_axes=(None, 0))
def _run_batch(machine: Machine, keys: Array) -> tuple[Parameters, Array, State]:
    params = draw_parameters(machine, keys[0])
    programme = draw_programme(params, keys[1])
    return params, programme.duration, discharge(params, programme, keys[2:])


@partial(jax.jit, static_argnames="points", compiler_options=QUICK_COMPILATION)
def _sample(
    params: Parameters, states: State, time: Array, keys: Array, points: int
) -> dict[str, Array]:
    """Read the sensors. They lag by one TICK, so interpolation uses only past states."""
    ticks, share = jnp.divmod(jnp.maximum(time / TICK - 1, 0), 1)
    before = ticks.astype(int)
    seen = jax.tree.map(lambda past: (1 - share) * past[before] + share * past[before + 1], states)
    return jax.vmap(partial(measure, params, profile_points=points))(seen, keys)


def _label(causes: Array) -> Label:
    if not causes[-1]:
        return Label()
    return Label(TICK * int(np.argmax(causes > 0)), CAUSES[causes[-1]])
