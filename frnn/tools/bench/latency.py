"""Times one time step of a predictor in exported C, in ONNX Runtime and in Python."""

import itertools
import re
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from frnn.evaluate import AlarmSettings
from frnn.export.c import c_files
from frnn.export.folder import write_export
from frnn.export.onnx_file import onnx_files, require_onnx, session_for
from frnn.export.reference import reference_episodes
from frnn.models.model import NetworkModel
from frnn.models.settings import ModelSettings, TargetSettings
from frnn.predictor.predictor import Predictor, PredictorSpec
from frnn.predictor.step import StepSpec, predictor_step
from frnn.predictor.stream import Stream
from frnn.preprocess.normalise import Normaliser, NormaliserSettings, Scaling
from frnn.preprocess.recipe import ResolvedRecipe, SignalRecipe
from frnn.primitives.errors import InputError
from frnn.tools.bench import scratch_folder
from frnn.tools.bench.workload import FEATURES, WARNING

_DT, _WARM_UP = 0.001, 200
_STATISTICS = ("median", "p99", "worst")


def bench_latency(layers: int, width: int, steps: int) -> dict[str, Any]:
    """Return each route's median, 99th percentile and worst time in microseconds, under `us`.

    Every route but C is called from Python, and its times include that call.
    """
    require_onnx()
    step_spec = _untrained(ModelSettings(layers=layers, width=width))
    step, episodes = predictor_step(step_spec), reference_episodes(step_spec)
    exported = session_for(onnx_files(step, episodes, "frnn")["frnn.onnx"])
    features = step_spec.spec.normaliser.features
    bare, stream = session_for(_bare_lstm(features, layers, width)), Stream(step_spec)
    inputs = episodes[0].inputs
    rows = [{name: inputs[name][k, ...] for name in inputs} for k in range(len(inputs["time"]))]
    with scratch_folder() as folder:
        write_export(folder, c_files(step, episodes, "frnn"))
        times = {"C": _time_c(folder, steps)}
    normalised = [{"x": np.resize(row["sample"], (1, 1, features)).astype("f4")} for row in rows]
    times |= {
        "ONNX Runtime": _time(_stepper(exported, 1), rows, steps),
        "ONNX Runtime, LSTM operators alone": _time(_stepper(bare, 2 * layers), normalised, steps),
        "Python stream": _time(lambda row: stream.step(**row), rows, steps),
    }
    return {"layers": layers, "width": width, "signals": FEATURES, "steps": steps, "us": times}


def _untrained(model: ModelSettings) -> StepSpec:
    signals = {f"signal_{k}": SignalRecipe(channels=1, max_age=_DT) for k in range(FEATURES)}
    scaling = Scaling(centre=(0,) * FEATURES, gain=(1,) * FEATURES)
    spec = PredictorSpec(
        recipe=ResolvedRecipe(dt=_DT, signals=signals),
        normaliser=Normaliser(
            settings=NormaliserSettings(), channels=(1,) * FEATURES, machines={}, pooled=scaling
        ),
        model=model,
        target=TargetSettings(warning=WARNING),
        alarm=AlarmSettings(),
        simulated=True,
    )
    weights = NetworkModel(spec.model, spec.normaliser.inputs, spec.objective).initial_weights(
        seed=0
    )
    return StepSpec(Predictor(spec, weights, threshold=0.5), spec.recipe, "none")


def _bare_lstm(features: int, layers: int, width: int) -> bytes:
    """Build ONNX Runtime's best case: its own LSTM operator, with no scaling, readout or alarm."""
    from onnx import TensorProto, helper, numpy_helper

    def port(name: str, size: int = width) -> Any:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, 1, size))

    random, nodes, weights = np.random.default_rng(0), [], []
    before: list[str] = []
    after: list[str] = []
    x, size = "x", features
    for k in range(layers):
        for name, columns in {"w": size, "r": width, "b": 2}.items():
            values = random.uniform(-1, 1, (1, 4 * width, columns)).astype("f4") / width**0.5
            values = values.reshape(1, -1) if name == "b" else values
            weights.append(numpy_helper.from_array(values, f"{name}{k}"))
        old, new = [f"h{k}", f"c{k}"], [f"next_h{k}", f"next_c{k}"]
        inputs = [x, f"w{k}", f"r{k}", f"b{k}", "", *old]
        nodes.append(helper.make_node("LSTM", inputs, ["", *new], hidden_size=width))
        before += old
        after += new
        x, size = new[0], width
    ports = [port("x", features), *map(port, before)]
    graph = helper.make_graph(nodes, "lstm", ports, list(map(port, after)), weights)
    versions = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, ir_version=8, opset_imports=versions).SerializeToString()


def _stepper(session: Any, state_size: int) -> Callable[[dict[str, np.ndarray]], None]:
    """Return a function that runs one step, and feeds the last `state_size` outputs to the next."""
    names = [output.name for output in session.get_outputs()]
    state = {
        port.name: np.zeros(port.shape, np.float64 if "double" in port.type else np.float32)
        for port in session.get_inputs()[-state_size:]
    }

    def step(row: dict[str, np.ndarray]) -> None:
        state.update(zip(state, session.run(names, row | state)[-state_size:], strict=True))

    return step


def _time(step: Callable[[Any], object], rows: list[Any], steps: int) -> dict[str, float]:
    durations = []
    for row in itertools.islice(itertools.cycle(rows), _WARM_UP + steps):
        start = time.perf_counter_ns()
        step(row)
        durations.append(time.perf_counter_ns() - start)
    times = np.quantile(durations[_WARM_UP:], [0.5, 0.99, 1], method="higher") / 1e3
    return dict(zip(_STATISTICS, times.tolist(), strict=True))


def _time_c(folder: Path, steps: int) -> dict[str, float]:
    """Build, test and time the C with the export's own Makefile."""
    command = ["make", "-s", "-j1", "-C", str(folder), "test", "bench", f"STEPS={steps}"]
    try:
        done = subprocess.run(command, capture_output=True, text=True)
    except FileNotFoundError:
        raise InputError("timing the C needs make and a C compiler on the PATH") from None
    if done.returncode:
        raise InputError(f"the C could not be built and tested:\n{done.stdout}{done.stderr}")
    times = dict(re.findall(r"(\w+) ([\d.]+) us", done.stdout))
    return {name: float(times[name]) for name in _STATISTICS}
