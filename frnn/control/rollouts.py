"""Rollouts: running whole shots under a controller, and recording how each one ended."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from frnn.control.environment import Environment, Episode, Factors
from frnn.control.observation import Cue, Observation
from frnn.control.settings import Shift
from frnn.control.system import System, commands
from frnn.plant import Action, proximity

BATCH = 256
"""Shots run side by side. Always this many, so that a shot does not depend on how many follow."""
_EARLY = 0.1
"""Seconds before the programme's end, beyond which a landing has cut the shot short."""


class Controller(Protocol):
    """A pytree of parameters. Its memory is a pytree too, and system.py describes its action."""

    def reset(self) -> Any: ...

    def act(self, system: System, memory: Any, observation: Observation) -> tuple[Any, Array]: ...


class Controllers(NamedTuple):
    """Several controllers, of which one is obeyed, so that one compilation serves them all."""

    members: Mapping[str, Controller]
    chosen: int = 0
    """An index into the sorted names."""

    def choose(self, name: str) -> "Controllers":
        return self._replace(chosen=sorted(self.members).index(name))

    def with_member(self, name: str, member: Controller) -> "Controllers":
        """Replace the member of this name, and choose it."""
        return Controllers({**self.members, name: member}).choose(name)

    def reset(self) -> Any:
        return {name: member.reset() for name, member in self.members.items()}

    def act(self, system: System, memory: Any, observation: Observation) -> tuple[Any, Array]:
        acts = {
            name: own.act(system, memory[name], observation) for name, own in self.members.items()
        }
        actions = jnp.stack([acts[name][1] for name in sorted(acts)])
        return {name: act[0] for name, act in acts.items()}, actions[self.chosen]


class Trace(NamedTuple):
    """Each (shots, periods, ...). SI units, and densities in 1e20 m^-3."""

    live: Array
    """Whether the period was part of the shot."""
    cue: Cue
    signals: dict[str, Array]
    score: Array
    alarm: Array
    command: Action
    """Fields so far are taken at a period's start. The rest are true values at its end."""
    current: Array
    density: Array
    heating: Array
    energy: Array
    proximity: Array


class Outcomes(NamedTuple):
    """Each (shots,)."""

    cause: np.ndarray
    """Index into CAUSES; 0 for a shot that did not disrupt."""
    performance: np.ndarray
    """Stored energy integrated over the shot, in MJ s."""
    heating: np.ndarray
    """Auxiliary energy put in, in MJ."""
    reward: np.ndarray
    seconds: np.ndarray
    ended_early: np.ndarray
    ended_unstable: np.ndarray
    """Counted as clean, but with an instability over halfway to a disruption at its end."""
    trim: np.ndarray
    """(shots, 3) the mean over the shot."""


def roll_out(
    environment: Environment, controller: Controller, keys: Array, shift: Shift | None = None
) -> Outcomes:
    return _in_batches(
        lambda batch: _roll_out(environment, controller, batch, _factors(shift))[0], keys
    )


def trace(environment: Environment, controller: Controller, keys: Array) -> Trace:
    return _in_batches(
        lambda batch: _roll_out(environment, controller, batch, _factors(None))[1], keys
    )


def _in_batches(run: Callable[[np.ndarray], Any], keys: Array) -> Any:
    batches = np.resize(keys, (math.ceil(len(keys) / BATCH), BATCH, 2))
    parts = [jax.device_get(run(batch)) for batch in batches]
    return jax.tree.map(lambda *each: np.concatenate(each)[: len(keys)], *parts)


def _factors(shift: Shift | None) -> Factors:
    return {name: np.float32(factor) for name, factor in shift or Shift()}


@partial(jax.jit, static_argnums=0)
@partial(jax.vmap, in_axes=(None, None, 0, None))
def _roll_out(
    environment: Environment, controller: Controller, key: Array, shift: Factors
) -> tuple[Outcomes, Trace]:
    system = environment.system

    def period(carried: tuple[Episode, Any], _: None) -> tuple[Any, Any]:
        before, memory = carried
        observation = before.observation
        memory, action = controller.act(system, memory, observation)
        after, reward = environment.advance(before, action)
        plasma, trim = after.plasma, after.observation.trim
        row = Trace(
            live=~before.over,
            cue=observation.cue,
            signals=before.signals,
            score=observation.score,
            alarm=observation.alarm,
            command=commands(system.machine, observation.cue.demand, trim),
            current=plasma.current,
            density=plasma.density,
            heating=plasma.heating,
            energy=plasma.energy,
            proximity=proximity(after.params, plasma).max(),
        )
        return (after, memory), (reward, trim, row)

    start = environment.begin(key, shift), controller.reset()
    (last, _), (reward, trim, traces) = jax.lax.scan(period, start, length=environment.most_steps)
    seconds = system.period * last.steps
    outcomes: Any = (
        last.plasma.cause,
        system.period * jnp.sum(traces.energy / 1e6, where=traces.live),
        system.period * jnp.sum(traces.heating / 1e6, where=traces.live),
        reward.sum(),
        seconds,
        ~last.plasma.disrupted & (seconds < last.programme.duration - _EARLY),
        ~last.plasma.disrupted & (traces.proximity[-1] > 0.5),
        jnp.mean(trim, axis=0, where=traces.live[:, None]),
    )
    return Outcomes(*outcomes), traces
