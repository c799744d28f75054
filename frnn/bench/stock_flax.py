"""The same training step from Flax's own LSTM in float32, as its documentation would write it."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from frnn.bench.workload import FEATURES, Workload, milliseconds
from frnn.models.settings import ModelSettings


class _Network(nnx.Module):
    def __init__(self, model: ModelSettings, rngs: nnx.Rngs) -> None:
        sizes = [FEATURES] + [model.width] * (model.layers - 1)
        cells = [nnx.OptimizedLSTMCell(size, model.width, rngs=rngs) for size in sizes]
        self.layers = nnx.List(
            [nnx.RNN(cell, time_major=True, return_carry=True, rngs=False) for cell in cells]
        )
        self.dropout = nnx.Dropout(model.dropout)
        self.readout = nnx.Linear(model.width, 1, rngs=rngs)

    def __call__(self, state: list[Any], x: jax.Array, rngs: nnx.Rngs) -> tuple[jax.Array, Any]:
        carried = []
        for layer, before in zip(self.layers, state, strict=True):
            after, x = layer(x, initial_carry=before)
            x = self.dropout(x, rngs=rngs)
            carried.append(after)
        return self.readout(x)[..., 0], carried


def time_flax(work: Workload) -> float:
    structure, weights = nnx.split(_Network(work.model, nnx.Rngs(0)))
    optimiser = optax.chain(
        optax.clip_by_global_norm(work.optimiser.clip), optax.adam(work.optimiser.learning_rate)
    )

    def loss(weights: Any, state: Any, key: jax.Array, patch: Any) -> tuple[jax.Array, Any]:
        x, sign, weight = patch
        output, state = nnx.merge(structure, weights)(state, x, nnx.Rngs(key))
        return jnp.sum(weight * jax.nn.softplus(-sign * output)), state

    def train(carried: Any, patch: Any) -> Any:
        weights, moments, state, key = carried
        key, dropout = jax.random.split(key)
        gradients, state = jax.grad(loss, has_aux=True)(weights, state, dropout, patch)
        change, moments = optimiser.update(gradients, moments)
        return optax.apply_updates(weights, change), moments, state, key

    shape = (work.rows.shape[1], work.model.width)
    state = [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(work.model.layers)]
    carried = (weights, optimiser.init(weights), state, jax.random.key(0))
    compiled, patch = jax.jit(train, donate_argnums=0), jax.device_put(work.patch())

    def step() -> None:
        nonlocal carried
        carried = compiled(carried, patch)

    return milliseconds(step, lambda: jax.block_until_ready(carried))
