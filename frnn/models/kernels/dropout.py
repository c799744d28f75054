"""Dropout with a mask so cheap that XLA can compute it inside whatever reads the values."""

import jax
import jax.numpy as jnp


def drop(x: jax.Array, rate: float, key: jax.Array) -> jax.Array:
    """Zero each element with probability `rate`, and scale the others to keep the mean.

    The mask is a keyed hash of the element's position.
    """
    bits = jnp.arange(x.size, dtype=jnp.uint32).reshape(x.shape)
    for word in jax.random.key_data(key):
        bits = _scramble(bits ^ word)
    return jnp.where(bits < jnp.uint32(int(rate * 2**32)), 0, x / (1 - rate))


def _scramble(bits: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: a bijection in which every bit flips about half of the others."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
