"""The LSTM and the GRU in one form, so that each RNN backend is written once.

A cell turns four sums and its memory into a new memory and a hidden state. Each sum is a bias plus
a product with the layer's input, with the hidden state, or with both. cuda/cell.cuh has the same.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

SUMS = 4


class LayerWeights(NamedTuple):
    """The last axis of each float32 array holds a block of `width` for each gate, or each sum."""

    input: jax.Array  # (features, gates * width)
    hidden: jax.Array  # (width, gates * width)
    bias: jax.Array  # (4 * width,)


class LayerState(NamedTuple):
    """Both arrays are (batch, width) float32."""

    hidden: jax.Array
    cell: jax.Array
    """The memory. A GRU's equals its hidden state."""

    def cleared(self, rows: jax.Array) -> "LayerState":
        """Zero the state where rows (batch,) is true. Multiplying by zero would keep a NaN."""
        return LayerState(*(jnp.where(rows[:, None], 0, part) for part in self))


class Slopes(NamedTuple):
    """A time step's partial derivatives, which leave the backward pass a few multiplications."""

    by_sum: Sequence[jax.Array]
    """The memory's derivative by each sum, or the hidden state's if the sum is an output gate."""
    hidden_by_memory: jax.Array
    memory_by_memory: jax.Array


class Cell(NamedTuple):
    name: str
    advance: Callable[[Sequence[jax.Array], jax.Array], tuple[LayerState, Slopes]]
    """Takes the four sums and the memory before the time step, all (batch, width) float32."""
    fed: tuple[int, ...]
    """The sums that the blocks of the input's weights go to."""
    recalled: tuple[int, ...]
    """The sums that the blocks of the hidden state's weights go to."""
    output_gate: int | None
    """The sum that acts on the hidden state and not on the memory."""


def _lstm(sums: Sequence[jax.Array], before: jax.Array) -> tuple[LayerState, Slopes]:
    admit, keep, output = (jax.nn.sigmoid(sums[gate]) for gate in (0, 1, 3))
    candidate = jnp.tanh(sums[2])
    memory = keep * before + admit * candidate
    squashed = jnp.tanh(memory)
    hidden = output * squashed
    by_sum = [
        candidate * admit * (1 - admit),
        before * keep * (1 - keep),
        admit * (1 - candidate * candidate),
        hidden * (1 - output),
    ]
    return LayerState(hidden, memory), Slopes(by_sum, output * (1 - squashed * squashed), keep)


def _gru(sums: Sequence[jax.Array], before: jax.Array) -> tuple[LayerState, Slopes]:
    """The reset gate, `admit`, is applied after the product, as in cuDNN."""
    admit, keep, fed, recalled = jax.nn.sigmoid(sums[0]), jax.nn.sigmoid(sums[1]), *sums[2:]
    candidate = jnp.tanh(fed + admit * recalled)
    memory = candidate + keep * (before - candidate)
    by_fed = (1 - keep) * (1 - candidate * candidate)
    by_sum = [
        by_fed * recalled * admit * (1 - admit),
        (before - candidate) * keep * (1 - keep),
        by_fed,
        by_fed * admit,
    ]
    return LayerState(memory, memory), Slopes(by_sum, jnp.ones_like(keep), keep)


LSTM = Cell("lstm", _lstm, fed=(0, 1, 2, 3), recalled=(0, 1, 2, 3), output_gate=3)
GRU = Cell("gru", _gru, fed=(0, 1, 2), recalled=(0, 1, 3), output_gate=None)
CELLS = {cell.name: cell for cell in (LSTM, GRU)}

Result = tuple[LayerState, jax.Array]
"""The state after the last step, and the hidden states (time, batch, width)."""


def as_sums(blocks: jax.Array, sums: tuple[int, ...]) -> jax.Array:
    """Widen the last axis from a block for each of `sums` to four, the others being zero."""
    if len(sums) == SUMS:
        return blocks
    parts = dict(zip(sums, jnp.split(blocks, len(sums), axis=-1), strict=True))
    zero = jnp.zeros_like(parts[sums[0]])
    return jnp.concatenate([parts.get(index, zero) for index in range(SUMS)], axis=-1)


def weight_gradient(inputs: jax.Array, gradient: jax.Array) -> jax.Array:
    """Give a matrix's gradient from its inputs and its outputs' gradient, both (time, batch, ...).

    It is one large product, summed in float32, since so many terms can overflow float16.
    """
    # Else XLA merges a layer's two products, and copying their inputs together costs more.
    inputs, gradient = jax.lax.optimization_barrier((inputs, gradient))
    return jnp.tensordot(inputs, gradient, ((0, 1), (0, 1)), preferred_element_type="float32")
