"""Training inputs made worse, so that a noisy or dead diagnostic degrades a prediction gently."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np


@dataclass(frozen=True)
class Augmentation:
    """The default changes nothing, and costs nothing."""

    channels: tuple[int, ...] = ()
    """Of each signal. Inputs beyond them are the signals' flags for gaps."""
    noise: float = 0.0
    """Its standard deviation, in normalised units."""
    drops_signals: bool = False

    def __call__(self, x: jax.Array, dead: jax.Array, key: jax.Array) -> jax.Array:
        """x is (time, batch, features), and dead (time, batch, signals)."""
        if not (self.noise or self.drops_signals):
            return x
        values, flags = jnp.split(x, [sum(self.channels)], axis=-1)
        if self.noise:
            # Uniform, which serves as well as normal and is several times cheaper to draw.
            bound = self.noise * 3**0.5
            values += jax.random.uniform(key, values.shape, values.dtype, -bound, bound)
        if self.drops_signals:  # just what the normaliser makes of an absent signal
            owner = np.repeat(np.arange(len(self.channels)), self.channels)
            values = jnp.where(dead[..., owner], 0, values)
            flags = jnp.where(dead, 1, flags) if flags.size else flags
        return jnp.concatenate([values, flags], axis=-1)
