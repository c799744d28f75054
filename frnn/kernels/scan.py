"""The time loop as a `lax.scan`, for every device, width and precision."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from frnn.kernels.arrays import GATES, LstmState, LstmWeights, weight_gradient

# On an accelerator a round of the loop costs more to launch than to compute.
_ACCELERATOR_UNROLL = 8

Result = tuple[LstmState, jax.Array]
Residuals = tuple[Callable[..., Any], jax.Array, jax.Array, jax.Array]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def scan_layer(
    on_cpu: bool, weights: LstmWeights, state: LstmState, x: jax.Array, reset: jax.Array
) -> Result:
    """As `lstm_layer`, with products in the type of x.

    Only what depends on the step before is inside the loop. Left to itself, JAX would also add up
    the weights' gradients there, in one small half-precision product a step.
    """
    return _forward(on_cpu, weights, state, x, reset)[0]


def _forward(
    on_cpu: bool, weights: LstmWeights, state: LstmState, x: jax.Array, reset: jax.Array
) -> tuple[Result, Residuals]:
    def operand(array: jax.Array) -> jax.Array:
        # A CPU has no fast half-precision product, but gets the same from rounded float32.
        return array.astype(x.dtype).astype(jnp.float32 if on_cpu else x.dtype)

    input_weights, hidden_weights = operand(weights.input), operand(weights.hidden)

    def step(state: LstmState, now: tuple[jax.Array, jax.Array]) -> tuple[LstmState, Any]:
        projected, reset = now
        state = state.cleared(reset)
        entering = operand(state.hidden)
        state = _advance(state.cell, projected + entering @ hidden_weights, weights.bias)
        return state, (state.hidden.astype(x.dtype), entering)

    def loop(state: LstmState, projected: jax.Array) -> tuple[Result, jax.Array]:
        unroll = 1 if on_cpu else _ACCELERATOR_UNROLL
        state, (output, entering) = jax.lax.scan(step, state, (projected, reset), unroll=unroll)
        return (state, output), entering

    inputs = operand(x)
    result, pull_back, entering = jax.vjp(loop, state, inputs @ input_weights, has_aux=True)
    return result, (pull_back, input_weights, inputs, entering)


def _backward(
    on_cpu: bool, residuals: Residuals, gradients: Result
) -> tuple[LstmWeights, LstmState, jax.Array, None]:
    pull_back, input_weights, inputs, entering = residuals
    state, sums = pull_back(gradients)
    weights = LstmWeights(
        weight_gradient(inputs, sums),
        weight_gradient(entering, sums),
        sums.sum(axis=(0, 1), dtype=jnp.float32),
    )
    return weights, state, (sums @ input_weights.T).astype(gradients[1].dtype), None


scan_layer.defvjp(_forward, _backward)


def _advance(cell: jax.Array, sums: jax.Array, bias: jax.Array) -> LstmState:
    i, f, g, o = jnp.split(sums.astype(jnp.float32) + bias[None], GATES, axis=-1)
    cell = jax.nn.sigmoid(f) * cell + jax.nn.sigmoid(i) * jnp.tanh(g)
    return LstmState(jax.nn.sigmoid(o) * jnp.tanh(cell), cell)
