"""How long the product's training step takes, beside the same step in other libraries."""

import importlib
import importlib.util
import logging
import os
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import ValidationError

from frnn.config import Config, TrainingSettings
from frnn.hardware.devices import first_replica, replicate
from frnn.models.kernels import (
    CELLS,
    LSTM,
    LayerState,
    LayerWeights,
    RnnBackend,
    choose_backend,
    run_layer,
)
from frnn.models.model import NetworkModel, backend_for
from frnn.models.objective import Objective
from frnn.models.settings import ModelSettings, TargetSettings
from frnn.preprocess.batches import BatchLayout
from frnn.primitives.errors import InputError
from frnn.tools.bench.stock_flax import prepare_flax
from frnn.tools.bench.workload import WARNING, Workload, milliseconds
from frnn.train.augment import SampleWeights
from frnn.train.loader import BatchIndices, Sampler
from frnn.train.step import DTYPES, Epoch, initial_state, make_step, resolve_precision

log = logging.getLogger(__name__)


_SIDE_ON_A_CPU, _SIDE = 512, 8192  # of a product that fills the device
_LEAST = 8  # units and sequences: too few for their arithmetic to count
_STEPS = 2048  # enough to hide the cost of a call
_ENDLESS = 2**30  # patches in an epoch that the timing never finishes


class ProductStep:
    """The step that training calls, with the shots and their indices already on the device.

    Creating this compiles, which threads can do side by side.
    """

    def __init__(self, work: Workload, backend: RnnBackend, device: jax.Device) -> None:
        target, (length, batch) = TargetSettings(warning=WARNING), work.indices.shape
        config = Config(model=work.model, target=target, optimiser=work.optimiser)
        model = NetworkModel(work.model, work.channels, Objective(target), backend)
        sampler = Sampler(BatchLayout.assign([_ENDLESS * length], 1, batch, length), range(1), 0)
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
        self.peak_bytes = self._compile()
        """The device memory that the step holds: its arguments, results and temporaries."""

    def _compile(self) -> int:
        lowered = self._step.lower(*self._carried, *self._fixed)  # type: ignore[attr-defined]
        sizes = lowered.compile().memory_analysis()
        given = sizes.argument_size_in_bytes - sizes.alias_size_in_bytes
        return given + sizes.output_size_in_bytes + sizes.temp_size_in_bytes

    def milliseconds(self) -> float:
        def update() -> None:
            self._carried = self._step(*self._carried, *self._fixed)

        elapsed = milliseconds(update, lambda: jax.block_until_ready(self._carried))
        progress = first_replica(self._carried[1])
        if not np.isfinite(progress.loss) or progress.skipped == progress.updates:
            raise RuntimeError("the step that was timed does not train")
        return elapsed


class Ceilings:
    """How fast a device multiplies, and how fast an RNN backend takes time steps that have no work.

    Creating this compiles, and `measure` then needs the device to itself.
    """

    def __init__(self, backend: RnnBackend, device: jax.Device) -> None:
        random, on_cpu = np.random.default_rng(0), device.platform == "cpu"
        self._side = _SIDE_ON_A_CPU if on_cpu else _SIDE
        idle = choose_backend(backend.kind, _LEAST, backend.dtype, device)

        def draw(*shape: int) -> jax.Array:
            return jax.device_put(random.random(shape, np.float32) - 0.5, device)

        def total(weights: LayerWeights, x: jax.Array, reset: jax.Array) -> jax.Array:
            state = LayerState(*jnp.zeros((2, _LEAST, _LEAST)))
            output = run_layer(LSTM, weights, state, x, reset, idle)[1]
            return output.sum(dtype=jnp.float32)

        square = draw(self._side, self._side).astype(jnp.float32 if on_cpu else backend.dtype)
        weights = LayerWeights(draw(1, 4 * _LEAST), draw(_LEAST, 4 * _LEAST), draw(4 * _LEAST))
        layer = weights, draw(_STEPS, _LEAST, 1), draw(_STEPS, _LEAST) > 0.49
        self._calls = (jax.jit(jnp.matmul), (square, square)), (jax.jit(jax.grad(total)), layer)
        self._results = [function(*arguments) for function, arguments in self._calls]

    def measure(self) -> dict[str, float]:
        """Give `tflops` of a large product, and `step_us` for one time step, forward and back."""
        product, steps = map(self._time, range(len(self._calls)))
        return {"tflops": 2 * self._side**3 / product / 1e9, "step_us": 1e3 * steps / _STEPS}

    def _time(self, index: int) -> float:
        function, arguments = self._calls[index]

        def call() -> None:
            self._results[index] = function(*arguments)

        return milliseconds(call, lambda: jax.block_until_ready(self._results))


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


def bench_step(**options: Any) -> dict[str, Any]:
    """Time one `Case` on the first device: `ms` for the product, and `peers` from name to ms.

    The result also holds `device`, `parameters`, `peak_mb`, `floors` in ms, the `ceilings` that
    they come from, and the options, with `auto` resolved.
    """
    case = Case(**options)
    return bench_steps([case], with_flax=[case])[0]


def bench_steps(cases: Sequence[Case], with_flax: Collection[Case]) -> list[dict[str, Any]]:
    """Compile for all cases at once, which takes most of the time, and then time each alone."""
    device = jax.local_devices()[0]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        trials = [pool.submit(_Trial, case, device, case in with_flax) for case in cases]
        ceilings = {}
        for trial in trials:
            if (kind := trial.result().kind) not in ceilings:
                ceilings[kind] = pool.submit(Ceilings, kind, device)
        has_pytorch = _load_pytorch()
    measured = {kind: ready.result().measure() for kind, ready in ceilings.items()}
    return [trial.result().time(measured[trial.result().kind], has_pytorch) for trial in trials]


class _Trial:
    def __init__(self, case: Case, device: jax.Device, with_flax: bool) -> None:
        model, training = _checked(case)
        precision = resolve_precision(training.precision, device)
        backend = backend_for(model, training.loop, DTYPES[precision], device)
        log.info("RNN backend: %s in %s, because %s", backend.kind, precision, backend.reason)
        self.kind = RnnBackend(backend.kind, backend.dtype)
        self._case, self._device = replace(case, precision=precision, loop=backend.kind), device
        self._work = Workload.draw(model, case.batch, case.length, case.profiles)
        self._product = ProductStep(self._work, backend, device)
        self._flax = prepare_flax(self._work) if with_flax else None

    def time(self, ceilings: dict[str, float], with_pytorch: bool) -> dict[str, Any]:
        ms = self._product.milliseconds()
        peers = _time_pytorch(self._work, self._device) if with_pytorch else {}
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
    model = {key: getattr(case, key) for key in ("type", "layers", "width")}
    training = {key: getattr(case, key) for key in ("batch", "length", "precision", "loop")}
    try:
        return ModelSettings.model_validate(model), TrainingSettings.model_validate(training)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{problem['loc'][0]}={problem['input']}: {problem['msg']}") from error


def _load_pytorch() -> bool:
    if importlib.util.find_spec("torch") is None:
        log.info("PyTorch is not installed, so its timings are left out")
        return False
    importlib.import_module("frnn.tools.bench.pytorch")
    return True


def _time_pytorch(work: Workload, device: jax.Device) -> dict[str, float]:
    from frnn.tools.bench.pytorch import time_pytorch

    peers = time_pytorch(work, on_gpu=device.platform != "cpu")
    if not peers:
        log.info("PyTorch cannot use the %s, so its timings are left out", device.device_kind)
    return peers
