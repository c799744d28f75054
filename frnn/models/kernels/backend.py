"""One recurrent layer over a chunk of time, and the choice of how its loop runs."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from frnn.models.kernels import fused
from frnn.models.kernels.build import BuildError
from frnn.models.kernels.cells import LSTM, Cell, LayerState, LayerWeights, Result
from frnn.models.kernels.scan import accelerator_layer, cpu_layer
from frnn.primitives.errors import InputError


@dataclass(frozen=True)
class RnnBackend:
    """How the time loop runs. The default works on every device; `fused` needs `choose_backend`."""

    kind: Literal["scan", "fused"] = "scan"
    dtype: DTypeLike = jnp.float32
    """Of the products; the cell state is float32 whatever this is."""
    reason: str = ""
    """Why this kind, as a phrase for the log."""
    platform: str = "cpu"
    """What the scan is tuned for."""


def choose_backend(
    wanted: Literal["auto", "fused", "scan"],
    width: int,
    dtype: DTypeLike,
    device: jax.Device,
    cell: Cell = LSTM,
) -> RnnBackend:
    """The fastest loop that can run here. Raises InputError if `fused` is wanted and cannot.

    The first choice of the fused loop for a cell, width and type compiles it, in seconds.
    """
    obstacle = (
        "it was asked for" if wanted == "scan" else _prepare_fused(cell, width, dtype, device)
    )
    if obstacle is None:
        return RnnBackend("fused", dtype, f"the {device.device_kind} can run it", device.platform)
    if wanted == "fused":
        raise InputError(f"the fused loop was asked for and cannot run: {obstacle}")
    return RnnBackend("scan", dtype, obstacle, device.platform)


def run_layer(
    cell: Cell,
    weights: LayerWeights,
    state: LayerState,
    x: jax.Array,
    reset: jax.Array,
    loop: RnnBackend,
) -> Result:
    """Map x (time, batch, features) to hidden states (time, batch, width) in `loop.dtype`.

    Where reset (time, batch) is true, that row's state is zeroed before the step.
    """
    x = x.astype(loop.dtype)
    if loop.kind == "fused" and reset.size:
        return fused.fused_layer(cell, weights, state, x, reset)
    scan = cpu_layer if loop.platform == "cpu" else accelerator_layer
    return scan(cell, weights, state, x, reset)


def _prepare_fused(cell: Cell, width: int, dtype: DTypeLike, device: jax.Device) -> str | None:
    """Make the fused loop ready, or say what stands in its way."""
    if device.platform != "gpu":
        return f"the device is a {device.platform.upper()}"
    try:
        architecture = round(10 * float(device.compute_capability))
    except (AttributeError, ValueError):
        return f"the {device.device_kind} is not an NVIDIA GPU"
    if architecture < fused.OLDEST_ARCHITECTURE:
        return f"the {device.device_kind} is older than the H100"
    if jnp.dtype(dtype) not in (jnp.float16, jnp.bfloat16):
        return "the fused kernel needs fp16 or bf16"
    if width > fused.WIDEST:
        return f"the fused kernel holds at most {fused.WIDEST} units, not {width}"
    try:
        fused.prepare(cell, width, dtype, architecture, device)
    except BuildError as error:
        return str(error)
    return None
