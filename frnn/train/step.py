"""One step of truncated backpropagation, on all devices that share gradients at once."""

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
from frnn.parallel.devices import Devices, spread, total
from frnn.preprocess.lanes import Tape
from frnn.train.augment import Augmentation
from frnn.train.emphasis import Emphasis
from frnn.train.precision import LossScale


class Learner(NamedTuple):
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


class Reel(NamedTuple):
    """Some patches, as one device holds them: those of a whole epoch, if they fit."""

    tape: Tape
    rows: np.ndarray
    """int32 (batch, patches, time) rows of the tape, negative where masked.

    Many are sent at once: a transfer every step would cost the host more than the step.
    """
    seed: np.ndarray
    """uint32, different for every device, rank and epoch; decides the dropout masks."""


class Epoch(NamedTuple):
    """What holds through an epoch."""

    emphasis: Emphasis
    rates: np.ndarray
    """float32, one a step; the last serves for any beyond."""
    weight: np.ndarray
    """Of one time step's loss: one over the group's mean number of unmasked steps in a patch.

    Being constant, it makes a step in a nearly empty last patch count as much as any other.
    """


Step = Callable[[Learner, Progress, Reel, Epoch], tuple[Learner, Progress]]


def make_step(
    blueprint: Blueprint,
    objective: Objective,
    direction: optax.GradientTransformation,
    devices: Devices,
    augment: Augmentation,
    ranking: Ranking | None = None,
) -> Step:
    """Every argument of the step has a leading device axis; the first two are consumed."""

    def step(
        learner: Learner, progress: Progress, reel: Reel, epoch: Epoch
    ) -> tuple[Learner, Progress]:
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
