"""The control system, from raw sample to commands. Simulation and the exported C run this alone.

An action is (3,) for current, gas and heating: -1 asks for the least allowed, 0 for the programme
and 1 for the most. A trim is (3,) too: how far the commands now lie from the programme, in the
shares that `Limits` uses.
"""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from frnn.control.observation import Cue, View, blank_view, with_sample
from frnn.control.settings import Limits
from frnn.plant import UNITS, Action, Machine
from frnn.predictor.folder import RunFolder
from frnn.predictor.ports import unit_fed
from frnn.predictor.predictor import Predictor
from frnn.predictor.step import StepSpec, predictor_step
from frnn.primitives.errors import InputError
from frnn.primitives.formatting import milliseconds

DEEPEST_CURRENT_CUT = 0.8


def next_trim(
    limits: Limits, machine: Machine, period: float, demand: Action, trim: Array, action: Array
) -> Array:
    """A period nearer to what the action asks for, as fast as the rate limits let it.

    An action that is no number asks for the programme, and under such a programme nothing moves.
    """
    action = jnp.where(jnp.isnan(action), 0, action)
    heating = demand.heating / machine.max_heating
    spare = jnp.minimum(1 - heating, limits.extra_heating)
    least = -jnp.array([DEEPEST_CURRENT_CUT, 1, heating])
    most = jnp.array([limits.extra_current, limits.extra_gas, spare])
    wanted = jnp.clip(action, -1, 1) * jnp.where(action < 0, -least, most)
    reach = period * jnp.array([limits.current_rate, limits.gas_rate, limits.heating_rate])
    return jnp.where(jnp.isnan(wanted), trim, trim + jnp.clip(wanted - trim, -reach, reach))


def commands(machine: Machine, demand: Action, trim: Array) -> Action:
    return Action(
        current=demand.current * (1 + trim[0]),
        gas=demand.gas * (1 + trim[1]),
        heating=jnp.clip(demand.heating + machine.max_heating * trim[2], 0, machine.max_heating),
    )


_SHORTEST_PERIOD, _LONGEST_PERIOD = 0.001, 0.05


class OnlinePredictor:
    def __init__(self, path: Path, machine: str) -> None:
        """Of a predictor.h5. Raises InputError if the plant cannot feed it."""
        self.predictor = Predictor.load(path)
        recipe = self.predictor.design.recipe
        wiring = StepSpec(self.predictor, recipe, f"simulated-{machine}", delay=True)
        self.period, self.signals = recipe.dt, list(wiring.measured)
        self.profile_points = max(how.channels or 0 for how in wiring.measured.values())
        self.profile_points *= any(map(is_profile, self.signals))
        if problem := self._misfit(wiring):
            raise InputError(f"{path}: {problem}; train one on shots from `frnn simulate`")
        self._step = predictor_step(wiring)

    def reset(self) -> Any:
        return jax.tree.map(jnp.asarray, self._step.state)

    def step(
        self, state: Any, time: Array, signals: Mapping[str, Array]
    ) -> tuple[Any, Array, Array]:
        """The state, the score and the alarm, which stays on once it has sounded."""
        sample = jnp.concatenate([jnp.atleast_1d(signals[name]) for name in self.signals])
        inputs = {"time": time, "sample": sample, "age": jnp.zeros(len(self.signals))}
        with warnings.catch_warnings():
            # The step asks for float64, for a real machine's clocks and units. The plant has none.
            warnings.filterwarnings("ignore", "Explicitly requested dtype .*float64")
            state, outputs = self._step.function(state, inputs)
        return state, outputs["score"], outputs["alarm"]

    def _misfit(self, wiring: StepSpec) -> str | None:
        if not _SHORTEST_PERIOD <= self.period <= _LONGEST_PERIOD:
            return (
                f"steps every {milliseconds(self.period)}, and the control period must be from "
                f"{milliseconds(_SHORTEST_PERIOD)} to {milliseconds(_LONGEST_PERIOD)}"
            )
        for name, how in wiring.measured.items():
            if name not in UNITS:
                return f"needs the signal '{name}', which the plant does not measure"
            if unit_fed(how) not in ("", UNITS[name]):
                return f"takes {name} in {unit_fed(how)}, which is not the plant's unit"
            if how.channel is not None or how.grid or (how.channels or 1) != self.channels(name):
                return f"takes other channels of {name} than the plant measures"
        return None

    def channels(self, name: str) -> int:
        return self.profile_points if is_profile(name) else 1


def predictor_of(run: Path) -> Path:
    """The predictor.h5 of a finished run."""
    folder = RunFolder(run)
    folder.read_record()
    if folder.read_metrics() is None:
        raise InputError(f"{run}: has not finished training, so has no predictor")
    return folder.predictor


def is_profile(name: str) -> bool:
    return name.endswith("_profile")


class Memory(NamedTuple):
    view: View
    predictor: Any


@dataclass(frozen=True)
class System:
    """Each period it calls `sense`, lets a controller turn the view into an action, and `obey`s."""

    machine: Machine
    limits: Limits
    period: float
    lookout: OnlinePredictor | None
    """Without one the score is zero, and no alarm sounds."""

    def reset(self) -> Memory:
        return Memory(blank_view(), self.lookout and self.lookout.reset())

    def sense(self, memory: Memory, signals: Mapping[str, Array], cue: Cue) -> Memory:
        view = with_sample(memory.view, self.machine, self.period, signals, cue)
        if self.lookout is None:
            return Memory(view, None)
        predictor, score, alarm = self.lookout.step(memory.predictor, cue.time, signals)
        return Memory(view._replace(score=score, alarm=alarm), predictor)

    def obey(self, memory: Memory, action: Array) -> tuple[Memory, Action]:
        view, demand = memory.view, memory.view.cue.demand
        trim = next_trim(self.limits, self.machine, self.period, demand, view.trim, action)
        return memory._replace(view=view._replace(trim=trim)), commands(self.machine, demand, trim)
