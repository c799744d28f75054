"""The fused backend: a layer's recurrence as one CUDA kernel forwards and one backwards.

cuda/layout.cuh explains how it works. Under `jax.vmap`, one launch serves all members.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from frnn.models.kernels import cells
from frnn.models.kernels.cells import SUMS, Cell, LayerState, LayerWeights, Result, as_sums
from frnn.models.kernels.library import TILE, Kernels, forward, reverse

SPAN = 16
"""The rows of weights in one product, and the most features that cuda/solo.cuh multiplies."""

_SOLO_LEAST_BATCH = 1024  # about a tile for each multiprocessor; with fewer, teams can be faster
_NARROW = 64  # rows of a matrix of weights whose products are too small to fill the GPU

Kept = tuple[LayerWeights, jax.Array, jax.Array, jax.Array]
"""For the backward pass: a layer's weights, its input, the states that entered, and the slopes."""
TwoResults = tuple[Sequence[LayerState], jax.Array]


def fused_layer(
    kernels: Kernels,
    cell: Cell,
    weights: LayerWeights,
    state: LayerState,
    x: jax.Array,
    reset: jax.Array,
    is_hidden: bool,
) -> Result:
    """Do as `run_layer` does, with products in the type of x.

    Padding costs nothing where batch and width are multiples of 8. A padded unit has zero
    weights, so it stays zero; a padded sequence is never read.
    """
    batch, width = state.hidden.shape
    (own,), (state,), x, clear = _padded(kernels, cell, [weights], [state], x, reset)
    if kernels.variant.is_exact:
        inputs = _project_exactly(x, own.input, is_hidden)
        ((output, *last),) = forward(kernels, "score", inputs, [own], [state], clear)
        state = LayerState(*last)
    else:
        state, output = _layer(kernels, own, state, x, clear)
    return LayerState(*(part[:batch, :width] for part in state)), output[:, :batch, :width]


def fused_wavefront(
    kernels: Kernels,
    cell: Cell,
    weights: Sequence[LayerWeights],
    states: Sequence[LayerState],
    x: jax.Array,
    reset: jax.Array,
    mask: jax.Array,
) -> TwoResults:
    """Run two layers at once. The lower one's output is multiplied by `mask`, of its shape."""
    batch, width = states[0].hidden.shape
    weights, states, x, clear = _padded(kernels, cell, weights, states, x, reset)
    mask = _pad(mask.astype(x.dtype), len(x), *states[0].hidden.shape)
    states, output = _wavefront(kernels, weights, states, x, clear, mask)
    return jax.tree.map(lambda part: part[:batch, :width], states), output[:, :batch, :width]


def whole_tiles(size: int) -> int:
    return math.ceil(size / TILE) * TILE


def _padded(
    kernels: Kernels,
    cell: Cell,
    weights: Sequence[LayerWeights],
    states: Sequence[LayerState],
    x: jax.Array,
    reset: jax.Array,
) -> tuple[list[LayerWeights], list[LayerState], jax.Array, jax.Array]:
    """Bring the arguments of successive layers into whole tiles, with four sums for either cell."""
    steps, (batch, width) = len(x), states[0].hidden.shape
    rows = math.ceil(batch / kernels.least_batch) * kernels.least_batch
    units, variant = whole_tiles(width), kernels.variant
    assert (cell.name, units, x.dtype.name) == (variant.cell, variant.width, variant.dtype)

    def pad(own: LayerWeights) -> LayerWeights:
        return LayerWeights(
            _pad_gates(as_sums(own.input, cell.fed), (whole_tiles(len(own.input)),), units),
            _pad_gates(as_sums(own.hidden, cell.recalled), (units,), units),
            _pad_gates(own.bias, (), units),
        )

    # The kernels read these as float32, which they are not if JAX was told to use 64 bits.
    weights, states = jax.tree.map(lambda part: part.astype(jnp.float32), (weights, states))
    states = [state.cleared(reset[0]) for state in states]
    return (
        list(map(pad, weights)),
        jax.tree.map(lambda part: _pad(part, rows, units), states),
        _pad(x, steps, rows, whole_tiles(x.shape[-1])),  # cuBLAS is faster on whole tiles too
        # The kernel clears a state as it hands it on, which is one step before the reset.
        _pad(reset[1:].astype(jnp.int32), steps, rows),
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _layer(
    kernels: Kernels, weights: LayerWeights, state: LayerState, x: jax.Array, clear: jax.Array
) -> Result:
    """Runs only when nothing is differentiated, and so keeps nothing for a backward pass."""
    steps, batch, features = x.shape
    solo = kernels.has_solo and batch >= _SOLO_LEAST_BATCH
    folded = solo and features <= SPAN
    inputs = _pad(x, steps, batch, SPAN) if folded else _project(x, weights.input)
    if solo:
        weights = weights._replace(hidden=slices(weights, folded).astype(x.dtype))
    handler = "solo" if solo else "score"
    (results,) = forward(kernels, handler, inputs, [weights], [state], clear)
    return LayerState(*results[1:]), results[0]


def _layer_forward(
    kernels: Kernels, weights: LayerWeights, state: LayerState, x: jax.Array, clear: jax.Array
) -> tuple[Result, Kept]:
    inputs = _project(x, weights.input)
    ((output, hidden, memory, entering, slopes),) = forward(
        kernels, "record", inputs, [weights], [state], clear
    )
    return (LayerState(hidden, memory), output), (weights, x, entering, slopes)


def _layer_backward(
    kernels: Kernels, kept: Kept, gradients: Result
) -> tuple[LayerWeights, LayerState, jax.Array, None]:
    (weights, *_, slopes), (last, output) = kept, gradients
    (results,) = reverse(kernels, [output], [last], [weights], [slopes])
    return *_gradients(kept, *results), None


_layer.defvjp(_layer_forward, _layer_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _wavefront(
    kernels: Kernels,
    weights: Sequence[LayerWeights],
    states: Sequence[LayerState],
    x: jax.Array,
    clear: jax.Array,
    mask: jax.Array,
) -> TwoResults:
    """Scoring takes the layers one after the other."""
    lower, between = _layer(kernels, weights[0], states[0], x, clear)
    upper, output = _layer(kernels, weights[1], states[1], between * mask, clear)
    return [lower, upper], output


def _wavefront_forward(
    kernels: Kernels,
    weights: Sequence[LayerWeights],
    states: Sequence[LayerState],
    x: jax.Array,
    clear: jax.Array,
    mask: jax.Array,
) -> tuple[TwoResults, tuple[Kept, Kept, jax.Array]]:
    projected = _project(x, weights[0].input)
    lower, upper = forward(kernels, "record_two", projected, weights, states, clear, mask)
    kept = (weights[0], x, lower[3], lower[4]), (weights[1], lower[0], upper[3], upper[4]), mask
    return ([LayerState(*lower[1:3]), LayerState(*upper[1:3])], upper[0]), kept


def _wavefront_backward(
    kernels: Kernels, kept: tuple[Kept, Kept, jax.Array], gradients: TwoResults
) -> tuple[list[LayerWeights], list[LayerState], jax.Array, None, None]:
    (below, above, mask), (lasts, output) = kept, gradients
    weights, slopes = (below[0], above[0]), (below[-1], above[-1])
    results = reverse(kernels, [mask, output], lasts, weights, slopes)
    lower, upper = _gradients(below, *results[0]), _gradients(above, *results[1])
    return [lower[0], upper[0]], [lower[1], upper[1]], lower[2], None, None


_wavefront.defvjp(_wavefront_forward, _wavefront_backward)


def _project(x: jax.Array, weights: jax.Array) -> jax.Array:
    """Give the input's share of the sums, as (time, batch, width * 4)."""
    return x @ _interleave(weights, x.dtype)


def _project_exactly(x: jax.Array, weights: jax.Array, is_hidden: bool) -> jax.Array:
    matrix = _interleave(weights, x.dtype)
    if not is_hidden:
        return jnp.matmul(x, matrix, precision="highest")
    # As in cuda/forward.cuh, three products of float16 terms stand in for one in float32, which
    # would take three times as long. Only hidden states are sure to lie within float16's range.
    (large, small), (rounded, rest) = _terms(x), _terms(matrix)
    x, matrix = jnp.dstack([small, large, large]), jnp.vstack([rounded, rest, rounded])
    return jnp.matmul(x, matrix, precision="default", preferred_element_type=jnp.float32)


def _terms(array: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Split float32 into its rounded value and what rounding left, both in float16."""
    rounded = jax.lax.reduce_precision(array, exponent_bits=5, mantissa_bits=10)
    return rounded.astype(jnp.float16), (array - rounded).astype(jnp.float16)


def _gradients(
    kept: Kept, sums: jax.Array, bias: jax.Array, hidden: jax.Array, memory: jax.Array
) -> tuple[LayerWeights, LayerState, jax.Array]:
    """From the backward kernel's results, give the gradients of weights, first state and input."""
    weights, x, entering, _ = kept
    changes = LayerWeights(
        _weight_gradient(x, sums),
        _weight_gradient(entering, sums),
        # Left free, XLA fuses this sum into the gradient's norm, and does both in one block.
        jax.lax.optimization_barrier(bias.sum(axis=0)),
    )
    return changes, LayerState(hidden, memory), sums @ _interleave(weights.input, x.dtype).T


def _weight_gradient(inputs: jax.Array, sums: jax.Array) -> jax.Array:
    if sums.shape[-1] > SUMS * _NARROW:
        return _separate(cells.weight_gradient(inputs, sums))
    # cuBLAS would give each member's long, narrow product to only a few multiprocessors.
    parts = math.gcd(16, math.prod(sums.shape[:2]))
    inputs, sums = (array.reshape(parts, 1, -1, array.shape[-1]) for array in (inputs, sums))
    return _separate(jax.vmap(cells.weight_gradient)(inputs, sums).sum(axis=0))


def slices(weights: LayerWeights, folded: bool) -> jax.Array:
    """Order the weights as a warp's lanes in cuda/solo.cuh hand them to the tensor cores.

    Of 16 rows, a lane takes two pairs: 8 apart for the hidden state, and adjacent for the input.
    """
    width, columns = weights.hidden.shape
    hidden = _pad(weights.hidden, math.ceil(width / SPAN) * SPAN, columns)
    rows = hidden.reshape(-1, 2, 4, 2, columns).swapaxes(1, 2)
    if folded:
        rows = jnp.concatenate([rows, _pad(weights.input, SPAN, columns).reshape(1, 4, 2, 2, -1)])
    # (slice, lane % 4, pair, row in it, gate // 2, gate % 2, group, lane // 4)
    apart = rows.reshape(-1, 4, 2, 2, 2, 2, width // TILE, TILE)
    return apart.transpose(6, 0, 4, 7, 1, 2, 5, 3).ravel()


def _interleave(weights: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Put each unit's four gates side by side, so that a thread moves them in one access."""
    return weights.astype(dtype).reshape(len(weights), SUMS, -1).mT.reshape(weights.shape)


def _separate(weights: jax.Array) -> jax.Array:
    return weights.reshape(len(weights), -1, SUMS).mT.reshape(weights.shape)


def _pad(array: jax.Array, *shape: int) -> jax.Array:
    return jnp.pad(array, [(0, new - old) for new, old in zip(shape, array.shape, strict=True)])


def _pad_gates(weights: jax.Array, rows: tuple[int, ...], units: int) -> jax.Array:
    by_gate = weights.reshape(*weights.shape[:-1], SUMS, -1)
    return _pad(by_gate, *rows, SUMS, units).reshape(*rows, -1)
