"""One update by truncated backpropagation, on all devices that share gradients at once.

Small gradients underflow in float16, so the loss is multiplied by a scale before differentiation.
The scale stays just under overflow: it halves when an update overflows, and doubles after a run of
updates that did not.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from frnn.config import Config, OptimiserSettings
from frnn.hardware.devices import Devices, nvidia_architecture, replicate, spread, total
from frnn.models.model import NetworkModel, Weights
from frnn.models.network import State
from frnn.models.objective import Ranking
from frnn.models.targets import Truth
from frnn.train.augment import SampleWeights, augment
from frnn.train.samplers.sampler import BatchIndices, Cursor, Sampler

DTYPES = {"fp32": jnp.float32, "fp16": jnp.float16, "bf16": jnp.bfloat16}

_FIRST_SCALE, _LARGEST_SCALE = 2.0**12, 2.0**24
_UPDATES_TO_DOUBLE = 500
_FIRST_WITH_TENSOR_CORES = 70


def resolve_precision(wanted: str, device: jax.Device) -> str:
    """Turn `auto` into the fastest precision that is safe on the device.

    CPUs and old GPUs only emulate half precision. Tensor cores run fp16 and bf16 equally fast,
    and fp16 keeps three more bits.
    """
    if wanted != "auto":
        return wanted
    if device.platform == "tpu":
        return "bf16"
    return "fp16" if nvidia_architecture(device) >= _FIRST_WITH_TENSOR_CORES else "fp32"


class LossScale(NamedTuple):
    """The scale is a power of two, so it loses no bits and float32 can use the same step."""

    value: jax.Array | np.float32 = np.float32(_FIRST_SCALE)
    good_steps: jax.Array | np.int32 = np.int32(0)
    """The updates since it last changed. Checkpoints store both fields by name."""

    def adjusted(self, finite: jax.Array) -> "LossScale":
        good_steps = jnp.where(finite, self.good_steps + 1, 0)
        factor = jnp.where(finite, jnp.where(good_steps == _UPDATES_TO_DOUBLE, 2.0, 1.0), 0.5)
        value = jnp.clip(self.value * factor, 1.0, _LARGEST_SCALE)
        return LossScale(value, good_steps % _UPDATES_TO_DOUBLE)


class TrainState(NamedTuple):
    """What is equal on all workers that share gradients, and is split over each one's shards."""

    weights: Weights
    moments: optax.OptState
    scale: LossScale


class Progress(NamedTuple):
    """What each worker has of its own: its place in its shots, and its totals for the epoch."""

    cursor: Cursor
    updates: jax.Array | np.int32 = np.int32(0)
    skipped: jax.Array | np.int32 = np.int32(0)
    """How many of the updates overflowed."""
    loss: jax.Array | np.float32 = np.float32(0)
    """The sum over the unmasked time steps."""

    def for_next_epoch(self, devices: Devices) -> "Progress":
        return self._replace(**replicate(self._field_defaults, devices))


class Epoch(NamedTuple):
    """What holds throughout an epoch."""

    sample_weights: SampleWeights
    rates: np.ndarray
    """The float32 learning rate of each update. The last serves for any beyond them."""
    loss_weight: np.ndarray
    """The weight of one time step's loss.

    Being constant, it makes a time step in a nearly empty last patch count as much as any other.
    """


Step = Callable[[TrainState, Progress, BatchIndices, Epoch], tuple[TrainState, Progress]]


def initial_state(
    config: Config, model: NetworkModel, sampler: Sampler, weights: Weights
) -> tuple[TrainState, Progress]:
    """Give the step's first two arguments for a new run, as yet without the device axis."""
    # Either optimiser starts from zeros. They are made on the host, as they may not fit one device.
    shapes = jax.eval_shape(descent_direction(config.optimiser).init, weights)
    moments = jax.tree.map(lambda moment: np.zeros(moment.shape, moment.dtype), shapes)
    # Under jit, only the weights that the state depends on are sent to a device.
    init_state = jax.jit(model.init_state, static_argnums=1)
    cursor = sampler.initial_cursor(lambda batch: init_state(weights, batch))
    return TrainState(weights, moments, LossScale()), Progress(cursor)


def make_step(config: Config, model: NetworkModel, sampler: Sampler, devices: Devices) -> Step:
    """Make the pure step. Its arguments have a leading device axis; it consumes the first two."""
    objective, cross_fit = model.objective, config.data.split.cross_fit
    direction = descent_direction(config.optimiser, config.model.ensemble)
    ranking = Ranking(config.target, config.alarm, sampler.shots_a_patch)

    def step(
        state: TrainState, progress: Progress, batch: BatchIndices, epoch: Epoch
    ) -> tuple[TrainState, Progress]:
        patch = sampler.draw(batch, progress.cursor)
        scale = state.scale.value
        drawn = jax.tree.map(lambda column: column[patch.shot], epoch.sample_weights)
        truth = Truth(patch.lead, patch.first, drawn.weight * patch.weight, drawn.cause)
        noise_key, dropout_key = jax.random.split(patch.key)
        spans = config.data.normaliser.changes
        x = augment(patch.inputs, model.channels, drawn, config.training, noise_key, spans)

        def member_losses(outputs: jax.Array, own_weight: jax.Array) -> tuple[jax.Array, jax.Array]:
            """Give one member's loss over the time steps, and that with the ranking loss added."""
            own = truth._replace(weight=truth.weight * own_weight) if cross_fit else truth
            loss = objective.loss(outputs, own)
            if not config.target.ranking_weight:
                return loss, loss
            return loss, loss + ranking.loss(objective.danger(outputs), own)

        def scaled_loss(weights: Weights) -> tuple[jax.Array, tuple[jax.Array, State]]:
            recurrent, outputs = model.apply(weights, patch.recurrent, x, patch.reset, dropout_key)
            axes = (0, -1 if cross_fit else None)
            losses, totals = jax.vmap(member_losses, axes)(outputs, drawn.by_member)
            return totals.sum() * epoch.loss_weight * scale, (losses.mean(), recurrent)

        gradients, (loss, recurrent) = jax.grad(scaled_loss, has_aux=True)(state.weights)
        gradients = jax.tree.map(lambda g: g / scale, total(gradients, devices))
        state, finite = _descend(state, gradients, direction, epoch.rates[progress.updates])
        return state, Progress(
            cursor=sampler.advance(batch, progress.cursor, recurrent),
            updates=progress.updates + 1,
            skipped=progress.skipped + ~finite,
            loss=progress.loss + loss,
        )

    return spread(step, devices, consumed=(0, 1), split=(True, False))


def _descend(
    state: TrainState, gradients: Weights, direction: optax.GradientTransformation, rate: np.ndarray
) -> tuple[TrainState, jax.Array]:
    """Apply the gradients, unless they overflowed: then only the loss scale changes."""
    finite = jnp.isfinite(optax.tree.norm(gradients))
    change, moments = direction.update(gradients, state.moments, state.weights)
    weights = jax.tree.map(lambda weight, delta: weight - rate * delta, state.weights, change)
    weights, moments = optax.tree.where(finite, (weights, moments), (state.weights, state.moments))
    return TrainState(weights, moments, state.scale.adjusted(finite)), finite


_SCALING_POWER = {"none": 0.0, "sqrt": 0.5, "linear": 1.0}
_FEW_WORKERS, _USUAL_WARMUP = 8, 2.0


def descent_direction(
    settings: OptimiserSettings, members: int = 1
) -> optax.GradientTransformation:
    """Turn gradients into the change that a learning rate of one would subtract.

    The rate is applied by the step, so that it can change without recompiling. Weight decay is
    decoupled, as in AdamW, and spares all but matrices, which with the members' axis have three.
    """
    # The members of an ensemble share one norm, which grows as the root of their number.
    clip = settings.clip and optax.clip_by_global_norm(settings.clip * members**0.5)
    smooth = optax.scale_by_adam if settings.type == "adam" else optax.trace
    decay = optax.add_decayed_weights(
        settings.weight_decay, mask=lambda weights: jax.tree.map(lambda w: w.ndim > 2, weights)
    )
    return optax.chain(clip or optax.identity(), smooth(settings.momentum), decay)


def learning_rates(
    settings: OptimiserSettings, epoch: int, workers: int, updates: int
) -> np.ndarray:
    """Give the learning rate of each update of an epoch. Epochs count from 1.

    More workers take fewer updates with less noisy gradients, so the rate grows with their number.
    It is capped, because the loss surface allows no more however exact the gradient. It also warms
    up, because that surface is roughest at the start.
    """
    growth = min(workers ** _SCALING_POWER[settings.scaling], settings.scaling_cap)
    rate = settings.learning_rate * growth
    if settings.anneal:
        halfway = min(epoch, settings.anneal) - 0.5
        rate *= (1 + math.cos(math.pi * halfway / settings.anneal)) / 2
    rate *= settings.decay ** (epoch - 1)
    warmup = settings.warmup
    if warmup is None and workers > _FEW_WORKERS:
        warmup = _USUAL_WARMUP
    elapsed = epoch - 1 + np.arange(1, updates + 1) / updates
    return rate * np.minimum(elapsed / warmup, 1) if warmup else np.full(updates, rate)
