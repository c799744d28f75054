"""One step of a predictor in exported C, in ONNX Runtime on one thread, and in Python."""

import itertools
import re
import subprocess
import tempfile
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
from frnn.models.kernels import RnnBackend
from frnn.models.settings import ModelSettings, TargetSettings
from frnn.predictor.predictor import Predictor, PredictorSpec
from frnn.predictor.step import StepSpec, predictor_step
from frnn.predictor.stream import Stream
from frnn.preprocess.normalise import Normaliser, NormaliserSettings, Scaling
from frnn.preprocess.recipe import ResolvedRecipe, SignalRecipe
from frnn.primitives.errors import InputError
from frnn.tools.bench.workload import FEATURES, WARNING

_DT, _WARM_UP = 0.001, 200
_FIGURES = ("median", "p99", "worst")


def bench_latency(layers: int, width: int, steps: int) -> dict[str, Any]:
    """Microseconds under `us`. All but the C's include a call from Python."""
    require_onnx()
    wiring = _untrained(ModelSettings(layers=layers, width=width))
    step, episodes = predictor_step(wiring), reference_episodes(wiring)
    exported = session_for(onnx_files(step, episodes, "frnn")["frnn.onnx"])
    features = wiring.design.normaliser.features
    bare, stream = session_for(_bare_lstm(features, layers, width)), Stream(wiring)
    fed = episodes[0].inputs
    rows = [{name: fed[name][k, ...] for name in fed} for k in range(len(fed["time"]))]
    with tempfile.TemporaryDirectory(prefix="frnn-") as folder:
        write_export(Path(folder), c_files(step, episodes, "frnn"))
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
    design = PredictorSpec(
        recipe=ResolvedRecipe(dt=_DT, signals=signals),
        normaliser=Normaliser(
            settings=NormaliserSettings(), channels=(1,) * FEATURES, machines={}, pooled=scaling
        ),
        model=model,
        target=TargetSettings(warning=WARNING),
        alarm=AlarmSettings(),
        simulated=True,
    )
    weights = design.blueprint(RnnBackend()).initial_weights(seed=0)
    return StepSpec(Predictor(design, weights, threshold=0.5), design.recipe, "none")


def _bare_lstm(features: int, layers: int, width: int) -> bytes:
    """The runtime at its best: its own fused operator, with no scaling, read-out or alarm."""
    from onnx import TensorProto, helper, numpy_helper

    def declared(name: str, size: int = width) -> Any:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, 1, size))

    random, nodes, weights = np.random.default_rng(0), [], []
    before, after, x, size = list[str](), list[str](), "x", features
    for k in range(layers):
        for name, shape in {"w": (size,), "r": (width,), "b": (2,)}.items():
            values = random.uniform(-1, 1, (1, 4 * width, *shape)).astype("f4") / width**0.5
            values = values.reshape(1, -1) if name == "b" else values
            weights.append(numpy_helper.from_array(values, f"{name}{k}"))
        old, new = [f"h{k}", f"c{k}"], [f"next_h{k}", f"next_c{k}"]
        inputs = [x, f"w{k}", f"r{k}", f"b{k}", "", *old]
        nodes.append(helper.make_node("LSTM", inputs, ["", *new], hidden_size=width))
        before, after, x, size = before + old, after + new, new[0], width
    ports = [declared("x", features), *map(declared, before)]
    graph = helper.make_graph(nodes, "lstm", ports, list(map(declared, after)), weights)
    versions = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, ir_version=8, opset_imports=versions).SerializeToString()


def _stepper(session: Any, carried: int) -> Callable[[dict[str, np.ndarray]], None]:
    """The last `carried` outputs are the last inputs of the next step."""
    names = [output.name for output in session.get_outputs()]
    state = {
        port.name: np.zeros(port.shape, np.float64 if "double" in port.type else np.float32)
        for port in session.get_inputs()[-carried:]
    }

    def step(row: dict[str, np.ndarray]) -> None:
        state.update(zip(state, session.run(names, row | state)[-carried:], strict=True))

    return step


def _time(step: Callable[[Any], object], rows: list[Any], steps: int) -> dict[str, float]:
    taken = []
    for row in itertools.islice(itertools.cycle(rows), _WARM_UP + steps):
        start = time.perf_counter_ns()
        step(row)
        taken.append(time.perf_counter_ns() - start)
    figures = np.quantile(taken[_WARM_UP:], [0.5, 0.99, 1], method="higher") / 1e3
    return dict(zip(_FIGURES, figures.tolist(), strict=True))


def _time_c(folder: str, steps: int) -> dict[str, float]:
    """By the export's own Makefile, and only once its test has passed."""
    command = ["make", "-s", "-j1", "-C", folder, "test", "bench", f"STEPS={steps}"]
    try:
        done = subprocess.run(command, capture_output=True, text=True)
    except FileNotFoundError:
        raise InputError("timing the C needs make and a C compiler on the PATH") from None
    if done.returncode:
        raise InputError(f"the C could not be built and tested:\n{done.stdout}{done.stderr}")
    figures = dict(re.findall(r"(\w+) ([\d.]+) us", done.stdout))
    return {name: float(figures[name]) for name in _FIGURES}
