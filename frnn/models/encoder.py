"""FRNN's convolutional encoder: the profiles of one time step become a few features."""

from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from frnn.models.settings import EncoderSettings

_FEWEST_POINTS = 4
"""That a block can convolve and pool. A shorter array goes to the network as it is."""


class Convolutions(nnx.Module):
    """Over profiles that share a grid. Each block halves the points and the filters."""

    def __init__(
        self,
        points: int,
        profiles: int,
        settings: EncoderSettings,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        self.wide, self.narrow, depth = nnx.List[nnx.Linear](), nnx.List[nnx.Linear](), profiles
        while len(self.wide) < settings.blocks and points >= _FEWEST_POINTS:
            filters = max(settings.filters >> len(self.wide), 1)
            self.wide.append(nnx.Linear(3 * depth, filters, dtype=dtype, rngs=rngs))
            self.narrow.append(nnx.Linear(filters, filters, dtype=dtype, rngs=rngs))
            points, depth = (points - 2) // 2, filters
        self.gather = nnx.Linear(points * depth, 4 * settings.width, dtype=dtype, rngs=rngs)
        self.squeeze = nnx.Linear(4 * settings.width, settings.width, dtype=dtype, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        """From (samples, points, profiles) to (samples, width)."""
        for wide, narrow in zip(self.wide, self.narrow, strict=True):
            # As a product over three neighbours: XLA differentiates small convolutions slowly.
            neighbours = jnp.concatenate([x[:, :-2], x[:, 1:-1], x[:, 2:]], axis=-1)
            x = jax.nn.relu(narrow(jax.nn.relu(wide(neighbours))))
            x = jnp.maximum(x[:, :-1:2], x[:, 1::2])
        return jax.nn.relu(self.squeeze(jax.nn.relu(self.gather(x.reshape(len(x), -1)))))


class ProfileEncoder(nnx.Module):
    """Replaces the profiles among the inputs by their encoding, after the other inputs."""

    def __init__(
        self, channels: tuple[int, ...], settings: EncoderSettings, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        """`channels` gives the width of each input, in order."""
        grids: dict[int, list[tuple[int, int]]] = defaultdict(list)
        plain: list[tuple[int, int]] = []
        for size, end in zip(channels, np.cumsum(channels).tolist(), strict=True):
            encoded = size >= _FEWEST_POINTS and settings.blocks
            (grids[size] if encoded else plain).append((end - size, end))
        self.plain, self.grids = tuple(plain), tuple(map(tuple, grids.values()))
        self.stacks = nnx.List(
            [Convolutions(size, len(spans), settings, dtype, rngs) for size, spans in grids.items()]
        )
        self.features = sum(end - start for start, end in plain) + settings.width * len(grids)

    def __call__(self, x: jax.Array) -> jax.Array:
        if not self.grids:
            return x
        rows = x.reshape(-1, x.shape[-1])
        parts = [rows[:, start:end] for start, end in self.plain]
        for stack, spans in zip(self.stacks, self.grids, strict=True):
            parts.append(stack(jnp.stack([rows[:, start:end] for start, end in spans], axis=-1)))
        return jnp.concatenate(parts, axis=-1).reshape(*x.shape[:-1], -1)
