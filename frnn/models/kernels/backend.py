"""One recurrent layer over a chunk of time, and the choice of the RNN backend that runs it."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from frnn.hardware.devices import nvidia_architecture
from frnn.hardware.shards import shards_of
from frnn.models.kernels import fused
from frnn.models.kernels.build import BuildError
from frnn.models.kernels.cells import CELLS, LSTM, Cell, LayerState, LayerWeights, Result
from frnn.models.kernels.scan import accelerator_layer, cpu_layer
from frnn.models.settings import ModelSettings
from frnn.primitives.errors import InputError


@dataclass(frozen=True)
class RnnBackend:
    """How the recurrence runs. The default works anywhere, and `fused` needs `choose_backend`."""

    kind: Literal["scan", "fused"] = "scan"
    dtype: DTypeLike = jnp.float32
    """The type of the matrix products. The cell state is float32 whatever this is."""
    reason: str = ""
    """Why this kind was chosen, as a phrase for the log."""
    platform: str = "cpu"
    """The kind of device that the scan is tuned for."""
    kernels: fused.Kernels | None = None
    """Those of the fused backend, which have passed their trials on the device."""


def choose_backend(
    wanted: Literal["auto", "fused", "scan"],
    width: int,
    dtype: DTypeLike,
    device: jax.Device,
    cell: Cell = LSTM,
) -> RnnBackend:
    """Choose the fastest backend that can run here, or refuse if `fused` is wanted and cannot.

    The first choice of the fused backend for a cell, width and type compiles it, in seconds.
    """
    obstacle = "it was asked for" if wanted == "scan" else _obstacle_to_fused(width, dtype, device)
    if obstacle is None:
        try:
            kernels = fused.prepare(cell, width, dtype, nvidia_architecture(device), device)
        except BuildError as error:
            obstacle = str(error)
        else:
            reason = f"the {device.device_kind} can run it"
            if kernels.solo_obstacle:
                reason += f", but not its kernel for large batches: {kernels.solo_obstacle}"
            return RnnBackend("fused", dtype, reason, device.platform, kernels)
    if wanted == "fused":
        raise InputError(f"the fused backend was asked for and cannot run: {obstacle}")
    return RnnBackend("scan", dtype, obstacle, device.platform)


def run_layer(
    cell: Cell,
    weights: LayerWeights,
    state: LayerState,
    x: jax.Array,
    reset: jax.Array,
    backend: RnnBackend,
) -> Result:
    """Map x (time, batch, features) to hidden states (time, batch, width) in `backend.dtype`.

    Where reset (time, batch) is true, that row's state is zeroed before the time step.
    """
    x = x.astype(backend.dtype)
    if backend.kind == "fused" and reset.size:
        assert backend.kernels
        return fused.fused_layer(backend.kernels, cell, weights, state, x, reset)
    scan = cpu_layer if backend.platform == "cpu" else accelerator_layer
    return scan(cell, weights, state, x, reset)


def _obstacle_to_fused(width: int, dtype: DTypeLike, device: jax.Device) -> str | None:
    """Say what rules the fused backend out before it is built."""
    if shards_of(device) > 1:
        return "the layers are split over devices"
    if device.platform != "gpu":
        return f"the device is a {device.platform.upper()}"
    if not (architecture := nvidia_architecture(device)):
        return f"the {device.device_kind} is not an NVIDIA GPU"
    if architecture < fused.OLDEST_ARCHITECTURE:
        return f"the {device.device_kind} is older than the H100"
    if jnp.dtype(dtype) not in (jnp.float16, jnp.bfloat16):
        return "the fused kernel needs fp16 or bf16"
    if width > fused.WIDEST:
        return f"the fused kernel holds at most {fused.WIDEST} units, not {width}"
    return None


def backend_for(
    model: ModelSettings,
    wanted: Literal["auto", "fused", "scan"],
    dtype: DTypeLike,
    device: jax.Device,
) -> RnnBackend:
    """Choose the fastest RNN backend that can run on the device, with products in `dtype`."""
    if model.type in CELLS:
        return choose_backend(wanted, model.width, dtype, device, CELLS[model.type])
    reason = "the fused kernel is for the LSTM and the GRU"
    if wanted == "fused":
        raise InputError(f"training.loop is fused and model.type {model.type}, but {reason}")
    return RnnBackend("scan", dtype, reason, device.platform)


def scoring_backend(model: ModelSettings, device: jax.Device) -> RnnBackend:
    """Choose the fastest RNN backend that scores as exactly as float32 does."""
    return RnnBackend(platform=device.platform)
