"""Sample weights and data augmentation, drawn for each shot in each epoch."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from frnn.config import TrainingSettings
from frnn.models.targets import UNKNOWN_CAUSE
from frnn.predictor.predictor import PredictorSpec
from frnn.preprocess.recipe import ResolvedRecipe
from frnn.primitives.shot import Label


class SampleWeights(NamedTuple):
    """What an epoch does with each training shot, a row each.

    Members of an ensemble are augmented differently, so that their errors differ.
    """

    weight: np.ndarray
    """(shots,) float32, one on average."""
    cause: np.ndarray
    """(shots,) int32: the number of the shot's cause, or UNKNOWN_CAUSE."""
    dropped: np.ndarray
    """(shots, members, signals) bool: the signal is withheld, as if the shot lacked it."""
    offset: np.ndarray
    """(shots, members, signals) float32, added to the normalised signal."""
    by_member: np.ndarray
    """(shots, members) float32, one on average, and zero where cross-fitting leaves a shot out."""

    @classmethod
    def plain(cls, shots: int, signals: int) -> "SampleWeights":
        """Weigh all shots alike, and augment none."""
        causes = np.full(shots, UNKNOWN_CAUSE, np.int32)
        none, ones = np.zeros((shots, 1, signals), np.float32), np.ones(shots, np.float32)
        return cls(ones, causes, dropped=none > 0, offset=none, by_member=ones[:, None])


def draw_sample_weights(
    labels: Sequence[Label],
    peaks: np.ndarray | None,
    settings: TrainingSettings,
    spec: PredictorSpec,
    seed: Sequence[int],
    left_out: np.ndarray | None = None,
) -> SampleWeights:
    """`peaks` are those of `Validator.peaks`, and `left_out` is that of the `JobSpec`."""
    disruptive = np.array([label.disruptive for label in labels])
    weight = np.ones(len(labels))
    for in_class, sign in (disruptive, 1), (~disruptive, -1):
        if peaks is not None:  # hardest first: the lowest disruptive peak, the highest clean one
            rank = np.argsort(np.argsort(sign * peaks[in_class], kind="stable"))
            weight[in_class] = np.linspace(settings.hard_shots, 1, in_class.sum())[rank]
        total = len(labels) / 2 if settings.balance else in_class.sum()
        weight[in_class] *= total / weight[in_class].sum()
    numbers = {cause: number for number, cause in enumerate(spec.causes)}
    cause = [numbers.get(label.cause, UNKNOWN_CAUSE) for label in labels]
    rng = np.random.default_rng(seed)
    shape = len(labels), spec.model.ensemble
    dropped = _dropped_signals(spec.recipe, shape, settings.signal_dropout, rng)
    offset = settings.offset * rng.standard_normal(dropped.shape, np.float32)
    learns = np.ones(shape, np.float32) if left_out is None else (~left_out).astype(np.float32)
    return SampleWeights(
        weight.astype(np.float32),
        np.array(cause, np.int32),
        dropped,
        offset,
        learns / learns.mean(),
    )


def _dropped_signals(
    recipe: ResolvedRecipe, shape: tuple[int, int], rate: float, rng: np.random.Generator
) -> np.ndarray:
    """Drop measured signals at random, each with every signal that derives from it."""
    names = [name for name, signal in recipe.signals.items() if not signal.derive]
    measured = {name: rng.random(shape) < rate for name in names}
    dropped = np.zeros((*shape, len(recipe.kept)), bool)
    for column, kept in enumerate(recipe.kept):
        for name in recipe.origins(kept):
            dropped[..., column] |= measured[name]
    return dropped


def augment(
    x: jax.Array,
    channels: tuple[int, ...],
    drawn: SampleWeights,
    settings: TrainingSettings,
    key: jax.Array,
    spans: tuple[int, ...] = (),
) -> jax.Array:
    """Add noise and offsets to x (time, batch, features), and withhold signals from it.

    `channels` gives the width of each input: the signals, their changes over `spans`, and then any
    flags for their gaps. `drawn` has the row of each time step's shot. If anything is altered, the
    result has a first axis of members.
    """
    per_shot = settings.signal_dropout or settings.offset
    if not (settings.noise or per_shot):
        return x
    members, signals = drawn.dropped.shape[2:]
    signal_of = np.tile(np.repeat(np.arange(signals), channels[:signals]), 1 + len(spans))
    is_level = np.arange(len(signal_of)) < sum(channels[:signals])  # An offset changes no change.

    def for_member(dropped: jax.Array, offset: jax.Array, key: jax.Array) -> jax.Array:
        values, flags = jnp.split(x, [len(signal_of)], axis=-1)
        if settings.noise:
            # Uniform noise serves as well as normal, and is several times cheaper to draw.
            bound = settings.noise * 3**0.5
            values += jax.random.uniform(key, values.shape, values.dtype, -bound, bound)
        if per_shot:
            values += (offset[..., signal_of] * is_level[None, None]).astype(values.dtype)
            # A dropped signal becomes just what the normaliser makes of an absent one.
            values = jnp.where(dropped[..., signal_of], 0, values)
            flags = jnp.where(dropped, 1, flags) if flags.size else flags
        return jnp.concatenate([values, flags], axis=-1)

    dropped, offset = jnp.asarray(drawn.dropped), jnp.asarray(drawn.offset)
    return jax.vmap(for_member, (2, 2, 0))(dropped, offset, jax.random.split(key, members))
