"""FRNN's convolutional encoder: the profiles of one time step become a few features."""

from collections import defaultdict
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from frnn.models.settings import EncoderSettings

_FEWEST_POINTS = 4
"""The fewest that a block can convolve and pool. A shorter array bypasses the encoder."""


class Convolutions(nnx.Module):
    """Encodes the profiles that share a grid. Each block halves the points and the filters."""

    def __init__(
        self, points: int, depth: int, settings: EncoderSettings, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        """`depth` is the number of profiles."""
        self.wide, self.narrow = nnx.List[nnx.Linear](), nnx.List[nnx.Linear]()
        while len(self.wide) < settings.blocks and points >= _FEWEST_POINTS:
            filters = max(settings.filters >> len(self.wide), 1)
            self.wide.append(nnx.Linear(3 * depth, filters, dtype=dtype, rngs=rngs))
            self.narrow.append(nnx.Linear(filters, filters, dtype=dtype, rngs=rngs))
            points, depth = (points - 2) // 2, filters
        self.dtype = jnp.dtype(dtype)
        self.gather = nnx.Linear(points * depth, 4 * settings.width, dtype=dtype, rngs=rngs)
        self.squeeze = nnx.Linear(4 * settings.width, settings.width, dtype=dtype, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        """From (samples, points, profiles) to (samples, width)."""
        x = self._blocks(x) if self.dtype == jnp.float32 else self._blocks_in_half(x)
        return jax.nn.relu(self.squeeze(jax.nn.relu(self.gather(x.reshape(len(x), -1)))))

    def _blocks(self, x: jax.Array) -> jax.Array:
        for wide, narrow in zip(self.wide, self.narrow, strict=True):
            # As a product over three neighbours: XLA differentiates small convolutions slowly.
            neighbours = jnp.concatenate([x[:, :-2], x[:, 1:-1], x[:, 2:]], axis=-1)
            x = jax.nn.relu(narrow(jax.nn.relu(wide(neighbours))))
            x = jnp.maximum(x[:, :-1:2], x[:, 1::2])
        return x

    def _blocks_in_half(self, x: jax.Array) -> jax.Array:
        """The same in half precision, where a GPU spends its time on moving activations.

        With the samples last, every slice is a long run in memory.
        """
        x = x.astype(self.dtype).transpose(1, 2, 0)
        for wide, narrow in zip(self.wide, self.narrow, strict=True):
            kernel, depth = wide.kernel[...], x.shape[1]
            if wide.out_features < depth:  # then the products are fewer to move than the neighbours
                taps = jnp.concatenate(jnp.split(kernel, 3), axis=1)
                left, middle, right = jnp.split(_times(taps, x), 3, axis=1)
                x = left[:-2] + middle[1:-1] + right[2:]
            else:
                x = _times(kernel, jnp.concatenate([x[:-2], x[1:-1], x[2:]], axis=1))
            x = _times(narrow.kernel[...], _activate(wide, x))
            # Pooling commutes with the bias and the ReLU, and leaves them half as many values.
            pairs = x[: len(x) // 2 * 2].reshape(len(x) // 2, 2, *x.shape[1:])
            x = _activate(narrow, jnp.maximum(pairs[:, 0], pairs[:, 1]))
        return x.transpose(2, 0, 1)


def _times(kernel: jax.Array, x: jax.Array) -> jax.Array:
    """Multiply x (points, channels, samples) by a kernel (channels, filters)."""
    return jnp.einsum("pcs,pcf->pfs", x, _for_each_point(kernel, x))


def _activate(linear: nnx.Linear, x: jax.Array) -> jax.Array:
    return jax.nn.relu(x + _for_each_point(cast(nnx.Param, linear.bias)[...], x)[:, :, None])


def _for_each_point(weights: jax.Array, x: jax.Array) -> jax.Array:
    """Copy the weights before rounding, so that the points' gradients add up in float32."""
    return jnp.broadcast_to(weights, (len(x), *weights.shape)).astype(x.dtype)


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
