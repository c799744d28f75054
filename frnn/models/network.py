"""The contract that training, scoring and streaming share. Users' own networks keep it too."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
from flax import nnx
from jax.typing import DTypeLike

from frnn.models.kernels import RnnBackend, drop

State = Any
"""A pytree of arrays whose first axis is the batch."""


@dataclass(frozen=True)
class NetworkSpec:
    """What a network is built to. All but `features` come from the `model` section."""

    features: int
    width: int
    layers: int
    dropout: float
    forget_bias: float
    options: Mapping[str, Any]
    loop: RnnBackend

    @property
    def dtype(self) -> DTypeLike:
        """For products. Parameters, and state that accumulates, stay float32."""
        return self.loop.dtype

    def drop(self, x: jax.Array, key: jax.Array | None, layer: int) -> jax.Array:
        """Dropout while training, which is when there is a key."""
        if key is None or not self.dropout:
            return x
        return drop(x, self.dropout, jax.random.fold_in(key, layer))


class Network(nnx.Module):
    """A causal map from inputs to features, with all its memory in an explicit state.

    However a sequence is cut into chunks, carrying the state across them gives the same outputs.
    """

    @abstractmethod
    def __init__(self, spec: NetworkSpec, rngs: nnx.Rngs) -> None:
        """Create the parameters, which are the only variables that a network may hold."""

    @abstractmethod
    def init_state(self, batch: int) -> State:
        """The state before a shot's first step."""

    @abstractmethod
    def __call__(
        self, state: State, x: jax.Array, reset: jax.Array, key: jax.Array | None = None
    ) -> tuple[State, jax.Array]:
        """Map x (time, batch, spec.features) to (time, batch, spec.width).

        Where reset (time, batch) is true a new shot begins, and nothing earlier in that row may
        reach it. A key turns dropout on.
        """
