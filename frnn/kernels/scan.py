"""The time loop as a `lax.scan`, for every width and precision.

Both functions are as `lstm_layer`, with products in the type of x. They differ in what is fast.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from frnn.kernels.arrays import GATES, LstmState, LstmWeights, weight_gradient

# On an accelerator a round of the loop costs more to launch than to compute.
_UNROLL = 8

Result = tuple[LstmState, jax.Array]
Residuals = tuple[Callable[..., Any], jax.Array, jax.Array, jax.Array]


def cpu_layer(weights: LstmWeights, state: LstmState, x: jax.Array, reset: jax.Array) -> Result:
    """One product a step, with input and state side by side, so that the work stays in cache."""

    def rounded(*parts: jax.Array, axis: int) -> jax.Array:
        # A CPU has no fast half-precision product, but gets the same from rounded float32.
        return jnp.concatenate([part.astype(x.dtype) for part in parts], axis).astype(jnp.float32)

    matrix = rounded(weights.input, weights.hidden, axis=0)

    def step(state: LstmState, now: tuple[jax.Array, jax.Array]) -> Result:
        inputs, reset = now
        state = state.cleared(reset)
        state = _advance(state.cell, rounded(inputs, state.hidden, axis=1) @ matrix, weights.bias)
        return state, state.hidden.astype(x.dtype)

    return jax.lax.scan(step, state, (x, reset))


@jax.custom_vjp
def accelerator_layer(
    weights: LstmWeights, state: LstmState, x: jax.Array, reset: jax.Array
) -> Result:
    """Keeps in the loop only what depends on the step before; the rest is a few large products.

    Left to itself, JAX would add up the weights' gradients there too, and in half precision.
    """
    return _forward(weights, state, x, reset)[0]


def _forward(
    weights: LstmWeights, state: LstmState, x: jax.Array, reset: jax.Array
) -> tuple[Result, Residuals]:
    input_weights, hidden_weights = weights.input.astype(x.dtype), weights.hidden.astype(x.dtype)

    def step(state: LstmState, now: tuple[jax.Array, jax.Array]) -> tuple[LstmState, Any]:
        projected, reset = now
        state = state.cleared(reset)
        entering = state.hidden.astype(x.dtype)
        state = _advance(state.cell, projected + entering @ hidden_weights, weights.bias)
        return state, (state.hidden.astype(x.dtype), entering)

    def loop(state: LstmState, projected: jax.Array) -> tuple[Result, jax.Array]:
        state, (output, entering) = jax.lax.scan(step, state, (projected, reset), unroll=_UNROLL)
        return (state, output), entering

    result, pull_back, entering = jax.vjp(loop, state, x @ input_weights, has_aux=True)
    return result, (pull_back, input_weights, x, entering)


def _backward(
    residuals: Residuals, gradients: Result
) -> tuple[LstmWeights, LstmState, jax.Array, None]:
    pull_back, input_weights, x, entering = residuals
    state, sums = pull_back(gradients)
    bias = sums.sum(axis=(0, 1), dtype=jnp.float32)
    weights = LstmWeights(weight_gradient(x, sums), weight_gradient(entering, sums), bias)
    return weights, state, sums @ input_weights.T, None


accelerator_layer.defvjp(_forward, _backward)


@functools.partial(jax.checkpoint, prevent_cse=False)
def _advance(cell: jax.Array, sums: jax.Array, bias: jax.Array) -> LstmState:
    """The backward pass computes the gates again, which is faster than storing them."""
    i, f, g, o = jnp.split(sums.astype(jnp.float32) + bias[None], GATES, axis=-1)
    cell = jax.nn.sigmoid(f) * cell + jax.nn.sigmoid(i) * jnp.tanh(g)
    return LstmState(jax.nn.sigmoid(o) * jnp.tanh(cell), cell)
