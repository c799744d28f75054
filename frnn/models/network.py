"""The contract that training, scoring and streaming share."""

from abc import abstractmethod
from typing import Any

import jax
from flax import nnx

State = Any
"""A pytree of arrays whose first axis is the batch."""


class Network(nnx.Module):
    """A causal map from inputs to one output a step, with all its memory in an explicit state.

    However a sequence is cut into chunks, carrying the state across them gives the same outputs.
    """

    @abstractmethod
    def init_state(self, batch: int) -> State:
        """The state before a shot's first step."""

    @abstractmethod
    def __call__(
        self, state: State, x: jax.Array, reset: jax.Array, key: jax.Array | None = None
    ) -> tuple[State, jax.Array]:
        """Map x (time, batch, features) to float32 outputs (time, batch).

        Where reset (time, batch) is true a new shot begins, and nothing earlier in that row may
        reach it. A key turns dropout on.
        """
