"""Stacked gated recurrent units, with the reset gate applied after the product, as in cuDNN."""

from typing import cast

import jax
import jax.numpy as jnp
from flax import nnx

from frnn.models.kernels.backend import run_layers
from frnn.models.kernels.cells import GRU, LayerState, LayerWeights, as_sums
from frnn.models.network import Network, NetworkSpec


class Layer(nnx.Module):
    def __init__(self, features: int, spec: NetworkSpec, rngs: nnx.Rngs) -> None:
        self.input = nnx.Linear(features, 3 * spec.width, rngs=rngs)
        self.hidden = nnx.Linear(spec.width, 3 * spec.width, rngs=rngs)
        self.input.bias = nnx.Param(jnp.repeat(jnp.array([0.0, spec.forget_bias, 0.0]), spec.width))

    def weights(self) -> LayerWeights:
        fed, recalled = (cast(nnx.Param, part.bias)[...] for part in (self.input, self.hidden))
        bias = as_sums(fed, GRU.fed) + as_sums(recalled, GRU.recalled)
        return LayerWeights(self.input.kernel[...], self.hidden.kernel[...], bias)


class Gru(Network):
    def __init__(self, spec: NetworkSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        inputs = [spec.features] + [spec.width] * (spec.layers - 1)
        self.layers = nnx.List([Layer(size, spec, rngs) for size in inputs])

    def init_state(self, batch: int) -> list[jax.Array]:
        return [jnp.zeros((batch, self.spec.width)) for _ in self.layers]

    def __call__(
        self, state: list[jax.Array], x: jax.Array, reset: jax.Array, key: jax.Array | None = None
    ) -> tuple[list[jax.Array], jax.Array]:
        weights, spec = [layer.weights() for layer in self.layers], self.spec
        before = [LayerState(hidden, hidden) for hidden in state]
        after, x = run_layers(
            GRU, weights, before, x, reset, spec.loop, lambda y, depth: spec.drop(y, key, depth)
        )
        return [own.cell for own in after], x
