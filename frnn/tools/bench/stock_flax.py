"""The benchmarks' training step, written with Flax's own cells in float32."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from frnn.tools.bench.workload import FEATURES, POINTS, PROFILES, Workload, milliseconds


class _Network(nnx.Module):
    def __init__(self, work: Workload, rngs: nnx.Rngs) -> None:
        model = work.model
        self.encoder = _encoder(work, rngs) if work.has_profiles else None
        kind = nnx.OptimizedLSTMCell if model.type == "lstm" else nnx.GRUCell
        sizes = [work.features] + [model.width] * (model.layers - 1)
        cells = [kind(size, model.width, rngs=rngs) for size in sizes]
        self.layers = nnx.List(
            [nnx.RNN(cell, time_major=True, return_carry=True, rngs=False) for cell in cells]
        )
        self.dropout = nnx.Dropout(model.dropout)
        self.readout = nnx.Linear(model.width, 1, rngs=rngs)

    def __call__(self, state: list[Any], x: jax.Array, rngs: nnx.Rngs) -> tuple[jax.Array, Any]:
        if self.encoder is not None:
            profiles = x[..., FEATURES:].reshape(*x.shape[:2], PROFILES, POINTS).mT
            x = jnp.concatenate([x[..., :FEATURES], self.encoder(profiles)], axis=-1)
        carried = []
        for layer, before in zip(self.layers, state, strict=True):
            after, x = layer(x, initial_carry=before)
            x = self.dropout(x, rngs=rngs)
            carried.append(after)
        return self.readout(x)[..., 0], carried


def _encoder(work: Workload, rngs: nnx.Rngs) -> nnx.Sequential:
    stack: list[Callable[..., Any]] = []
    for _, depth, filters in work.blocks():
        stack += [nnx.Conv(depth, filters, 3, padding="VALID", rngs=rngs), nnx.relu]
        stack += [nnx.Conv(filters, filters, 1, rngs=rngs), nnx.relu]
        stack.append(functools.partial(nnx.max_pool, window_shape=(2,), strides=(2,)))
    width = work.model.encoder.width
    stack += [lambda x: jax.lax.collapse(x, 2), nnx.Linear(work.pooled, 4 * width, rngs=rngs)]
    return nnx.Sequential(*stack, nnx.relu, nnx.Linear(4 * width, width, rngs=rngs), nnx.relu)


def prepare_flax(work: Workload) -> Callable[[], float]:
    """Compile the step, and return a function that times it in milliseconds."""
    structure, weights = nnx.split(_Network(work, nnx.Rngs(0)))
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

    shape = (work.indices.shape[1], work.model.width)
    state = [
        (jnp.zeros(shape), jnp.zeros(shape)) if work.model.type == "lstm" else jnp.zeros(shape)
        for _ in range(work.model.layers)
    ]
    carried = (weights, optimiser.init(weights), state, jax.random.key(0))
    compiled, patch = jax.jit(train, donate_argnums=0), jax.device_put(work.patch())

    def step() -> None:
        nonlocal carried
        carried = compiled(carried, patch)

    step()
    return lambda: milliseconds(step, lambda: jax.block_until_ready(carried))
