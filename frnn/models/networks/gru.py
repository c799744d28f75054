"""Stacked gated recurrent units, with the reset gate applied after the product, as in cuDNN."""

import jax
import jax.numpy as jnp
from flax import nnx

from frnn.models.network import Network, NetworkSpec

_UNROLL_ON_AN_ACCELERATOR = 8


class Layer(nnx.Module):
    def __init__(self, features: int, spec: NetworkSpec, rngs: nnx.Rngs) -> None:
        self.input = nnx.Linear(features, 3 * spec.width, dtype=spec.dtype, rngs=rngs)
        self.hidden = nnx.Linear(spec.width, 3 * spec.width, dtype=spec.dtype, rngs=rngs)
        self.input.bias = nnx.Param(jnp.repeat(jnp.array([0.0, spec.forget_bias, 0.0]), spec.width))
        self.unroll = 1 if spec.loop.platform == "cpu" else _UNROLL_ON_AN_ACCELERATOR

    def __call__(
        self, state: jax.Array, x: jax.Array, reset: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        def step(h: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            projected, reset = now
            h = jnp.where(reset[:, None], 0, h)
            x_r, x_z, x_n = jnp.split(projected.astype(jnp.float32), 3, axis=-1)
            h_r, h_z, h_n = jnp.split(self.hidden(h).astype(jnp.float32), 3, axis=-1)
            keep = jax.nn.sigmoid(x_z + h_z)
            h = keep * h + (1 - keep) * jnp.tanh(x_n + jax.nn.sigmoid(x_r + h_r) * h_n)
            return h, h

        return jax.lax.scan(step, state, (self.input(x), reset), unroll=self.unroll)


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
        carried = []
        for depth, (layer, before) in enumerate(zip(self.layers, state, strict=True)):
            after, x = layer(before, x, reset)
            carried.append(after)
            x = self.spec.drop(x, key, depth)
        return carried, x
