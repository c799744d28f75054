"""Training inputs made worse, so that a noisy or dead diagnostic degrades a prediction gently."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from frnn.train.emphasis import Emphasis


@dataclass(frozen=True)
class Augmentation:
    """The default changes nothing, and costs nothing."""

    channels: tuple[int, ...] = ()
    """Of each signal. Inputs beyond them are the signals' flags for gaps."""
    noise: float = 0.0
    """Its standard deviation, in normalised units."""
    per_shot: bool = False
    """Whether shots have dead signals or offsets."""

    def __call__(self, x: jax.Array, emphasis: Emphasis, key: jax.Array) -> jax.Array:
        """From x (time, batch, features) to the same, or to that for each member.

        `emphasis` is that of each step's shot.
        """
        if not (self.noise or self.per_shot):
            return x
        keys = jax.random.split(key, emphasis.dead.shape[2])
        dead, offset = jnp.asarray(emphasis.dead), jnp.asarray(emphasis.offset)
        return jax.vmap(self._worsen, (None, 2, 2, 0))(x, dead, offset, keys)

    def _worsen(
        self, x: jax.Array, dead: jax.Array, offset: jax.Array, key: jax.Array
    ) -> jax.Array:
        values, flags = jnp.split(x, [sum(self.channels)], axis=-1)
        if self.noise:
            # Uniform, which serves as well as normal and is several times cheaper to draw.
            bound = self.noise * 3**0.5
            values += jax.random.uniform(key, values.shape, values.dtype, -bound, bound)
        if self.per_shot:
            owner = np.repeat(np.arange(len(self.channels)), self.channels)
            values += offset[..., owner].astype(values.dtype)
            # A dead signal becomes just what the normaliser makes of an absent one.
            values = jnp.where(dead[..., owner], 0, values)
            flags = jnp.where(dead, 1, flags) if flags.size else flags
        return jnp.concatenate([values, flags], axis=-1)
