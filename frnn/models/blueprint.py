"""A network as a pure function of named weights, the form that is trained and stored."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
import numpy as np
from flax import nnx

from frnn.kernels import Loop
from frnn.models.lstm import Lstm
from frnn.models.network import Network
from frnn.models.settings import ModelSettings

_NETWORKS = {"lstm": Lstm}

Weights = Mapping[str, np.ndarray | jax.Array]
"""float32 parameters by their path in the network, such as "layers.0.hidden".

Runs store these names, so renaming a network's attributes needs a migration.
"""


@dataclass(frozen=True)
class Blueprint:
    """All that makes a network but its weights. Hashable, so that it can be static under jit."""

    settings: ModelSettings
    features: int
    loop: Loop

    def initial_weights(self, seed: int) -> Weights:
        """The same on every rank, since only the seed decides them."""

        @jax.jit
        def draw(key: jax.Array) -> Weights:
            params = nnx.to_flat_state(nnx.state(self._build(key)))
            return {_name(path): param[...] for path, param in params}

        return jax.device_get(draw(jax.random.key(seed)))

    def network(self, weights: Weights) -> Network:
        structure, shapes = nnx.split(nnx.eval_shape(lambda: self._build(0)))
        params = nnx.map_state(lambda path, param: param.replace(weights[_name(path)]), shapes)
        return nnx.merge(structure, params)

    def _build(self, key: jax.Array | int) -> Network:
        network = _NETWORKS[self.settings.type]
        return network(self.settings, self.features, self.loop, nnx.Rngs(key))


def _name(path: tuple[object, ...]) -> str:
    return ".".join(map(str, path))
