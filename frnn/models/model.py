"""A whole model as pure functions of named weights, the form that is trained and stored."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from frnn.models.encoder import ProfileEncoder
from frnn.models.kernels import CELLS, RnnBackend, choose_backend
from frnn.models.network import NetworkSpec, State
from frnn.models.networks import network_class
from frnn.models.settings import ModelSettings
from frnn.primitives.errors import InputError

Weights = Mapping[str, np.ndarray | jax.Array]
"""Arrays by name. A network's are float32, with the members of the ensemble along the first axis,
and are named by their path, such as "network.layers.0.hidden".

Runs store these names, so renaming a module's attributes needs a migration.
"""


@dataclass(frozen=True)
class NetworkModel:
    """All that makes a model but its weights. Hashable, so that it can be static under jit."""

    settings: ModelSettings
    channels: tuple[int, ...]
    """The width of each input, in order."""
    outputs: int
    loop: RnnBackend

    def initial_weights(self, seed: int) -> Weights:
        """The same on every rank, since only the seed decides them."""

        def draw(key: jax.Array) -> Weights:
            params = nnx.to_flat_state(nnx.state(_Member(self, nnx.Rngs(key))))
            return {_name(path): param[...] for path, param in params}

        keys = jax.random.split(jax.random.key(seed), self.settings.ensemble)
        return jax.device_get(jax.jit(jax.vmap(draw))(keys))

    def init_state(self, weights: Weights, batch: int) -> State:
        """With the members along the first axis, and the batch along the second."""
        return self._each(lambda own: self._member(own).network.init_state(batch), weights)

    def apply(
        self, weights: Weights, state: State, x: jax.Array, reset: jax.Array, key: Any = None
    ) -> tuple[State, jax.Array]:
        """From x (time, batch, features) to float32 (members, time, batch, outputs).

        With the members along a first axis of x too, each gets inputs of its own.
        """
        members = self.settings.ensemble

        def one(own: Weights, state: State, x: jax.Array, key: Any) -> tuple[State, jax.Array]:
            return self._member(own)(state, x, reset, key)

        keys = None if key is None else jax.random.split(key, members)
        return self._each(one, weights, state, jnp.broadcast_to(x, (members, *x.shape[-3:])), keys)

    def _each(self, function: Any, *by_member: Any) -> Any:
        if self.settings.ensemble > 1:
            return jax.vmap(function)(*by_member)
        # Under vmap even a single member would make the fused kernel a loop.
        result = function(*jax.tree.map(lambda leaf: leaf[0], by_member))
        return jax.tree.map(lambda leaf: leaf[None], result)

    def _member(self, weights: Weights) -> "_Member":
        structure, shapes = self._skeleton
        params = nnx.map_state(lambda path, param: param.replace(weights[_name(path)]), shapes)
        return nnx.merge(structure, params)

    @cached_property
    def _skeleton(self) -> Any:
        return nnx.split(nnx.eval_shape(lambda: _Member(self, nnx.Rngs(0))))


class _Member(nnx.Module):
    """The profile encoder, the network and a linear read-out."""

    def __init__(self, blueprint: NetworkModel, rngs: nnx.Rngs) -> None:
        model, loop = blueprint.settings, blueprint.loop
        self.encoder = ProfileEncoder(blueprint.channels, model.encoder, loop.dtype, rngs)
        keys = model.model_dump(include={"width", "layers", "dropout", "forget_bias", "options"})
        spec = NetworkSpec(features=self.encoder.features, loop=loop, **keys)
        self.network = network_class(model.type)(spec, rngs)
        shape = (blueprint.outputs, model.width)
        self.readout = nnx.Param(jax.random.normal(rngs.params(), shape) * model.width**-0.5)
        self.offset = nnx.Param(jnp.zeros(blueprint.outputs))

    def __call__(
        self, state: State, x: jax.Array, reset: jax.Array, key: jax.Array | None
    ) -> tuple[State, jax.Array]:
        state, hidden = self.network(state, self.encoder(x), reset, key)
        # A sum rather than a matrix product, so that XLA fuses it with the dropout.
        weighted = hidden.astype(jnp.float32)[:, :, None] * self.readout[...][None, None]
        return state, weighted.sum(axis=-1) + self.offset[...][None, None]


def _name(path: tuple[object, ...]) -> str:
    return ".".join(map(str, path))


def backend_for(
    model: ModelSettings,
    wanted: Literal["auto", "fused", "scan"],
    dtype: DTypeLike,
    device: jax.Device,
) -> RnnBackend:
    """The fastest that can run on the device, with products in `dtype`."""
    if model.type in CELLS:
        return choose_backend(wanted, model.width, dtype, device, CELLS[model.type])
    reason = "the fused kernel is for the LSTM and the GRU"
    if wanted == "fused":
        raise InputError(f"training.loop is fused and model.type {model.type}, but {reason}")
    return RnnBackend("scan", dtype, reason, device.platform)
