"""The contract that training, scoring and streaming share. Users' own networks keep it too."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax
from flax import nnx
from jax.typing import DTypeLike

from frnn.models.kernels import RnnBackend, drop
from frnn.models.settings import ModelSettings

State = Any
"""A pytree of arrays whose first axis is the batch."""


@dataclass(frozen=True)
class NetworkSpec:
    """What a network is built from. All but `features` and `loop` are keys of `model`."""

    features: int
    width: int
    layers: int
    dropout: float
    forget_bias: float
    options: Mapping[str, Any]
    loop: RnnBackend

    @classmethod
    def of(cls, settings: ModelSettings, features: int, backend: RnnBackend) -> Self:
        keys = settings.model_dump(include={"width", "layers", "dropout", "forget_bias", "options"})
        return cls(features=features, loop=backend, **keys)

    @property
    def dtype(self) -> DTypeLike:
        """The type for matrix products. Parameters, and state that accumulates, stay float32."""
        return self.loop.dtype

    def drop(self, x: jax.Array, key: jax.Array | None, layer: int) -> jax.Array:
        """Apply dropout if there is a key, which there is only while training."""
        if key is None or not self.dropout:
            return x
        return drop(x, self.dropout, jax.random.fold_in(key, layer))


class Network(nnx.Module):
    """A causal map from inputs to features, with all its memory in an explicit state.

    However a sequence is cut into chunks, carrying the state across them gives the same outputs.
    The rows of a batch do not affect one another.
    """

    reads: ClassVar[tuple[str, ...]] = ("layers", "dropout", "forget_bias", "options")
    """The keys of `model` that it uses, beside `width`."""

    @abstractmethod
    def __init__(self, spec: NetworkSpec, rngs: nnx.Rngs) -> None:
        """Create the parameters, which are the only variables that a network may hold."""

    @abstractmethod
    def init_state(self, batch: int) -> State:
        """The state before a shot's first time step."""

    @abstractmethod
    def __call__(
        self, state: State, x: jax.Array, reset: jax.Array, key: jax.Array | None = None
    ) -> tuple[State, jax.Array]:
        """Map x (time, batch, spec.features) to (time, batch, spec.width).

        Where reset (time, batch) is true a new shot begins, and nothing earlier in that row may
        reach it. A key turns dropout on.
        """
