"""One step of truncated backpropagation, on all of a rank's devices at once."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from frnn.models.blueprint import Blueprint, Weights
from frnn.models.network import State
from frnn.models.ranking import Ranking
from frnn.models.targets import Objective, Truth
from frnn.parallel.devices import AXIS
from frnn.preprocess.lanes import Tape
from frnn.train.augment import Augmentation
from frnn.train.emphasis import Emphasis
from frnn.train.precision import LossScale


class Learner(NamedTuple):
    """What outlives an epoch, and so what a checkpoint holds. Equal on all of a rank's devices."""

    weights: Weights
    moments: optax.OptState
    scale: LossScale


class Progress(NamedTuple):
    """What one device carries from step to step within an epoch."""

    lanes: State
    steps: jax.Array | np.int32 = np.int32(0)
    skipped: jax.Array | np.int32 = np.int32(0)
    loss: jax.Array | np.float32 = np.float32(0)
    """Summed over the unmasked time steps."""


class Epoch(NamedTuple):
    """What one device holds fixed through an epoch."""

    tape: Tape
    rows: np.ndarray
    """int32 (batch, patches, time) rows of the tape, negative where masked.

    A whole epoch's are sent at once: a transfer every step would cost the host more than the step.
    """
    emphasis: Emphasis
    rate: np.ndarray
    weight: np.ndarray
    """Of one time step's loss: one over the rank's mean number of unmasked steps in a patch.

    Being constant, it makes a step in a nearly empty last patch count as much as any other.
    """
    seed: np.ndarray
    """uint32, different for every device, rank and epoch; decides the dropout masks."""


Step = Callable[[Learner, Progress, Epoch], tuple[Learner, Progress]]


def make_step(
    blueprint: Blueprint,
    objective: Objective,
    direction: optax.GradientTransformation,
    devices: list[jax.Device],
    augment: Augmentation,
    ranking: Ranking | None = None,
) -> Step:
    """Every argument of the step has a leading device axis; the first two are consumed."""

    def step(learner: Learner, progress: Progress, epoch: Epoch) -> tuple[Learner, Progress]:
        rows = epoch.rows[:, progress.steps].T
        patch = jax.tree.map(lambda column: column[jnp.maximum(rows, 0)], epoch.tape)
        emphasis = jax.tree.map(lambda column: column[patch.shot], epoch.emphasis)
        truth = Truth(patch.lead, patch.first, emphasis.weight * (rows >= 0), emphasis.cause)
        noise, key = jax.random.split(
            jax.random.fold_in(jax.random.key(epoch.seed), progress.steps)
        )
        x, scale = augment(patch.inputs, emphasis, noise), learner.scale.value

        def scaled_loss(weights: Weights) -> tuple[jax.Array, tuple[jax.Array, State]]:
            lanes, outputs = blueprint.apply(weights, progress.lanes, x, patch.first, key)
            losses = jax.vmap(objective.loss, (0, None))(outputs, truth)
            total = losses.sum()
            if ranking:
                total += jax.vmap(ranking.loss, (0, None))(objective.danger(outputs), truth).sum()
            return total * epoch.weight * scale, (losses.mean(), lanes)

        gradients, (loss, lanes) = jax.grad(scaled_loss, has_aux=True)(learner.weights)
        gradients = jax.tree.map(lambda g: g / scale, jax.lax.psum(gradients, AXIS))
        learner, finite = _descend(learner, gradients, direction, epoch.rate)
        skipped = progress.skipped + ~finite
        return learner, Progress(lanes, progress.steps + 1, skipped, progress.loss + loss)

    return jax.pmap(step, AXIS, devices=devices, donate_argnums=(0, 1))


def _descend(
    learner: Learner, gradients: Weights, direction: optax.GradientTransformation, rate: np.ndarray
) -> tuple[Learner, jax.Array]:
    """Apply the gradients, unless they overflowed: then only the loss scale changes."""
    finite = jnp.isfinite(optax.tree.norm(gradients))
    change, moments = direction.update(gradients, learner.moments, learner.weights)
    weights = jax.tree.map(lambda weight, delta: weight - rate * delta, learner.weights, change)
    weights, moments = optax.tree.where(
        finite, (weights, moments), (learner.weights, learner.moments)
    )
    return Learner(weights, moments, learner.scale.adjusted(finite)), finite
