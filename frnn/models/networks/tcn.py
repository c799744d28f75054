"""A causal temporal convolutional network: residual blocks dilated 1, 2, 4 and so on.

With three taps a block, it sees the last 2 ** (layers + 1) - 1 time steps. Its state is the
recent input of each block, so it streams like a recurrent network.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from frnn.models.network import Network, NetworkSpec

_TAPS = 3


class TcnState(NamedTuple):
    played: jax.Array
    """(batch,) int32 time steps since the shot began, counted up to the longest reach.

    Checkpoints store this name.
    """
    histories: list[jax.Array]
    """The last inputs of each block, as (batch, reach, width)."""


class Block(nnx.Module):
    def __init__(self, dilation: int, spec: NetworkSpec, rngs: nnx.Rngs) -> None:
        self.delays = tuple(tap * dilation for tap in range(_TAPS))
        self.reach = self.delays[-1]
        self.convolve = nnx.Linear(_TAPS * spec.width, spec.width, dtype=spec.dtype, rngs=rngs)
        self.mix = nnx.Linear(spec.width, spec.width, dtype=spec.dtype, rngs=rngs)

    def __call__(
        self, history: jax.Array, x: jax.Array, age: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """A tap that would reach back before its shot began reads zero."""
        past = jnp.concatenate([history.swapaxes(0, 1), x])
        taps = [
            jnp.where(age[..., None] >= delay, past[self.reach - delay : len(past) - delay], 0)
            for delay in self.delays
        ]
        change = self.mix(jax.nn.relu(self.convolve(jnp.concatenate(taps, axis=-1))))
        return past[-self.reach :].swapaxes(0, 1), change


class Tcn(Network):
    reads = ("layers", "dropout")

    def __init__(self, spec: NetworkSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.embed = nnx.Linear(spec.features, spec.width, dtype=spec.dtype, rngs=rngs)
        self.blocks = nnx.List([Block(2**depth, spec, rngs) for depth in range(spec.layers)])

    def init_state(self, batch: int) -> TcnState:
        shapes = [(batch, block.reach, self.spec.width) for block in self.blocks]
        histories = [jnp.zeros(shape, self.spec.dtype) for shape in shapes]
        return TcnState(jnp.zeros(batch, jnp.int32), histories)

    def __call__(
        self, state: TcnState, x: jax.Array, reset: jax.Array, key: jax.Array | None = None
    ) -> tuple[TcnState, jax.Array]:
        step = jnp.arange(len(x))[:, None]
        age = step - jax.lax.cummax(jnp.where(reset, step, -state.played[None]), axis=0)
        x, histories = self.embed(x), []
        for depth, (block, before) in enumerate(zip(self.blocks, state.histories, strict=True)):
            after, change = block(before, x, age)
            histories.append(after)
            x += self.spec.drop(change, key, depth) / len(self.blocks) ** 0.5
        return TcnState(jnp.minimum(age[-1] + 1, self.blocks[-1].reach), histories), x
