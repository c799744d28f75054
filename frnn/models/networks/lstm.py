"""Stacked LSTM layers."""

import jax
import jax.numpy as jnp
from flax import nnx

from frnn.models.kernels.backend import run_layers
from frnn.models.kernels.cells import LSTM, LayerState, LayerWeights
from frnn.models.network import Network, NetworkSpec


class Layer(nnx.Module):
    def __init__(self, features: int, spec: NetworkSpec, rngs: nnx.Rngs) -> None:
        width, bound = spec.width, spec.width**-0.5

        def uniform(rows: int) -> jax.Array:
            return jax.random.uniform(rngs.params(), (rows, 4 * width), minval=-bound, maxval=bound)

        self.input = nnx.Param(uniform(features))
        self.hidden = nnx.Param(uniform(width))
        self.bias = nnx.Param(jnp.repeat(jnp.array([0.0, spec.forget_bias, 0.0, 0.0]), width))

    def weights(self) -> LayerWeights:
        return LayerWeights(self.input[...], self.hidden[...], self.bias[...])


class Lstm(Network):
    def __init__(self, spec: NetworkSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        inputs = [spec.features] + [spec.width] * (spec.layers - 1)
        self.layers = nnx.List([Layer(size, spec, rngs) for size in inputs])

    def init_state(self, batch: int) -> list[LayerState]:
        shape = (batch, self.spec.width)
        return [LayerState(jnp.zeros(shape), jnp.zeros(shape)) for _ in self.layers]

    def __call__(
        self, state: list[LayerState], x: jax.Array, reset: jax.Array, key: jax.Array | None = None
    ) -> tuple[list[LayerState], jax.Array]:
        weights, spec = [layer.weights() for layer in self.layers], self.spec
        return run_layers(
            LSTM, weights, state, x, reset, spec.loop, lambda y, depth: spec.drop(y, key, depth)
        )
