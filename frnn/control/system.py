"""The control system, from raw sample to commands. The simulation and the export both run it.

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

from frnn.control.observation import Cue, Observation, blank_observation, with_sample
from frnn.control.settings import ControlConfig, Limits
from frnn.plant import UNITS, Action, Machine
from frnn.predictor.folder import RunFolder
from frnn.predictor.ports import StepSpec
from frnn.predictor.predictor import Predictor
from frnn.predictor.step import predictor_step
from frnn.preprocess.calibrate import input_unit
from frnn.primitives.errors import InputError
from frnn.primitives.formatting import milliseconds

DEEPEST_CURRENT_CUT = 0.8


def next_trim(
    limits: Limits, machine: Machine, period: float, demand: Action, trim: Array, action: Array
) -> Array:
    """Move the trim for one period towards what the action asks for, within the rate limits.

    A NaN action asks for the programme. If the programme itself is NaN, the trim is held.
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
    """A trained predictor that is fed the plant's signals one time step at a time."""

    def __init__(self, predictor: Predictor, config: ControlConfig) -> None:
        """Raises InputError if the plant cannot feed this predictor."""
        spec = predictor.step_spec(f"simulated-{config.machine}", delay=True)
        self.trained = predictor
        self.period, self.signals = spec.recipe.dt, list(spec.measured)
        profiles = (signal for name, signal in spec.measured.items() if is_profile(name))
        self.profile_points = max((signal.channels or 0 for signal in profiles), default=0)
        if problem := self._mismatch(spec):
            raise InputError(
                f"{config.predictor}: {problem}; train one on shots from `frnn simulate`"
            )
        self._step = predictor_step(spec)

    def reset(self) -> Any:
        return jax.tree.map(jnp.asarray, self._step.state)

    def step(
        self, state: Any, time: Array, signals: Mapping[str, Array]
    ) -> tuple[Any, Array, Array]:
        """Give the new state, the score and the alarm, which stays on once it has sounded."""
        sample = jnp.concatenate([jnp.atleast_1d(signals[name]) for name in self.signals])
        inputs = {"time": time, "sample": sample, "age": jnp.zeros(len(self.signals))}
        with warnings.catch_warnings():
            # The step asks for float64, for a real machine's clocks and units. The plant has none.
            warnings.filterwarnings("ignore", "Explicitly requested dtype .*float64")
            state, outputs = self._step.function(state, inputs)
        return state, outputs["score"], outputs["alarm"]

    def _mismatch(self, spec: StepSpec) -> str | None:
        if not _SHORTEST_PERIOD <= self.period <= _LONGEST_PERIOD:
            return (
                f"steps every {milliseconds(self.period)}, and the control period must be from "
                f"{milliseconds(_SHORTEST_PERIOD)} to {milliseconds(_LONGEST_PERIOD)}"
            )
        for name, signal in spec.measured.items():
            if name not in UNITS:
                return f"needs the signal '{name}', which the plant does not measure"
            if input_unit(signal) not in ("", UNITS[name]):
                return f"takes {name} in {input_unit(signal)}, which is not the plant's unit"
            if (
                signal.channel is not None
                or signal.grid
                or (signal.channels or 1) != self.channels(name)
            ):
                return f"takes other channels of {name} than the plant measures"
        return None

    def channels(self, name: str) -> int:
        return self.profile_points if is_profile(name) else 1


def predictor_of(run: Path) -> Predictor:
    folder = RunFolder(run)
    folder.finished_metrics()
    return folder.read_predictor()


def is_profile(name: str) -> bool:
    return name.endswith("_profile")


class Memory(NamedTuple):
    """The control system's state. Checkpoints and exports store these field names."""

    view: Observation
    predictor: Any


@dataclass(frozen=True)
class System:
    """Each period: `sense`, let a controller turn the observation into an action, and `actuate`."""

    machine: Machine
    limits: Limits
    period: float
    predictor: OnlinePredictor | None
    """Without one the score is zero, and no alarm sounds."""

    def reset(self) -> Memory:
        return Memory(blank_observation(), self.predictor and self.predictor.reset())

    def sense(self, memory: Memory, signals: Mapping[str, Array], cue: Cue) -> Memory:
        observation = with_sample(memory.view, self.machine, self.period, signals, cue)
        if self.predictor is None:
            return Memory(observation, None)
        predictor, score, alarm = self.predictor.step(memory.predictor, cue.time, signals)
        return Memory(observation._replace(score=score, alarm=alarm), predictor)

    def actuate(self, memory: Memory, action: Array) -> tuple[Memory, Action]:
        observation, demand = memory.view, memory.view.cue.demand
        trim = next_trim(self.limits, self.machine, self.period, demand, observation.trim, action)
        return memory._replace(view=observation._replace(trim=trim)), commands(
            self.machine, demand, trim
        )
