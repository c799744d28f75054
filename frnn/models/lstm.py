"""Stacked LSTM layers under a linear read-out."""

import jax
import jax.numpy as jnp
from flax import nnx

from frnn.kernels import Loop, LstmState, LstmWeights, drop, lstm_layer
from frnn.models.network import Network
from frnn.models.settings import ModelSettings


class Layer(nnx.Module):
    def __init__(self, features: int, width: int, rngs: nnx.Rngs) -> None:
        bound = width**-0.5

        def uniform(rows: int) -> jax.Array:
            return jax.random.uniform(rngs.params(), (rows, 4 * width), minval=-bound, maxval=bound)

        self.input = nnx.Param(uniform(features))
        self.hidden = nnx.Param(uniform(width))
        # The forget gate starts open, so that early gradients reach far back in time.
        self.bias = nnx.Param(jnp.repeat(jnp.array([0.0, 1.0, 0.0, 0.0]), width))

    def weights(self) -> LstmWeights:
        return LstmWeights(self.input[...], self.hidden[...], self.bias[...])


class Lstm(Network):
    def __init__(self, settings: ModelSettings, features: int, loop: Loop, rngs: nnx.Rngs) -> None:
        self.width, self.dropout, self.loop = settings.width, settings.dropout, loop
        inputs = [features] + [settings.width] * (settings.layers - 1)
        self.layers = nnx.List([Layer(size, settings.width, rngs) for size in inputs])
        self.readout = nnx.Param(jax.random.normal(rngs.params(), (self.width,)) * self.width**-0.5)
        self.offset = nnx.Param(jnp.zeros(()))

    def init_state(self, batch: int) -> list[LstmState]:
        shape = (batch, self.width)
        return [LstmState(jnp.zeros(shape), jnp.zeros(shape)) for _ in self.layers]

    def __call__(
        self, state: list[LstmState], x: jax.Array, reset: jax.Array, key: jax.Array | None = None
    ) -> tuple[list[LstmState], jax.Array]:
        carried = []
        for depth, (layer, before) in enumerate(zip(self.layers, state, strict=True)):
            after, x = lstm_layer(layer.weights(), before, x, reset, self.loop)
            carried.append(after)
            if key is not None and self.dropout:
                x = drop(x, self.dropout, jax.random.fold_in(key, depth))
        # A sum rather than a matrix product, so that XLA fuses it with the dropout.
        weighted = x.astype(jnp.float32) * self.readout[...][None, None]
        return carried, weighted.sum(axis=-1) + self.offset[...]
