"""Times the training step beside other libraries, for one network shape or a grid of shapes."""

import logging
import os
from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, fields, replace
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import DTypeLike
from pydantic import ValidationError

from frnn.config import Config, TrainingSettings
from frnn.evaluate import style
from frnn.hardware.devices import compile_ahead, first_replica, replicate
from frnn.models.kernels.backend import RnnBackend, backend_for, choose_backend, run_layer
from frnn.models.kernels.build import CARDS
from frnn.models.kernels.cells import CELLS, LSTM, LayerState, LayerWeights
from frnn.models.model import NetworkModel
from frnn.models.objective import Objective
from frnn.models.settings import ModelSettings, TargetSettings
from frnn.preprocess.batches import BatchLayout
from frnn.primitives.errors import InputError
from frnn.tools.bench.stock_flax import prepare_flax
from frnn.tools.bench.workload import WARNING, Workload, load_pytorch, milliseconds
from frnn.train.augment import SampleWeights
from frnn.train.samplers.sampler import BatchIndices
from frnn.train.samplers.sequential import SequentialSampler
from frnn.train.step import DTYPES, Epoch, initial_state, make_step, resolve_precision

log = logging.getLogger(__name__)

_SIDE_ON_A_CPU, _SIDE = 512, 8192  # of a product that fills the device
_LEAST = 8  # units and sequences: too few for their arithmetic to count
_STEPS = 2048  # enough to hide the cost of a call
_ENDLESS = 2**30  # patches in an epoch that the timing never finishes
_CUDNN = "pytorch_cudnn_fp16_graph"


class ProductStep:
    """The step that training calls, with the shots and their indices already on the device.

    Creating this compiles, which threads can do side by side.
    """

    def __init__(self, work: Workload, backend: RnnBackend, device: jax.Device) -> None:
        target, (length, batch) = TargetSettings(warning=WARNING), work.indices.shape
        config = Config(model=work.model, target=target, optimiser=work.optimiser)
        model = NetworkModel(work.model, work.channels, Objective(target), backend)
        layout = BatchLayout.assign([_ENDLESS * length], 1, batch, length)
        sampler = SequentialSampler(layout, range(1), 0)
        weights = model.initial_weights(seed=0)
        one_patch = BatchIndices(
            work.shots._replace(inputs=work.shots.inputs.astype(backend.dtype)),
            work.indices.T[:, None],
            seed=np.array(0, np.uint32),
        )
        epoch = Epoch(
            SampleWeights.plain(work.shots.shot[-1] + 1, sum(work.channels)),
            rates=np.array([work.optimiser.learning_rate], np.float32),
            loss_weight=np.array(1 / work.indices.size, np.float32),
        )
        self._step = make_step(config, model, sampler, [device])
        self._carried = replicate(initial_state(config, model, sampler, weights), [device])
        self._fixed = replicate((one_patch, epoch), [device])
        self.parameters = sum(weight.size for weight in weights.values())
        sizes: Any = compile_ahead(self._step, *self._carried, *self._fixed).memory_analysis()
        given = sizes.argument_size_in_bytes - sizes.alias_size_in_bytes
        self.peak_bytes = given + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
        """The device memory that the step holds: its arguments, results and temporaries."""

    def milliseconds(self) -> float:
        def update() -> None:
            self._carried = self._step(*self._carried, *self._fixed)

        elapsed = milliseconds(update, lambda: jax.block_until_ready(self._carried))
        progress = first_replica(self._carried[1])
        if not np.isfinite(progress.loss) or progress.skipped == progress.updates:
            raise RuntimeError("the step that was timed does not train")
        return elapsed


def _prepare_ceilings(backend: RnnBackend, device: jax.Device) -> Callable[[], dict[str, float]]:
    """Compile, and return a function that measures two limits once it has the device to itself.

    They are `tflops` of a large product, and `step_us` for an empty time step, forward and back.
    """
    random, on_cpu = np.random.default_rng(0), device.platform == "cpu"
    idle = choose_backend(backend.kind, _LEAST, backend.dtype, device)

    def draw(*shape: int) -> jax.Array:
        return jax.device_put(random.random(shape, np.float32) - 0.5, device)

    def total(weights: LayerWeights, x: jax.Array, reset: jax.Array) -> jax.Array:
        state = LayerState(*jnp.zeros((2, _LEAST, _LEAST)))
        return run_layer(LSTM, weights, state, x, reset, idle)[1].sum(dtype=jnp.float32)

    weights = LayerWeights(draw(1, 4 * _LEAST), draw(_LEAST, 4 * _LEAST), draw(4 * _LEAST))
    x, reset = draw(_STEPS, _LEAST, 1), draw(_STEPS, _LEAST) > 0.49
    tflops = prepare_product(jnp.float32 if on_cpu else backend.dtype, device)
    steps = _timer(jax.grad(total), weights, x, reset)
    return lambda: {"tflops": tflops(), "step_us": 1e3 * steps() / _STEPS}


def prepare_product(dtype: DTypeLike, device: jax.Device) -> Callable[[], float]:
    """Compile a large matrix product, and return a function that measures its TFLOP/s."""
    side = _SIDE_ON_A_CPU if device.platform == "cpu" else _SIDE
    square = np.random.default_rng(0).random((side, side), np.float32) - 0.5
    on_device = jax.device_put(square, device).astype(dtype)
    product = _timer(jnp.matmul, on_device, on_device)
    return lambda: 2 * side**3 / product() / 1e9


def _timer(function: Callable[..., Any], *arguments: Any) -> Callable[[], float]:
    """Compile a call, and return a function that times it in milliseconds."""
    compiled = jax.jit(function)
    latest = deque([compiled(*arguments)], maxlen=1)
    return lambda: milliseconds(
        lambda: latest.append(compiled(*arguments)), lambda: jax.block_until_ready(latest[0])
    )


def floors(work: Workload, ceilings: dict[str, float]) -> dict[str, float]:
    """Give two floors in ms. That of latency is the longest chain if all layers overlapped."""
    chain = len(work.indices) + work.model.layers - 1
    return {
        "arithmetic": work.operations() / ceilings["tflops"] / 1e9,
        "latency": chain * ceilings["step_us"] / 1e3,
    }


@dataclass(frozen=True)
class Case:
    """The options of `frnn bench step`."""

    type: str = "lstm"
    layers: int = 2
    width: int = 200
    batch: int = 128
    length: int = 128
    precision: str = "auto"
    loop: str = "auto"
    profiles: bool = False
    ensemble: int = 1
    as_: str | None = None
    """A card of `CARDS`, within whose limits the kernels must keep."""


CASES = (
    Case(),
    Case(batch=1024),
    Case(type="gru"),
    Case(profiles=True),
    Case(as_="a100"),
    Case(as_="a100", batch=1024),
    *(Case(width=width) for width in (384, 512, 1024)),
    *(Case(layers=1, width=32, ensemble=members) for members in (1, 8)),
    Case(layers=4, width=64, precision="bf16"),
    Case(layers=4, width=256),
    Case(loop="scan"),
    Case(precision="fp32"),
    Case(layers=4, width=1600),
)


def bench_steps(cases: Sequence[Case], with_flax: Collection[Case]) -> list[dict[str, Any]]:
    """Compile for all cases at once, which takes most of the time, and then time each alone.

    A result has `ms` for the product, `peers` and `floors` from name to ms, and the case's options
    with `auto` resolved.
    """
    device = jax.local_devices()[0]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        trials = [pool.submit(_Trial, case, device, case in with_flax) for case in cases]
        ceilings = {}
        for trial in trials:
            if (kind := trial.result().kind) not in ceilings:
                ceilings[kind] = pool.submit(_prepare_ceilings, kind, device)
        pytorch = load_pytorch()
    measured = {kind: ready.result()() for kind, ready in ceilings.items()}
    return [trial.result().time(measured[trial.result().kind], pytorch) for trial in trials]


class _Trial:
    """One case, compiled and ready to be timed."""

    def __init__(self, case: Case, device: jax.Device, with_flax: bool) -> None:
        model, training = _checked(case)
        precision = resolve_precision(training.precision, device)
        loop = "fused" if case.as_ else training.loop
        backend = backend_for(model, loop, DTYPES[precision], device, CARDS.get(case.as_ or ""))
        log.info("RNN backend: %s in %s, because %s", backend.kind, precision, backend.reason)
        self.kind = RnnBackend(backend.kind, backend.dtype)
        self._case, self._device = replace(case, precision=precision, loop=backend.kind), device
        self._work = Workload.draw(model, case.batch, case.length, case.profiles)
        self._product = ProductStep(self._work, backend, device)
        self._flax = prepare_flax(self._work) if with_flax and case.ensemble == 1 else None

    def time(self, ceilings: dict[str, float], pytorch: ModuleType | None) -> dict[str, Any]:
        ms = self._product.milliseconds()
        peers = {}
        if pytorch and self._case.ensemble == 1:  # The peers have no ensembles.
            peers = pytorch.time_steps(self._work, self._device.platform != "cpu")
        if self._flax:
            peers["flax_fp32"] = self._flax()
        return {
            "device": self._device.device_kind,
            "ms": ms,
            "peers": peers,
            **asdict(self._case),
            "parameters": self._product.parameters,
            "peak_mb": self._product.peak_bytes / 1e6,
            "floors": floors(self._work, ceilings),
            "ceilings": ceilings,
        }


def _checked(case: Case) -> tuple[ModelSettings, TrainingSettings]:
    if case.type not in CELLS:
        raise InputError(f"type={case.type}: should be {' or '.join(CELLS)}")
    model = {key: getattr(case, key) for key in ("type", "layers", "width", "ensemble")}
    training = {key: getattr(case, key) for key in ("batch", "length", "precision", "loop")}
    try:
        return ModelSettings.model_validate(model), TrainingSettings.model_validate(training)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{problem['loc'][0]}={problem['input']}: {problem['msg']}") from error


def bench_grid() -> dict[str, Any]:
    """Time every case. Each row is a result of `bench_steps`, and the `options` to repeat it."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        raise InputError("the grid would take hours on a CPU; time one shape with frnn bench step")
    results = bench_steps(CASES, with_flax=[Case()])
    rows = [{"options": options(case), **row} for case, row in zip(CASES, results, strict=True)]
    return {"device": device.device_kind, "rows": rows}


def options(case: Case) -> str:
    """Return the options of `frnn bench step` in which `case` differs from the defaults."""
    return " ".join(
        f"--{field.name}" if value is True else f"--{field.name.rstrip('_')} {value}"
        for field in fields(case)
        if (value := getattr(case, field.name)) != field.default
    )


def describe_grid(grid: dict[str, Any]) -> str:
    names = [row["options"] or "defaults" for row in grid["rows"]]
    width = max(map(len, names))
    lines = [
        f"Milliseconds per update on {grid['device']}; cuDNN is PyTorch in fp16 with a CUDA graph",
        f"{'':{width}}  loop     frnn   cuDNN speed-up arithmetic latency  parameters     MB",
    ]
    for name, row in zip(names, grid["rows"], strict=True):
        peer, floors = row["peers"].get(_CUDNN), row["floors"]
        comparison = f"{peer:7.3f} {peer / row['ms']:8.2f}" if peer else f"{'-':>7} {'-':>8}"
        lines.append(
            f"{name:{width}}  {row['loop']:5} {row['ms']:7.3f} {comparison}"
            f" {floors['arithmetic']:10.3f} {floors['latency']:7.3f}"
            f" {row['parameters']:11,} {row['peak_mb']:6,.0f}"
        )
    return "\n".join(lines)


def draw_grid(grid: dict[str, Any]) -> Figure:
    """Plot each shape's time with cuDNN's, and with the larger of its two lower bounds."""
    rows = grid["rows"]
    figure, axes = style.panel("Milliseconds per update", "", 1.2 + 0.22 * len(rows))
    place = axes.get_position()
    axes.set_position((0.47, place.y0, 0.5, place.height))
    series = (
        ("floor", "|", style.MUTED, [max(row["floors"].values()) for row in rows]),
        ("frnn", "o", style.BLUE, [row["ms"] for row in rows]),
        ("cuDNN", "x", style.ORANGE, [row["peers"].get(_CUDNN, float("nan")) for row in rows]),
    )
    for label, marker, colour, times in series:
        axes.plot(times, range(len(rows)), marker, color=colour, label=label)
    axes.set_yticks(range(len(rows)), map(_label, rows))
    axes.set(xscale="log", ylim=(len(rows) - 0.5, -0.5))
    axes.xaxis.set_major_formatter("{x:g}")
    style.add_legend(axes, columns=3)
    return figure


def _label(row: dict[str, Any]) -> str:
    words = [f"{row['layers']} x {row['width']} {row['type'].upper()}"]
    if row["batch"] != Case.batch:
        words.append(f"batch {row['batch']}")
    if row["profiles"]:
        words.append("profiles")
    if row["ensemble"] > 1:
        words.append(f"{row['ensemble']} members")
    if row["as_"]:
        words.append(f"as {row['as_'].upper()}")
    if row["precision"] != "fp16":
        words.append(row["precision"])
    if row["loop"] == "scan":
        words.append("scan")
    return ", ".join(words)
