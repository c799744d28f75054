"""What every model offers, whether it is a network or a baseline, and the model of a network.

A model is a set of pure functions of named weights, which are passed in and stored apart from it.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from frnn.hardware.devices import Devices
from frnn.hardware.shards import Worker, split_over, workers_to_hold
from frnn.models.encoder import ProfileEncoder
from frnn.models.kernels.backend import RnnBackend, scoring_backend
from frnn.models.lookup import built_in_class
from frnn.models.network import Network, NetworkSpec, State, network_class
from frnn.models.objective import Objective
from frnn.models.scorer import NetworkScorer
from frnn.models.settings import BASELINES, ModelSettings
from frnn.preprocess.batches import ShotInputs
from frnn.primitives.errors import InputError
from frnn.primitives.step import Stage

if TYPE_CHECKING:
    from frnn.predictor.predictor import PredictorSpec

Weights = Mapping[str, np.ndarray | jax.Array]
"""Arrays by name. A network's are float32, with the members of the ensemble along the first axis,
and are named by their path, such as "network.layers.0.hidden".

Runs store these names, so renaming a module's attributes needs a migration.
"""


def weights_of(members: Sequence[int], weights: Weights) -> Weights:
    """Give the weights of the smaller ensemble that some members make."""
    return {name: array[np.array(members)] for name, array in weights.items()}


@dataclass(frozen=True)
class Outputs:
    """What the columns of a model's outputs mean. The default is a single score."""

    score: int = 0
    """The column that holds the score. Higher means more dangerous."""
    horizons: tuple[float, ...] = ()
    """The first columns are the probabilities of a disruption within each of these, in seconds."""
    causes: tuple[str, ...] = ()
    """The last columns are the probabilities of each of these causes."""
    is_probability: bool = False
    """Whether the score is the probability of a disruption within the warning time."""

    def split(self, outputs: Any) -> tuple[Any, Any, Any]:
        """Part an array (..., outputs) into the score, (..., horizons) and (..., causes)."""
        within = outputs[..., : len(self.horizons)]
        causes = outputs[..., outputs.shape[-1] - len(self.causes) :]
        return outputs[..., self.score], within, causes


class Model(Protocol):
    """A causal map from normalised inputs to outputs, over whole shots or a time step at a time."""

    @property
    def outputs(self) -> Outputs: ...

    @property
    def export_obstacle(self) -> str | None:
        """Why the model cannot be exported, or None if it can."""

    def score(self, weights: Weights, inputs: ShotInputs, devices: Devices) -> list[np.ndarray]:
        """Give each shot's outputs, as (time steps, outputs) float32."""

    def stage(self, weights: Weights) -> Stage:
        """Give the one-step form, whose `advance` maps (state, x, first) to (state, outputs).

        x is (features,), the outputs are (outputs,), and `first` marks a shot's first time step.
        """


def make_model(spec: "PredictorSpec") -> Model:
    if spec.model.type in BASELINES:
        return built_in_class("baselines", spec.model.type)(spec.task)
    return NetworkModel(spec.model, spec.normaliser.inputs, spec.objective)


@dataclass(frozen=True, eq=False)
class NetworkModel:
    """An ensemble of networks, each with a profile encoder before it and a read-out after it.

    Equal models share compiled programs. They are equal only if their network is the very same
    class, since a notebook may redefine a class under its old name.
    """

    settings: ModelSettings
    channels: tuple[int, ...]
    """The width of each input, in order."""
    objective: Objective
    backend: RnnBackend = field(default_factory=RnnBackend)
    export_obstacle = None

    @functools.cached_property
    def network(self) -> type[Network]:
        return network_class(self.settings.type)

    @functools.cached_property
    def _identity(self) -> tuple[object, ...]:
        # As JSON, because Python holds the options 1, 1.0 and True to be equal.
        settings = self.settings.model_dump_json()
        return self.network, settings, self.channels, self.objective, self.backend

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NetworkModel) and self._identity == other._identity

    @property
    def outputs(self) -> Outputs:
        target = self.objective.variant
        score = target.horizons.index(target.warning)
        horizons = target.horizons if target.reports_horizons else ()
        return Outputs(score, horizons, self.objective.causes, target.is_probability)

    def score(self, weights: Weights, inputs: ShotInputs, devices: Devices) -> list[np.ndarray]:
        """Score in float32 whatever training used, so that a threshold holds on any device."""
        self.check_weights(weights)
        return self.exact_scorer(inputs, devices, once=True)(weights)[0]

    def exact_scorer(
        self, inputs: ShotInputs, devices: Devices, once: bool = False
    ) -> NetworkScorer:
        """Pack shots as `score` does, which needs no weights yet."""
        workers = workers_to_hold(self.weight_shapes, devices)
        exact = replace(self, backend=scoring_backend(self.settings, workers[0]))
        return NetworkScorer(exact, inputs, workers, once)

    def stage(self, weights: Weights) -> Stage:
        def advance(state: State, x: jax.Array, first: jax.Array) -> tuple[State, jax.Array]:
            arrays = jax.tree.map(jnp.asarray, dict(weights))
            state, outputs = self.apply(arrays, state, x[None, None], first[None, None])
            return state, self.objective.readings(outputs).mean(axis=0)[0, 0]

        self.check_weights(weights)
        state = jax.jit(lambda weights: self.init_state(weights, batch=1))(weights)
        return Stage(jax.device_get(state), advance)

    @property
    def weight_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            _name(path): jax.ShapeDtypeStruct((self.settings.ensemble, *param.shape), param.dtype)
            for path, param in nnx.to_flat_state(_skeleton(self)[1])
        }

    def check_weights(self, weights: Weights) -> None:
        """Refuse stored weights that the class no longer has a place for, or that it now lacks."""
        stored = {name: array.shape for name, array in weights.items()}
        wanted = {name: array.shape for name, array in self.weight_shapes.items()}
        for name in sorted(stored | wanted):
            if stored.get(name) != wanted.get(name):
                raise InputError(
                    f"model.type {self.settings.type}: the stored weights do not fit the class as "
                    f"it is now defined: {name} is {stored.get(name, 'absent')} and should be "
                    f"{wanted.get(name, 'absent')}; restore the definition or train again"
                )

    def initial_weights(self, seed: int, worker: Worker | None = None) -> Weights:
        """Draw weights from the seed alone, so that every rank gets the same, on any worker."""

        def draw(key: jax.Array) -> Weights:
            params = nnx.to_flat_state(nnx.state(_Member(self, nnx.Rngs(key))))
            return split_over(worker, {_name(path): param[...] for path, param in params})

        def draw_all(seed: jax.Array) -> Weights:
            return jax.vmap(draw)(jax.random.split(jax.random.key(seed), self.settings.ensemble))

        return jax.device_get(jax.jit(draw_all)(np.int64(seed)))

    def init_state(self, weights: Weights, batch: int) -> State:
        """Give the state before a shot, as arrays of shape (members, batch, ...)."""
        return self._each(lambda own: self._member(own).network.init_state(batch), weights)

    def apply(
        self, weights: Weights, state: State, x: jax.Array, reset: jax.Array, key: Any = None
    ) -> tuple[State, jax.Array]:
        """Map x (time, batch, features) to the read-out, float32 (members, time, batch, outputs).

        If x has a first axis of members too, each member gets inputs of its own. A key turns
        dropout on.
        """
        members = self.settings.ensemble

        def one(own: Weights, state: State, x: jax.Array, key: Any) -> tuple[State, jax.Array]:
            return self._member(own)(state, x, reset, key)

        keys = None if key is None else jax.random.split(key, members)
        return self._each(one, weights, state, jnp.broadcast_to(x, (members, *x.shape[-3:])), keys)

    def _each(self, function: Any, *by_member: Any) -> Any:
        if self.settings.ensemble > 1:
            return jax.vmap(function)(*by_member)
        # XLA makes slower products under vmap, even of a single member.
        result = function(*jax.tree.map(lambda leaf: leaf[0], by_member))
        return jax.tree.map(lambda leaf: leaf[None], result)

    def _member(self, weights: Weights) -> "_Member":
        structure, shapes = _skeleton(self)
        params = nnx.map_state(lambda path, param: param.replace(weights[_name(path)]), shapes)
        return nnx.merge(structure, params)


@functools.lru_cache(maxsize=16)
def _skeleton(model: NetworkModel) -> Any:
    """Give a member's structure and the shapes of its parameters, without allocating them."""
    return nnx.split(nnx.eval_shape(lambda: _Member(model, nnx.Rngs(0))))


class _Member(nnx.Module):
    """The profile encoder, the network and a linear read-out."""

    def __init__(self, model: NetworkModel, rngs: nnx.Rngs) -> None:
        settings, backend = model.settings, model.backend
        outputs = model.objective.outputs
        self.encoder = ProfileEncoder(model.channels, settings.encoder, backend.dtype, rngs)
        self.network = model.network(NetworkSpec.of(settings, self.encoder.features, backend), rngs)
        shape = (outputs, settings.width)
        self.readout = nnx.Param(jax.random.normal(rngs.params(), shape) * settings.width**-0.5)
        self.offset = nnx.Param(jnp.full(outputs, settings.output_bias or 0, jnp.float32))
        self.learns_offset = settings.output_bias is None

    def __call__(
        self, state: State, x: jax.Array, reset: jax.Array, key: jax.Array | None
    ) -> tuple[State, jax.Array]:
        state, hidden = self.network(state, self.encoder(x), reset, key)
        # A sum rather than a matrix product, so that XLA fuses it with the dropout.
        weighted = hidden.astype(jnp.float32)[:, :, None] * self.readout[...][None, None]
        offset = self.offset[...] if self.learns_offset else jax.lax.stop_gradient(self.offset[...])
        return state, weighted.sum(axis=-1) + offset[None, None]


def _name(path: tuple[object, ...]) -> str:
    return ".".join(map(str, path))
