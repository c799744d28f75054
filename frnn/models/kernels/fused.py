"""The fused backend: a layer's recurrence as one CUDA kernel forwards and one backwards.

cuda/layout.cuh explains how it works.
"""

import ctypes
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from frnn.models.kernels import cells
from frnn.models.kernels.build import BuildError, Variant, build
from frnn.models.kernels.cells import SUMS, Cell, LayerState, LayerWeights, Result, as_sums

WIDEST = 256
"""Beyond this, the recurrent weights do not fit the registers of a cluster."""
OLDEST_ARCHITECTURE = 90
"""Clusters of thread blocks came with Hopper."""

_TILE = 8  # the kernel takes sequences and units in multiples of this
_SLOPES = 6  # float16 derivatives that the forward kernel keeps of each unit and step
_HANDLERS = ("score", "solo", "record", "reverse")

# Of the kernel that scores a large batch, cuda/solo.cuh:
_SOLO_WIDEST = 200
_SOLO_LEAST_BATCH = 1024  # about a tile for each multiprocessor; with fewer, clusters can be faster
_SPAN = 16  # rows of weights in one product, and the most features that it multiplies itself

Residuals = tuple[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array]


def prepare(
    cell: Cell, width: int, dtype: DTypeLike, architecture: int, device: jax.Device
) -> None:
    """Build, register and try the kernel that `fused_layer` will call. Raises BuildError."""
    variant = Variant(cell.name, _whole_tiles(width), jnp.dtype(dtype).name, architecture)
    _register(variant)
    _try_on(device, variant)


def fused_layer(
    cell: Cell, weights: LayerWeights, state: LayerState, x: jax.Array, reset: jax.Array
) -> Result:
    """Do as `run_layer` does, with products in the type of x.

    Padding costs nothing where batch and width are multiples of 8. A padded unit has zero
    weights, so it stays zero; a padded sequence is never read.
    """
    (steps, batch, features), width = x.shape, state.hidden.shape[1]
    rows, units = _whole_tiles(batch), _whole_tiles(width)
    weights = LayerWeights(
        _pad_gates(as_sums(weights.input, cell.fed), (features,), units),
        _pad_gates(as_sums(weights.hidden, cell.recalled), (units,), units),
        _pad_gates(weights.bias, (), units),
    )
    state = LayerState(*(_pad(part, rows, units) for part in state.cleared(reset[0])))
    # The kernel clears a state as it hands it on, which is one step before the reset.
    clear = _pad(reset[1:].astype(jnp.int32), steps, rows)
    state, output = _layer(cell.name, weights, state, _pad(x, steps, rows, features), clear)
    return LayerState(*(part[:batch, :width] for part in state)), output[:, :batch, :width]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _layer(
    cell: str, weights: LayerWeights, state: LayerState, x: jax.Array, clear: jax.Array
) -> Result:
    """Runs only when nothing is differentiated, and so keeps nothing for a backward pass."""
    (steps, batch, features), width = x.shape, state.hidden.shape[1]
    solo = batch >= _SOLO_LEAST_BATCH and width <= _SOLO_WIDEST
    folded = solo and features <= _SPAN
    inputs = _pad(x, steps, batch, _SPAN) if folded else x @ _interleave(weights.input, x.dtype)
    if solo:
        weights = weights._replace(hidden=_slices(weights, folded).astype(x.dtype))
    handler = "solo" if solo else "score"
    output, hidden, memory = _forward(handler, cell, weights, state, inputs, clear)
    return LayerState(hidden, memory), output


def _layer_forward(
    cell: str, weights: LayerWeights, state: LayerState, x: jax.Array, clear: jax.Array
) -> tuple[Result, Residuals]:
    input_weights = _interleave(weights.input, x.dtype)
    output, hidden, memory, entering, slopes = _forward(
        "record", cell, weights, state, x @ input_weights, clear
    )
    residuals = input_weights, weights.hidden, x, entering, slopes
    return (LayerState(hidden, memory), output), residuals


def _layer_backward(
    cell: str, residuals: Residuals, gradients: Result
) -> tuple[LayerWeights, LayerState, jax.Array, None]:
    input_weights, hidden_weights, x, entering, slopes = residuals
    last, output = gradients
    steps, batch, width = output.shape
    results = [
        jax.ShapeDtypeStruct((steps, batch, width * SUMS), x.dtype),
        jax.ShapeDtypeStruct((batch // _TILE, SUMS * width), jnp.float32),
        *[jax.ShapeDtypeStruct((batch, width), jnp.float32)] * 2,
    ]
    call = jax.ffi.ffi_call(
        _target("reverse", cell, width, x.dtype), results, vmap_method="sequential"
    )
    sums, bias, hidden, memory = call(output, *last, hidden_weights, slopes)
    weights = LayerWeights(
        _separate(cells.weight_gradient(x, sums)),
        _separate(cells.weight_gradient(entering, sums)),
        # Left free, XLA fuses this sum into the gradient's norm, and does both in one block.
        jax.lax.optimization_barrier(bias.sum(axis=0)),
    )
    return weights, LayerState(hidden, memory), sums @ input_weights.T, None


_layer.defvjp(_layer_forward, _layer_backward)


def _forward(
    handler: str,
    cell: str,
    weights: LayerWeights,
    state: LayerState,
    projected: jax.Array,
    clear: jax.Array,
) -> list[jax.Array]:
    width, dtype = state.hidden.shape[1], projected.dtype
    output = jax.ShapeDtypeStruct((*clear.shape, width), dtype)
    results = [output, *[jax.ShapeDtypeStruct(state.hidden.shape, jnp.float32)] * 2]
    if handler == "record":
        results += [output, jax.ShapeDtypeStruct((*clear.shape, width * _SLOPES), jnp.float16)]
    call = jax.ffi.ffi_call(_target(handler, cell, width, dtype), results, vmap_method="sequential")
    return list(call(projected, clear, weights.hidden, weights.bias, *state))


def _interleave(weights: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Put each unit's four gates side by side, so that a thread moves them in one access."""
    return weights.astype(dtype).reshape(len(weights), SUMS, -1).mT.reshape(weights.shape)


def _slices(weights: LayerWeights, folded: bool) -> jax.Array:
    """Order the weights as a warp's lanes in cuda/solo.cuh hand them to the tensor cores.

    Of 16 rows, a lane takes two pairs: 8 apart for the hidden state, and adjacent for the input.
    """
    width, columns = weights.hidden.shape
    hidden = _pad(weights.hidden, math.ceil(width / _SPAN) * _SPAN, columns)
    rows = hidden.reshape(-1, 2, 4, 2, columns).swapaxes(1, 2)
    if folded:
        rows = jnp.concatenate([rows, _pad(weights.input, _SPAN, columns).reshape(1, 4, 2, 2, -1)])
    # (slice, lane % 4, pair, row in it, gate // 2, gate % 2, group, lane // 4)
    apart = rows.reshape(-1, 4, 2, 2, 2, 2, width // _TILE, _TILE)
    return apart.transpose(6, 0, 4, 7, 1, 2, 5, 3).ravel()


def _separate(weights: jax.Array) -> jax.Array:
    return weights.reshape(len(weights), -1, SUMS).mT.reshape(weights.shape)


def _whole_tiles(size: int) -> int:
    return math.ceil(size / _TILE) * _TILE


def _pad(array: jax.Array, *shape: int) -> jax.Array:
    return jnp.pad(array, [(0, new - old) for new, old in zip(shape, array.shape, strict=True)])


def _pad_gates(weights: jax.Array, rows: tuple[int, ...], units: int) -> jax.Array:
    by_gate = weights.reshape(*weights.shape[:-1], SUMS, -1)
    return _pad(by_gate, *rows, SUMS, units).reshape(*rows, -1)


def _target(handler: str, cell: str, width: int, dtype: DTypeLike) -> str:
    return f"frnn_{handler}_{cell}_{width}_{jnp.dtype(dtype).name}"


@functools.cache  # XLA keeps a target for the life of the process
def _register(variant: Variant) -> None:
    path = build(variant)
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(f"the kernel does not load ({error}); delete it to rebuild") from error
    for handler in _HANDLERS:
        capsule = jax.ffi.pycapsule(getattr(library, f"frnn_{handler}"))
        target = _target(handler, variant.cell, variant.width, variant.dtype)
        jax.ffi.register_ffi_target(target, capsule, platform="CUDA")


@functools.cache
def _try_on(device: jax.Device, variant: Variant) -> None:
    """Run one time step, to find a driver older than the compiler while the scan can take over."""
    gates, zeros = SUMS * variant.width, functools.partial(np.zeros, dtype=np.float32)
    arguments = (
        LayerWeights(zeros((1, gates)), zeros((variant.width, gates)), zeros(gates)),  # type: ignore[arg-type]
        LayerState(*zeros((2, _TILE, variant.width))),
        zeros((1, _TILE, gates), dtype=jnp.dtype(variant.dtype)),
        zeros((1, _TILE), dtype=np.int32),
    )
    try:
        step = jax.jit(functools.partial(_forward, "score", variant.cell))
        jax.block_until_ready(step(*jax.device_put(arguments, device)))
    except jax.errors.JaxRuntimeError as error:
        raise BuildError(f"the kernel does not run here: {str(error).splitlines()[0]}") from error
