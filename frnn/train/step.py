"""One step of truncated backpropagation, on all devices that share gradients at once.

Small gradients underflow in float16, so the loss is multiplied by a scale before differentiation.
The scale feels its way to just under overflow: it halves when a step overflows, and doubles after
a run of steps that did not.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from frnn.config import OptimiserSettings
from frnn.hardware.devices import Devices, spread, total
from frnn.models.model import NetworkModel, Weights
from frnn.models.network import State
from frnn.models.ranking import Ranking
from frnn.models.targets import Objective, Truth
from frnn.preprocess.batches import PackedShots
from frnn.train.augment import Augmentation, SampleWeights

DTYPES = {"fp32": jnp.float32, "fp16": jnp.float16, "bf16": jnp.bfloat16}

_FIRST_SCALE, _LARGEST_SCALE = 2.0**12, 2.0**24
_STEPS_TO_DOUBLE = 500
_FIRST_WITH_TENSOR_CORES = 7.0


def resolve_precision(wanted: str, device: jax.Device) -> str:
    """Turn `auto` into the fastest precision that is safe on the device.

    CPUs and old GPUs only emulate half precision. Tensor cores run fp16 and bf16 equally fast,
    and fp16 keeps three more bits.
    """
    if wanted != "auto":
        return wanted
    if device.platform == "tpu":
        return "bf16"
    try:
        return "fp16" if float(device.compute_capability) >= _FIRST_WITH_TENSOR_CORES else "fp32"
    except (AttributeError, ValueError):  # not an NVIDIA GPU
        return "fp32"


class LossScale(NamedTuple):
    """Always a power of two, so scaling loses no bits and float32 can share the same step."""

    value: jax.Array | np.float32 = np.float32(_FIRST_SCALE)
    good_steps: jax.Array | np.int32 = np.int32(0)

    def adjusted(self, finite: jax.Array) -> "LossScale":
        good_steps = jnp.where(finite, self.good_steps + 1, 0)
        factor = jnp.where(finite, jnp.where(good_steps == _STEPS_TO_DOUBLE, 2.0, 1.0), 0.5)
        value = jnp.clip(self.value * factor, 1.0, _LARGEST_SCALE)
        return LossScale(value, good_steps % _STEPS_TO_DOUBLE)


class TrainState(NamedTuple):
    """Equal on all devices that share gradients."""

    weights: Weights
    moments: optax.OptState
    scale: LossScale


class Progress(NamedTuple):
    """What one device carries from step to step. The counts are those of the epoch."""

    lanes: State
    patch: jax.Array | np.int32 = np.int32(0)
    """The next to play, from the start of the lanes."""
    steps: jax.Array | np.int32 = np.int32(0)
    skipped: jax.Array | np.int32 = np.int32(0)
    loss: jax.Array | np.float32 = np.float32(0)
    """Summed over the unmasked time steps."""


class BatchIndices(NamedTuple):
    """Some patches, as one device holds them: those of a whole epoch, if they fit."""

    tape: PackedShots
    rows: np.ndarray
    """int32 (batch, patches, time) rows of the tape, negative where masked.

    Many are sent at once: a transfer every step would cost the host more than the step.
    """
    seed: np.ndarray
    """uint32, different for every device, rank and epoch; decides the dropout masks."""


class Epoch(NamedTuple):
    """What holds through an epoch."""

    emphasis: SampleWeights
    rates: np.ndarray
    """float32, one a step; the last serves for any beyond."""
    weight: np.ndarray
    """Of one time step's loss: one over the group's mean number of unmasked steps in a patch.

    Being constant, it makes a step in a nearly empty last patch count as much as any other.
    """


Step = Callable[[TrainState, Progress, BatchIndices, Epoch], tuple[TrainState, Progress]]


def make_step(
    blueprint: NetworkModel,
    objective: Objective,
    direction: optax.GradientTransformation,
    devices: Devices,
    augment: Augmentation,
    ranking: Ranking | None = None,
) -> Step:
    """Every argument of the step has a leading device axis; the first two are consumed."""

    def step(
        learner: TrainState, progress: Progress, reel: BatchIndices, epoch: Epoch
    ) -> tuple[TrainState, Progress]:
        rows = reel.rows[:, progress.patch % reel.rows.shape[1]].T
        patch = jax.tree.map(lambda column: column[jnp.maximum(rows, 0)], reel.tape)
        # A staggered lane begins within a shot, and must forget the one on which it last ended.
        reset = patch.first | ((progress.patch == 0) & (jnp.arange(len(rows)) == 0))[:, None]
        emphasis = jax.tree.map(lambda column: column[patch.shot], epoch.emphasis)
        truth = Truth(patch.lead, patch.first, emphasis.weight * (rows >= 0), emphasis.cause)
        noise, key = jax.random.split(jax.random.fold_in(jax.random.key(reel.seed), progress.patch))
        x, scale = augment(patch.inputs, emphasis, noise), learner.scale.value

        def scaled_loss(weights: Weights) -> tuple[jax.Array, tuple[jax.Array, State]]:
            lanes, outputs = blueprint.apply(weights, progress.lanes, x, reset, key)
            losses = jax.vmap(objective.loss, (0, None))(outputs, truth)
            summed = losses.sum()
            if ranking:
                summed += jax.vmap(ranking.loss, (0, None))(objective.danger(outputs), truth).sum()
            return summed * epoch.weight * scale, (losses.mean(), lanes)

        gradients, (loss, lanes) = jax.grad(scaled_loss, has_aux=True)(learner.weights)
        gradients = jax.tree.map(lambda g: g / scale, total(gradients, devices))
        learner, finite = _descend(learner, gradients, direction, epoch.rates[progress.steps])
        counts = progress.patch + 1, progress.steps + 1, progress.skipped + ~finite
        return learner, Progress(lanes, *counts, progress.loss + loss)

    return spread(step, devices, consumed=(0, 1))


def _descend(
    learner: TrainState,
    gradients: Weights,
    direction: optax.GradientTransformation,
    rate: np.ndarray,
) -> tuple[TrainState, jax.Array]:
    """Apply the gradients, unless they overflowed: then only the loss scale changes."""
    finite = jnp.isfinite(optax.tree.norm(gradients))
    change, moments = direction.update(gradients, learner.moments, learner.weights)
    weights = jax.tree.map(lambda weight, delta: weight - rate * delta, learner.weights, change)
    weights, moments = optax.tree.where(
        finite, (weights, moments), (learner.weights, learner.moments)
    )
    return TrainState(weights, moments, learner.scale.adjusted(finite)), finite


_SCALING_POWER = {"none": 0.0, "sqrt": 0.5, "linear": 1.0}
_FEW_WORKERS, _USUAL_WARMUP = 8, 2.0


def descent_direction(
    settings: OptimiserSettings, members: int = 1
) -> optax.GradientTransformation:
    """From gradients to the change that a learning rate of one would subtract.

    The rate is applied by the step, so that it can change without recompiling. Weight decay is
    decoupled, as in AdamW, and spares all but matrices, which with the members' axis have three.
    """
    # The members of an ensemble share one norm, which grows as the root of their number.
    return optax.chain(
        optax.clip_by_global_norm(settings.clip * members**0.5)
        if settings.clip
        else optax.identity(),
        optax.scale_by_adam(settings.momentum)
        if settings.type == "adam"
        else optax.trace(settings.momentum),
        optax.add_decayed_weights(
            settings.weight_decay,
            mask=lambda weights: {name: value.ndim > 2 for name, value in weights.items()},
        ),
    )


def learning_rates(
    settings: OptimiserSettings, epoch: int, workers: int, patches: int
) -> np.ndarray:
    """The rate at each step of an epoch (from 1).

    More workers mean fewer, surer steps, so each is longer: but only up to a cap, since the loss
    surface allows no more however sure the gradient, and not from the start, where it is roughest.
    """
    growth = min(workers ** _SCALING_POWER[settings.scaling], settings.scaling_cap)
    rate = settings.learning_rate * growth
    if settings.anneal:
        halfway = min(epoch, settings.anneal) - 0.5
        rate *= (1 + math.cos(math.pi * halfway / settings.anneal)) / 2
    rate *= settings.decay ** (epoch - 1)
    warmup = (
        _USUAL_WARMUP * (workers > _FEW_WORKERS) if settings.warmup is None else settings.warmup
    )
    elapsed = epoch - 1 + np.arange(1, patches + 1) / patches
    return rate * np.minimum(elapsed / warmup, 1) if warmup else np.full(patches, rate)
