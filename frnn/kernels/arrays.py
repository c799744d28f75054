"""The weights and state of one LSTM layer, as both time loops take them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

GATES = 4


class LstmWeights(NamedTuple):
    """float32. The last axis holds four blocks of `width`: input, forget, cell, output gate."""

    input: jax.Array  # (features, 4 * width)
    hidden: jax.Array  # (width, 4 * width)
    bias: jax.Array  # (4 * width,)


class LstmState(NamedTuple):
    """float32, each (batch, width)."""

    hidden: jax.Array
    cell: jax.Array

    def cleared(self, rows: jax.Array) -> "LstmState":
        """Zero where rows (batch,) is true: by choice, since a zero factor would keep a NaN."""
        return LstmState(*(jnp.where(rows[:, None], 0, part) for part in self))


def weight_gradient(inputs: jax.Array, gradient: jax.Array) -> jax.Array:
    """Of a matrix applied at every step, from (time, batch, ...) of what went in and came back.

    One large product, summed in float32: the sum of so many terms can overflow float16.
    """
    # Else XLA merges a layer's two products, and copying their inputs together costs more.
    inputs, gradient = jax.lax.optimization_barrier((inputs, gradient))
    return jnp.tensordot(inputs, gradient, ((0, 1), (0, 1)), preferred_element_type="float32")
