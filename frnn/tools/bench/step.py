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

from frnn.config import TrainingSettings
from frnn.models.kernels import (
    CELLS,
    LSTM,
    LayerState,
    LayerWeights,
    RnnBackend,
    choose_backend,
    run_layer,
)
from frnn.models.model import backend_for
from frnn.models.settings import ModelSettings
from frnn.primitives.errors import InputError
from frnn.tools.bench.product import ProductStep
from frnn.tools.bench.stock_flax import prepare_flax
from frnn.tools.bench.workload import Workload, milliseconds
from frnn.train.step import DTYPES, resolve_precision

log = logging.getLogger(__name__)


_SIDE_ON_A_CPU, _SIDE = 512, 8192  # of a product that fills the device
_LEAST = 8  # units and sequences: too few for their arithmetic to count
_STEPS = 2048  # enough to hide the cost of a call


class Ceilings:
    """How fast a device multiplies, and how fast a kind of loop takes steps that have no work.

    Creating this compiles, and `measure` then needs the device to itself.
    """

    def __init__(self, loop: RnnBackend, device: jax.Device) -> None:
        random, on_cpu = np.random.default_rng(0), device.platform == "cpu"
        self._side = _SIDE_ON_A_CPU if on_cpu else _SIDE
        idle = choose_backend(loop.kind, _LEAST, loop.dtype, device)

        def draw(*shape: int) -> jax.Array:
            return jax.device_put(random.random(shape, np.float32) - 0.5, device)

        def total(weights: LayerWeights, x: jax.Array, reset: jax.Array) -> jax.Array:
            state = LayerState(*jnp.zeros((2, _LEAST, _LEAST)))
            output = run_layer(LSTM, weights, state, x, reset, idle)[1]
            return output.sum(dtype=jnp.float32)

        square = draw(self._side, self._side).astype(jnp.float32 if on_cpu else loop.dtype)
        weights = LayerWeights(draw(1, 4 * _LEAST), draw(_LEAST, 4 * _LEAST), draw(4 * _LEAST))
        layer = weights, draw(_STEPS, _LEAST, 1), draw(_STEPS, _LEAST) > 0.49
        self._calls = (jax.jit(jnp.matmul), (square, square)), (jax.jit(jax.grad(total)), layer)
        self._results = [function(*arguments) for function, arguments in self._calls]

    def measure(self) -> dict[str, float]:
        """`tflops` of a large product, and `step_us` for one time step, forward and back."""
        product, steps = map(self._time, range(len(self._calls)))
        return {"tflops": 2 * self._side**3 / product / 1e9, "step_us": 1e3 * steps / _STEPS}

    def _time(self, index: int) -> float:
        function, arguments = self._calls[index]

        def call() -> None:
            self._results[index] = function(*arguments)

        return milliseconds(call, lambda: jax.block_until_ready(self._results))


def floors(work: Workload, ceilings: dict[str, float]) -> dict[str, float]:
    """In milliseconds. The latency is of the longest chain of steps, were all layers overlapped."""
    chain = len(work.rows) + work.model.layers - 1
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
        loop = backend_for(model, training.loop, DTYPES[precision], device)
        log.info("Time loop: %s in %s, because %s", loop.kind, precision, loop.reason)
        self.kind = RnnBackend(loop.kind, loop.dtype)
        self._case, self._device = replace(case, precision=precision, loop=loop.kind), device
        self._work = Workload.draw(model, case.batch, case.length, case.profiles)
        self._product = ProductStep(self._work, loop, device)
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
