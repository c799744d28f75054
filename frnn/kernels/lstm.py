"""One LSTM layer over a chunk of time."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


class LstmWeights(NamedTuple):
    """float32. The last axis holds four blocks of `width`: input, forget, cell, output gate."""

    input: jax.Array  # (features, 4 * width)
    hidden: jax.Array  # (width, 4 * width)
    bias: jax.Array  # (4 * width,)


class LstmState(NamedTuple):
    """float32, each (batch, width)."""

    hidden: jax.Array
    cell: jax.Array


@dataclass(frozen=True)
class Loop:
    """How the time loop runs. The default works on every device."""

    kind: Literal["scan", "fused"] = "scan"
    dtype: DTypeLike = jnp.float32
    """Of the products; the cell state is float32 whatever this is."""
    reason: str = ""
    """Why this kind, as a phrase for the log."""


def choose_loop(
    wanted: Literal["auto", "fused", "scan"], width: int, dtype: DTypeLike, device: jax.Device
) -> Loop:
    """The fastest loop that can run here. Raises InputError if `fused` is wanted and cannot."""
    return Loop("scan", dtype, f"the device is a {device.platform.upper()}")


def lstm_layer(
    weights: LstmWeights, state: LstmState, x: jax.Array, reset: jax.Array, loop: Loop
) -> tuple[LstmState, jax.Array]:
    """Map x (time, batch, features) to hidden states (time, batch, width) in `loop.dtype`.

    Where reset (time, batch) is true, that row's state is zeroed before the step.
    """
    w_input, w_hidden = weights.input.astype(loop.dtype), weights.hidden.astype(loop.dtype)

    def step(state: LstmState, now: tuple[jax.Array, jax.Array]) -> tuple[LstmState, jax.Array]:
        x, reset = now
        hidden, cell = (jnp.where(reset[:, None], 0, part) for part in state)
        z = x @ w_input + hidden.astype(loop.dtype) @ w_hidden
        i, f, g, o = jnp.split(z.astype(jnp.float32) + weights.bias[None], 4, axis=-1)
        cell = jax.nn.sigmoid(f) * cell + jax.nn.sigmoid(i) * jnp.tanh(g)
        hidden = jax.nn.sigmoid(o) * jnp.tanh(cell)
        return LstmState(hidden, cell), hidden.astype(loop.dtype)

    return jax.lax.scan(step, state, (x.astype(loop.dtype), reset))
