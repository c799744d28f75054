"""What a job checks of its model before training: the network's contract, and unused keys."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from frnn.models.baseline import baseline_class
from frnn.models.encoder import ProfileEncoder
from frnn.models.kernels import RnnBackend
from frnn.models.network import Network, NetworkSpec, State
from frnn.models.networks import network_class
from frnn.models.settings import BASELINES, NETWORKS, ModelSettings, TargetSettings
from frnn.models.targets import TARGETS
from frnn.primitives.errors import InputError
from frnn.primitives.settings import Settings

_CHUNK, _BATCH = 128, 3

_NOT_A_PARAMETER = (
    "holds {}, which is not an nnx.Param. Use LayerNorm in place of BatchNorm and spec.drop in "
    "place of Dropout, and make constant arrays in __call__"
)
_CAUSALITY = (
    "is not causal: its outputs depend on later time steps. The usual causes are a convolution "
    "padded on both sides, attention without a mask, and pooling or normalising over time"
)
_ROWS = (
    "mixes the rows of a batch, so that one shot's scores depend on other shots. The usual causes "
    "are batch statistics, and a reshape that confuses the axes of (time, batch, features)"
)
_CHUNKING = (
    "gives other outputs when time is cut into other chunks, so a stream would differ from "
    "training. All of its memory, such as a convolution's last inputs, must be in the state"
)
_RESETS = (
    "lets one shot affect the next in its batch row. At every time step where `reset` is true, "
    "it must forget that row's state and earlier inputs"
)


def check_network(settings: ModelSettings, channels: tuple[int, ...]) -> None:
    """Refuse a network that breaks the contract of `Network`, by trying it on random inputs.

    `channels` gives the width of each input.
    """
    encoder = nnx.eval_shape(
        lambda: ProfileEncoder(channels, settings.encoder, jnp.float32, nnx.Rngs(0))
    )
    spec = NetworkSpec.of(settings, encoder.features, RnnBackend(platform=jax.default_backend()))
    # A GPU would otherwise round float32 products to ten bits.
    with jax.default_matmul_precision("highest"):
        problem = next(_problems(network_class(settings.type)(spec, nnx.Rngs(0)), spec), None)
    if problem:
        raise InputError(f"model.type {settings.type}: the network {problem}")


def _problems(network: Network, spec: NetworkSpec) -> Iterator[str]:
    """Each test relies on those before it, so only the first problem is to be believed."""
    structure, weights = nnx.split(network)
    for path, variable in nnx.to_flat_state(weights):
        if not isinstance(variable, nnx.Param):
            yield _NOT_A_PARAMETER.format(".".join(map(str, path)))

    @jax.jit
    def apply(weights: Any, state: State, x: jax.Array, reset: jax.Array) -> Any:
        return nnx.merge(structure, weights)(state, x, reset, None)

    state, rng = network.init_state(_BATCH), np.random.default_rng(0)
    x = rng.standard_normal((2 * _CHUNK, _BATCH, spec.features), np.float32)
    reset = np.zeros((2 * _CHUNK, _BATCH), bool)
    reset[0] = True
    result = apply(weights, state, x[:_CHUNK], reset[:_CHUNK])
    if not isinstance(result, tuple | list) or len(result) != 2:
        yield "should return the pair (state, outputs)"
    found, wanted = getattr(result[1], "shape", None), (_CHUNK, _BATCH, spec.width)
    if found != wanted:
        yield f"gives outputs of shape {found}, and should give (time, batch, width) = {wanted}"
    if _shapes(result[0]) != _shapes(state):
        yield f"returns a state of shapes {_shapes(result[0])} from one of {_shapes(state)}"

    yield from _Experiment(apply, weights, state).problems(x, reset)

    # A gate that starts closed hides what lies behind it until training opens it.
    moved = jax.tree.map(lambda weight: _perturbed(np.asarray(weight), rng), weights)
    if any(_Experiment(apply, moved, state).problems(x, reset)):
        # Training never moves a weight that has no gradient, such as a mask under stop_gradient.
        slopes = jax.grad(lambda own: jnp.sin(apply(own, state, x, reset)[1]).sum())(moved)
        moved = jax.tree.map(jnp.where, slopes, moved, weights)
        yield from _Experiment(apply, moved, state).problems(x, reset)


def _perturbed(weight: np.ndarray, rng: np.random.Generator) -> jax.Array:
    scale = weight.std() if (weight.ravel() != weight.ravel()[:1]).any() else 1
    return jnp.asarray(weight + 0.1 * scale * rng.standard_normal(weight.shape), weight.dtype)


def _shapes(state: State) -> list[tuple[int, ...]]:
    return [np.shape(leaf) for leaf in jax.tree.leaves(state)]


@dataclass(frozen=True)
class _Experiment:
    """Changes that must leave a network's outputs as they were, under one set of weights."""

    apply: Any
    weights: Any
    initial_state: State

    def run(self, x: np.ndarray, reset: np.ndarray, chunk: int = _CHUNK) -> np.ndarray:
        state, outputs = self.initial_state, []
        for start in range(0, len(x), chunk):
            part = slice(start, start + chunk)
            state, some = self.apply(self.weights, state, x[part], reset[part])
            outputs.append(np.asarray(some, np.float64))
        found = np.concatenate(outputs)
        return np.where(np.isfinite(found), found, np.nan)

    def problems(self, x: np.ndarray, reset: np.ndarray) -> Iterator[str]:
        expected, other = self.run(x, reset), 2 * x[::-1] + 1
        # A sound network may amplify rounding errors over time. A tiny change shows by how much.
        drift = np.abs(self.run(x * np.float32(1 + 1e-5), reset) - expected)
        allowed = np.maximum.accumulate((1e-4 * np.abs(expected) + 10 * drift).max(axis=(1, 2)))

        def differs(found: np.ndarray, rows: slice = slice(None)) -> bool:
            """From the first of the expected outputs. Those that are not finite prove nothing."""
            errors = np.abs(found - expected[: len(found)])[:, rows]
            return bool((errors.max(axis=(1, 2)) > allowed[: len(found)]).any())

        def joined(before: np.ndarray, after: np.ndarray, at: int) -> np.ndarray:
            return np.concatenate([before[:at], after[:-at]])

        for now in (1, 37, _CHUNK - 1):
            if differs(self.run(joined(x, other, now), joined(reset, reset, now))[:now]):
                yield _CAUSALITY
        changed = np.concatenate([other[:, :1], x[:, 1:]], axis=1)
        if differs(self.run(changed, reset), rows=slice(1, None)):
            yield _ROWS
        if differs(self.run(x, reset, chunk=1)):
            yield _CHUNKING
        for now, chunk in ((37, _CHUNK), (_CHUNK - 1, _CHUNK), (_CHUNK, _CHUNK), (37, 1)):
            if differs(self.run(joined(other, x, now), joined(reset, reset, now), chunk)[now:]):
                yield _RESETS


def unused_keys(model: ModelSettings, target: TargetSettings) -> list[str]:
    """The keys of these sections that differ from their defaults, and that nothing will read."""
    read = {"model.type", "target.warning"}
    if model.type in BASELINES:
        read |= {f"model.baseline.{key}" for key in baseline_class(model.type).reads}
    else:
        of_model = {"width", "ensemble", "encoder.blocks"}
        of_model.update((network_class(model.type) if model.type in NETWORKS else Network).reads)
        if model.encoder.blocks:
            of_model |= {"encoder.filters", "encoder.width"}
        of_target = {"type", "positive_weight", "ignore_last", "ranking_weight", "cause_weight"}
        of_target.update(TARGETS[target.type].reads)
        if target.ranking_weight:
            of_target.add("early_weight")
        read |= {f"model.{key}" for key in of_model} | {f"target.{key}" for key in of_target}
    changed = [*_changed_keys(model, "model"), *_changed_keys(target, "target")]
    return [key for key in changed if key not in read]


def _changed_keys(section: Settings, prefix: str) -> Iterator[str]:
    for key in section.model_dump(exclude_defaults=True):
        if isinstance(value := getattr(section, key), Settings):
            yield from _changed_keys(value, f"{prefix}.{key}")
        else:
            yield f"{prefix}.{key}"
