"""A finished job's predictor, policy and limits as one step, for the exporters of `frnn.export`."""

from operator import itemgetter
from pathlib import Path
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from frnn.control.environment import BATCH, Environment, Seeds, trace
from frnn.control.folder import ControlFolder
from frnn.control.metrics import CAUTION, headline
from frnn.control.system import SIGNALS, Cue, Memory, System
from frnn.export.folder import exporter
from frnn.hardware.startup import start_jax
from frnn.plant import UNITS, Action
from frnn.primitives.formatting import milliseconds
from frnn.primitives.step import Arrays, Episode, Port, Step


def export_control(path: Path, out: Path, format: Literal["c", "onnx"], name: str) -> Path:
    """Gives the path of the header, or of the ONNX file."""
    write = exporter(out, format, name)
    start_jax("cpu")
    folder = ControlFolder(path)
    return write(controller_step(folder), reference_episodes(folder))


def controller_step(folder: ControlFolder) -> Step:
    config, metrics = folder.read_record().config, folder.read_metrics()
    environment, policy = Environment.of(config, folder.read_predictor()), folder.read_policy()
    system = environment.system
    about = (
        f"A controller for the SIMULATED tokamak '{config.machine}'. {CAUTION} Do not let it "
        "command one.",
        "The disruption predictor, the learnt policy and the rate limits are all inside. "
        f"Reset before each shot, then step once every {milliseconds(system.period)}. Training "
        f"assumed that a command arrives {milliseconds(system.period * environment.delay)} after "
        "its sample, and is held for a period.",
        headline(metrics),
    )
    channels, units = _channels(system), _units(system)
    starts = np.cumsum([0, *channels.values()])

    def function(state: Arrays, given: Arrays) -> tuple[Arrays, Arrays]:
        parts = jnp.split(given["sample"], starts[1:-1])
        signals = {name: part.squeeze() for name, part in zip(channels, parts, strict=True)}
        demand = Action(*(given["programme"] * units))
        cue = Cue(given["time"], given["time_left"], given["field"], demand)
        memory = system.sense(Memory(**state), signals, cue)
        memory, command = system.actuate(memory, policy.act(system, None, memory.view)[1])
        outputs = {"score": memory.view.score, "alarm": memory.view.alarm}
        return memory._asdict(), outputs | {"command": jnp.array(command) / units}

    actuators = (
        "current in MA",
        "gas in 1e22 electrons a second",
        f"heating as a share of the machine's {system.machine.max_heating / 1e6:g} MW",
    )
    labels = tuple(
        f"{name} in {UNITS[name]}" if UNITS[name] else name
        for name, count in channels.items()
        for _ in range(count)
    )
    gaps = "NaN or an infinity is a gap, over which the last good reading is held."
    inputs = (
        Port("time", "seconds since the shot began."),
        Port("time_left", "seconds until the programme ends."),
        Port("field", "the toroidal field in T."),
        Port("programme", "what the programme asks for now; must be finite.", labels=actuators),
        Port("sample", f"the signals, in this order and these units. {gaps}", labels=labels),
    )
    outputs = (
        Port("command", "For the actuators, in place of the programme:", labels=actuators),
        Port("score", "The predictor's; the lowest float while its alarm is not armed."),
        Port("alarm", "From the first score above the threshold until the next reset.", np.bool_),
    )
    state = jax.device_get(system.reset())._asdict()
    return Step(function, state, inputs, outputs, about, {"period": system.period}, tuple(state))


def reference_episodes(folder: ControlFolder) -> list[Episode]:
    """Rollouts of the tuning shots with the two lowest and the two highest peak scores."""
    config = folder.read_record().config
    environment, episodes = Environment.of(config, folder.read_predictor()), []
    system, keys = environment.system, Seeds.TUNING.keys(config.seed, np.arange(BATCH))
    traces = trace(environment, folder.read_policy(), keys)
    ranked = np.argsort(np.max(traces.score, axis=1, where=traces.live, initial=-np.inf))
    for shot in ranked[[0, 1, -2, -1]]:
        own = jax.tree.map(itemgetter((shot, traces.live[shot])), traces)
        inputs = {
            "time": own.cue.time,
            "time_left": own.cue.time_left,
            "field": own.cue.field,
            "programme": np.column_stack(own.cue.demand) / _units(system),
            "sample": np.column_stack([own.signals[name] for name in _channels(system)]),
        }
        command = np.column_stack(own.command) / _units(system)
        outputs = {"command": command, "score": own.score, "alarm": own.alarm}
        episodes.append(Episode(inputs, outputs))
    return episodes


def _channels(system: System) -> dict[str, int]:
    """The signals of a sample, in its order."""
    assert system.predictor
    return {name: system.predictor.channels(name) for name in [*SIGNALS, *system.predictor.signals]}


def _units(system: System) -> np.ndarray:
    """The units of the programme and the commands, in which a tolerance of 1e-4 is meaningful."""
    return np.array([1e6, 100, system.machine.max_heating], np.float32)
