"""Recurrent layers over a chunk of time, and the choice of the RNN backend that runs them."""

import functools
import logging
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from frnn.hardware.devices import nvidia_architecture
from frnn.hardware.shards import shards_of
from frnn.models.kernels.build import BuildError, Card, Variant
from frnn.models.kernels.cells import CELLS, LSTM, Cell, LayerState, LayerWeights, Result
from frnn.models.kernels.fused import fused_layer, fused_wavefront, whole_tiles
from frnn.models.kernels.library import Kernels
from frnn.models.kernels.scan import accelerator_layer, cpu_layer
from frnn.models.kernels.trials import prepare
from frnn.models.settings import ModelSettings
from frnn.primitives.errors import InputError

log = logging.getLogger(__name__)

WIDEST = 1024
"""Beyond this, no card's registers and shared memory hold the weights. Exact ones take twice."""
OLDEST_ARCHITECTURE = 80
"""The kernels' products and asynchronous copies came with the A100."""

_WIDEST_WITHIN_ROUNDING = 32
"""Tensor cores cut off their sums, and a long sum errs to one side. On a few long shots that moves
the scores of a trained network of 200 units by over 1e-4, so final scores do not risk it unasked.
"""
_CHOOSING = threading.Lock()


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
    kernels: Kernels | None = None
    """Those of the fused backend, which have passed their trials on the device."""


def choose_backend(
    wanted: Literal["auto", "fused", "scan"],
    width: int,
    dtype: DTypeLike,
    device: jax.Device,
    cell: Cell = LSTM,
    card: Card | None = None,
) -> RnnBackend:
    """Choose the fastest backend that can train here, or refuse if `fused` is wanted and cannot.

    The first choice of the fused backend for a cell, width and type compiles it, in seconds. With
    a `card`, the device stands in for that one.
    """
    obstacle = "it was asked for" if wanted == "scan" else _obstacle_to_fused(width, device)
    if not obstacle and jnp.dtype(dtype) not in (jnp.float16, jnp.bfloat16):
        obstacle = "the fused kernel trains in fp16 or bf16"
    scan = RnnBackend("scan", dtype, obstacle or "", device.platform)
    backend = scan if obstacle else _fused_or_scan(cell, width, dtype, device, card)
    if wanted == "fused" and backend.kind == "scan":
        raise InputError(f"the fused backend was asked for and cannot run: {backend.reason}")
    return backend


def backend_for(
    model: ModelSettings,
    wanted: Literal["auto", "fused", "scan"],
    dtype: DTypeLike,
    device: jax.Device,
    card: Card | None = None,
) -> RnnBackend:
    """Choose the fastest RNN backend that can train on the device, with products in `dtype`."""
    if model.type in CELLS:
        backend = choose_backend(wanted, model.width, dtype, device, CELLS[model.type], card)
        if kernels := backend.kernels:  # The members run at once, and so share the card.
            kernels = replace(kernels, wavefront_batch=kernels.wavefront_batch // model.ensemble)
        return replace(backend, kernels=kernels)
    reason = "the fused kernel is for the LSTM and the GRU"
    if wanted == "fused":
        raise InputError(f"training.loop is fused and model.type {model.type}, but {reason}")
    return RnnBackend("scan", dtype, reason, device.platform)


def scoring_backend(model: ModelSettings, device: jax.Device) -> RnnBackend:
    """Choose the fastest RNN backend that scores as exactly as float32 does. It may not train."""
    widest = WIDEST // 2 if os.environ.get("FRNN_LOOP") == "fused" else _WIDEST_WITHIN_ROUNDING
    if model.type not in CELLS or _obstacle_to_fused(model.width, device, widest):
        return RnnBackend(platform=device.platform)
    with _CHOOSING:
        return _exact_backend(CELLS[model.type], model.width, device)


@functools.cache
def _exact_backend(cell: Cell, width: int, device: jax.Device) -> RnnBackend:
    """Scoring asks again for every group of shots, and a build that failed is not repeated."""
    backend = _fused_or_scan(cell, width, jnp.float32, device)
    if backend.kind == "scan":
        log.info("Scoring with the scan, because %s", backend.reason)
    return backend


def _obstacle_to_fused(width: int, device: jax.Device, widest: int = WIDEST) -> str | None:
    """Say what rules the fused backend out before it is built."""
    if os.environ.get("FRNN_LOOP") == "scan":
        return "FRNN_LOOP asks for the scan"
    if shards_of(device) > 1:
        return "the layers are split over devices"
    if device.platform != "gpu":
        return f"the device is a {device.platform.upper()}"
    if not (architecture := nvidia_architecture(device)):
        return f"the {device.device_kind} is not an NVIDIA GPU"
    if architecture < OLDEST_ARCHITECTURE:
        return f"the {device.device_kind} is older than the A100"
    if width > widest:
        return f"the fused kernel holds at most {widest:,} units, not {width:,}"
    return None


def _fused_or_scan(
    cell: Cell, width: int, dtype: DTypeLike, device: jax.Device, card: Card | None = None
) -> RnnBackend:
    architecture = nvidia_architecture(device)
    card = card or Card(architecture, device.shared_memory_per_block_optin)
    variant = Variant(cell.name, whole_tiles(width), jnp.dtype(dtype).name, card, architecture)
    try:
        kernels = prepare(variant, device)
    except BuildError as error:
        return RnnBackend("scan", dtype, str(error), device.platform)
    reason = f"the {device.device_kind} can run it"
    if kernels.solo_obstacle:
        reason += f", but not its kernel for large batches: {kernels.solo_obstacle}"
    return RnnBackend("fused", dtype, reason, device.platform, kernels)


def run_layer(
    cell: Cell,
    weights: LayerWeights,
    state: LayerState,
    x: jax.Array,
    reset: jax.Array,
    backend: RnnBackend,
    is_hidden: bool = False,
) -> Result:
    """Map x (time, batch, features) to hidden states (time, batch, width) in `backend.dtype`.

    Where reset (time, batch) is true, that row's state is zeroed before the time step. `is_hidden`
    says that x is another layer's output, and so of about the size of one at most.
    """
    x = x.astype(backend.dtype)
    if backend.kind == "fused" and reset.size:
        assert backend.kernels
        return fused_layer(backend.kernels, cell, weights, state, x, reset, is_hidden)
    scan = cpu_layer if backend.platform == "cpu" else accelerator_layer
    return scan(cell, weights, state, x, reset)


def run_layers(
    cell: Cell,
    weights: Sequence[LayerWeights],
    states: Sequence[LayerState],
    x: jax.Array,
    reset: jax.Array,
    backend: RnnBackend,
    drop: Callable[[jax.Array, int], jax.Array],
) -> tuple[list[LayerState], jax.Array]:
    """Do as `run_layer` does for a stack of layers, two at a time if the GPU has room for both.

    `drop` is the dropout after the layer at some depth, and only scales each element.
    """
    kernels, (steps, batch), carried = backend.kernels, reset.shape, list[LayerState]()
    while (depth := len(carried)) < len(weights):
        if kernels and depth + 1 < len(weights) and reset.size and batch <= kernels.wavefront_batch:
            mask = drop(jnp.ones((steps, *states[depth].hidden.shape), backend.dtype), depth)
            two, x = slice(depth, depth + 2), x.astype(backend.dtype)
            after, x = fused_wavefront(kernels, cell, weights[two], states[two], x, reset, mask)
            carried += after
        else:
            state, x = run_layer(cell, weights[depth], states[depth], x, reset, backend, depth > 0)
            carried.append(state)
        x = drop(x, len(carried) - 1)
    return carried, x
