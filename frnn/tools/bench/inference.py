"""Times an untrained LSTM: on whole shots, and one time step at a time in C, ONNX and Python."""

import itertools
import re
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from frnn.evaluate import AlarmSettings
from frnn.export.c import c_files
from frnn.export.folder import write_export
from frnn.export.onnx_file import onnx_files, require_onnx, session_for
from frnn.export.reference import reference_episodes
from frnn.hardware.devices import replicate
from frnn.models.kernels.backend import RnnBackend, backend_for, scoring_backend
from frnn.models.model import NetworkModel
from frnn.models.objective import Objective
from frnn.models.scorer import NetworkScorer, patch_length
from frnn.models.settings import ModelSettings, TargetSettings
from frnn.predictor.health import CONDITIONS, HealthLimits, SignalLimits
from frnn.predictor.input_checks import InputStatistics
from frnn.predictor.predictor import Predictor, PredictorSpec
from frnn.predictor.step import StepSpec, predictor_step
from frnn.predictor.stream import Stream
from frnn.preprocess.batches import ShotInputs
from frnn.preprocess.normalise import Normaliser, NormaliserSettings, Scaling
from frnn.preprocess.recipe import ResolvedRecipe, SignalRecipe
from frnn.primitives.errors import InputError
from frnn.primitives.shot import Label, Shot, ShotId
from frnn.tools.bench import scratch_folder
from frnn.tools.bench.preprocess import COIL_RATE, COILS, FROM_COILS
from frnn.tools.bench.workload import FEATURES, WARNING, load_pytorch, milliseconds
from frnn.train.step import DTYPES, resolve_precision

_DT, _WARM_UP = 0.001, 200
_TARGET = TargetSettings(warning=WARNING)
_STATISTICS = ("median", "p99", "worst")


def bench_scoring(*, shots: int, steps: int, layers: int, width: int) -> dict[str, Any]:
    """Time scoring, from inputs and weights on the device to scores on the host.

    `ms` is in the precision of validation, and `fp32_ms` in that of final scores.
    """
    device, model = jax.local_devices()[0], ModelSettings(layers=layers, width=width)
    values = np.random.default_rng(0).standard_normal((shots, steps, FEATURES), np.float32)
    clock, missing = _DT * np.arange(steps), np.zeros((steps, FEATURES), bool)
    drawn = [Shot(ShotId("random", k), Label(), clock, x, missing) for k, x in enumerate(values)]
    normaliser = _unscaled(NormaliserSettings(type="var", mark_missing=False))
    precision = resolve_precision("auto", device)
    backends = {precision: backend_for(model, "auto", DTYPES[precision], device)}
    backends["fp32"] = scoring_backend(model, device)

    def time_product(backend: RnnBackend) -> float:
        network = NetworkModel(model, normaliser.inputs, Objective(_TARGET), backend)
        inputs = ShotInputs([steps] * shots, drawn.__getitem__, normaliser)
        scorer = NetworkScorer(network, inputs, [device])
        weights = replicate(network.initial_weights(0), [device])
        if not np.ptp(scorer.run(weights)[0]) > 0:
            raise RuntimeError("the scores that were to be timed are constant, or not numbers")
        return milliseconds(lambda: scorer.run(weights))

    times = {name: time_product(backend) for name, backend in backends.items()}
    peers = {}
    if pytorch := load_pytorch():
        length = patch_length(backends[precision])
        ready = pytorch.scorers(model, values, length, device.platform != "cpu")
        peers = {name: milliseconds(score) for name, score in ready.items()}
    return {
        "device": device.device_kind,
        "ms": times[precision],
        "fp32_ms": times["fp32"],
        "peers": peers,
        "shots": shots,
        "steps": steps,
        "layers": layers,
        "width": width,
        "precision": precision,
        "loop": backends[precision].kind,
        "fp32_loop": backends["fp32"].kind,
    }


def _unscaled(settings: NormaliserSettings, signals: int = FEATURES) -> Normaliser:
    scaling = Scaling(centre=(0,) * signals, gain=(1,) * signals)
    return Normaliser(settings=settings, channels=(1,) * signals, machines={}, pooled=scaling)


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
    with_coils = _untrained(step_spec.spec.model, coils=True)
    with scratch_folder() as folder:
        files = c_files(predictor_step(with_coils), reference_episodes(with_coils), "frnn")
        write_export(folder, files)
        times[f"C, with {len(COILS)} coils at {COIL_RATE / 1e3:g} kHz"] = _time_c(folder, steps)
    normalised = [{"x": np.resize(row["sample"], (1, 1, features)).astype("f4")} for row in rows]
    times |= {
        "ONNX Runtime": _time(_stepper(exported, 1), rows, steps),
        "ONNX Runtime, LSTM operators alone": _time(_stepper(bare, 2 * layers), normalised, steps),
        "Python stream": _time(lambda row: stream.step(**row), rows, steps),
    }
    return {"layers": layers, "width": width, "signals": FEATURES, "steps": steps, "us": times}


def _untrained(model: ModelSettings, coils: bool = False) -> StepSpec:
    keys: dict[str, Any] = {f"signal_{k}": {} for k in range(FEATURES)}
    if coils:
        keys |= FROM_COILS | {coil: {"keep": False, "rate": COIL_RATE} for coil in COILS}
    signals = {name: SignalRecipe(channels=1, max_age=_DT, **own) for name, own in keys.items()}
    recipe = ResolvedRecipe(dt=_DT, signals=signals)
    limits = SignalLimits(low=-9, high=9, faint=0.01, steps=dict.fromkeys(CONDITIONS, 3))
    health = HealthLimits(signals=dict.fromkeys(recipe.kept, limits), gaps=1)
    spec = PredictorSpec(
        recipe=recipe,
        inputs={"none": InputStatistics(fewest_steps=1, quantiles=(), limits=health)},
        normaliser=_unscaled(NormaliserSettings(), len(recipe.kept)),
        model=model,
        target=_TARGET,
        alarm=AlarmSettings(),
        simulated=True,
    )
    weights = NetworkModel(model, spec.normaliser.inputs, spec.objective).initial_weights(seed=0)
    return StepSpec(Predictor(spec, weights, threshold=0.5), spec.recipe, "none")


def _bare_lstm(features: int, layers: int, width: int) -> bytes:
    """Build ONNX Runtime's best case: its own LSTM operator, with no scaling, readout or alarm."""
    from onnx import TensorProto, helper, numpy_helper

    def port(name: str, size: int = width) -> Any:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, 1, size))

    random, nodes, weights = np.random.default_rng(0), [], []
    x, size, state = "x", features, []
    for k in range(layers):
        for name, columns in {"w": size, "r": width, "b": 2}.items():
            values = random.uniform(-1, 1, (1, 4 * width, columns)).astype("f4") / width**0.5
            values = values.reshape(1, -1) if name == "b" else values
            weights.append(numpy_helper.from_array(values, f"{name}{k}"))
        state += [f"h{k}", f"c{k}"]
        inputs = [x, f"w{k}", f"r{k}", f"b{k}", "", f"h{k}", f"c{k}"]
        x, size = f"next_h{k}", width
        nodes.append(helper.make_node("LSTM", inputs, ["", x, f"next_c{k}"], hidden_size=width))
    ports = [port("x", features), *map(port, state)]
    graph = helper.make_graph(nodes, "lstm", ports, [port(f"next_{s}") for s in state], weights)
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
