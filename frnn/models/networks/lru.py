"""Linear recurrent units (Orvieto et al., 2023): a bank of damped oscillators in each block.

The recurrence h[t] = pole * h[t - 1] + drive[t] is linear and diagonal, so a chunk is solved in
parallel over time, yet streaming needs only one complex number a unit.
"""

import jax
import jax.numpy as jnp
from flax import nnx

from frnn.models.network import Network, NetworkSpec

_SHORTEST_MEMORY, _LONGEST_MEMORY = 2.0, 1000.0  # time steps, at the start of training
_FASTEST_TURN = 0.3  # radians a time step, likewise

Span = tuple[jax.Array, jax.Array]


class Block(nnx.Module):
    def __init__(self, spec: NetworkSpec, rngs: nnx.Rngs) -> None:
        width = spec.width
        self.log_memory = nnx.Param(
            jnp.log(jnp.geomspace(_SHORTEST_MEMORY, _LONGEST_MEMORY, width))
        )
        self.turn = nnx.Param(jax.random.uniform(rngs.params(), (width,), maxval=_FASTEST_TURN))
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.drive = nnx.Linear(width, 2 * width, use_bias=False, dtype=spec.dtype, rngs=rngs)
        self.read = nnx.Linear(3 * width, width, dtype=spec.dtype, rngs=rngs)
        self.mix = nnx.Linear(width, width, dtype=spec.dtype, rngs=rngs)

    def __call__(
        self, state: jax.Array, x: jax.Array, reset: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        damping = jnp.exp(-self.log_memory[...])[None, None]
        pole = jnp.exp(jax.lax.complex(-damping, self.turn[...][None, None]))
        gain = jnp.sqrt(-jnp.expm1(-2 * damping))  # gives every unit the same variance
        x = self.norm(x)
        drive = gain * jax.lax.complex(*jnp.split(self.drive(x).astype(jnp.float32), 2, axis=-1))
        spans = jax.lax.associative_scan(_compose, (jnp.where(reset[..., None], 0, pole), drive))
        _, h = _compose((jnp.ones_like(state)[None], state[None]), spans)
        return h[-1], self.mix(jax.nn.gelu(self.read(jnp.concatenate([h.real, h.imag, x], -1))))


def _compose(earlier: Span, later: Span) -> Span:
    """Join two spans of time, each h -> factor * h + sum. A zero factor forgets even a NaN."""
    (first, first_sum), (second, second_sum) = earlier, later
    return first * second, second * jnp.where(second == 0, 0, first_sum) + second_sum


class Lru(Network):
    reads = ("layers", "dropout")

    def __init__(self, spec: NetworkSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.embed = nnx.Linear(spec.features, spec.width, dtype=spec.dtype, rngs=rngs)
        self.blocks = nnx.List([Block(spec, rngs) for _ in range(spec.layers)])

    def init_state(self, batch: int) -> list[jax.Array]:
        return [jnp.zeros((batch, self.spec.width), jnp.complex64) for _ in self.blocks]

    def __call__(
        self, state: list[jax.Array], x: jax.Array, reset: jax.Array, key: jax.Array | None = None
    ) -> tuple[list[jax.Array], jax.Array]:
        x, carried = self.embed(x).astype(jnp.float32), []
        for depth, (block, before) in enumerate(zip(self.blocks, state, strict=True)):
            after, change = block(before, x, reset)
            carried.append(after)
            x += self.spec.drop(change, key, depth)
        return carried, x
