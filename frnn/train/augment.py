"""Sample weights and data augmentation, drawn for each shot in each epoch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from frnn.config import TrainingSettings
from frnn.evaluate.alarms import TIME_TOLERANCE
from frnn.models.targets import UNKNOWN_CAUSE
from frnn.predictor.predictor import PredictorSpec
from frnn.preprocess.recipe import ResolvedRecipe
from frnn.primitives.shot import Label, ScoredShot


class SampleWeights(NamedTuple):
    """One row for each training shot. Members of an ensemble differ, so that their errors do."""

    weight: np.ndarray
    """(shots,) float32, one on average."""
    cause: np.ndarray
    """(shots,) int32."""
    dead: np.ndarray
    """(shots, members, signals) bool: the signal is withheld, as if the shot lacked it."""
    offset: np.ndarray
    """(shots, members, signals) float32, added to the normalised signal."""

    @classmethod
    def plain(cls, shots: int, signals: int) -> "SampleWeights":
        causes = np.full(shots, UNKNOWN_CAUSE, np.int32)
        none = np.zeros((shots, 1, signals), np.float32)
        return cls(np.ones(shots, np.float32), causes, dead=none > 0, offset=none)


def draw_sample_weights(
    labels: Sequence[Label],
    peaks: np.ndarray | None,
    settings: TrainingSettings,
    design: PredictorSpec,
    seed: Sequence[int],
) -> SampleWeights:
    """`peaks` are the shots' latest `timely_peak`s, where hard shots are to count for more."""
    disruptive = np.array([label.disruptive for label in labels])
    weight = np.ones(len(labels))
    for members, sign in (disruptive, 1), (~disruptive, -1):
        if peaks is not None:  # hardest first: the lowest disruptive peak, the highest clean one
            rank = np.argsort(np.argsort(sign * peaks[members], kind="stable"))
            weight[members] = np.linspace(settings.hard_shots, 1, members.sum())[rank]
        total = len(labels) / 2 if settings.balance else members.sum()
        weight[members] *= total / weight[members].sum()
    numbers = {cause: number for number, cause in enumerate(design.causes)}
    cause = [numbers.get(label.cause, UNKNOWN_CAUSE) for label in labels]
    rng = np.random.default_rng(seed)
    dead = _dead(design.recipe, (len(labels), design.model.ensemble), settings.signal_dropout, rng)
    offset = settings.offset * rng.standard_normal(dead.shape, np.float32)
    return SampleWeights(weight.astype(np.float32), np.array(cause, np.int32), dead, offset)


def timely_peak(shot: ScoredShot, min_warning: float) -> float:
    return float(shot.score.max(where=shot.lead >= min_warning - TIME_TOLERANCE, initial=-np.inf))


def _dead(
    recipe: ResolvedRecipe, shape: tuple[int, int], rate: float, rng: np.random.Generator
) -> np.ndarray:
    """A diagnostic takes with it every signal that derives from it."""
    measured = {
        name: rng.random(shape) < rate for name, how in recipe.signals.items() if not how.derive
    }
    dead = np.zeros((*shape, len(recipe.kept)), bool)
    for column, kept in enumerate(recipe.kept):
        for name in recipe.origins(kept):
            dead[..., column] |= measured[name]
    return dead


@dataclass(frozen=True)
class Augmentation:
    """The default changes nothing, and costs nothing."""

    channels: tuple[int, ...] = ()
    """Of each signal. Inputs beyond them are the signals' flags for gaps."""
    noise: float = 0.0
    """Its standard deviation, in normalised units."""
    per_shot: bool = False
    """Whether shots have dead signals or offsets."""

    def __call__(self, x: jax.Array, emphasis: SampleWeights, key: jax.Array) -> jax.Array:
        """From x (time, batch, features) to the same, or to that for each member.

        `emphasis` is that of each step's shot.
        """
        if not (self.noise or self.per_shot):
            return x
        keys = jax.random.split(key, emphasis.dead.shape[2])
        dead, offset = jnp.asarray(emphasis.dead), jnp.asarray(emphasis.offset)
        return jax.vmap(self._worsen, (None, 2, 2, 0))(x, dead, offset, keys)

    def _worsen(
        self, x: jax.Array, dead: jax.Array, offset: jax.Array, key: jax.Array
    ) -> jax.Array:
        values, flags = jnp.split(x, [sum(self.channels)], axis=-1)
        if self.noise:
            # Uniform, which serves as well as normal and is several times cheaper to draw.
            bound = self.noise * 3**0.5
            values += jax.random.uniform(key, values.shape, values.dtype, -bound, bound)
        if self.per_shot:
            owner = np.repeat(np.arange(len(self.channels)), self.channels)
            values += offset[..., owner].astype(values.dtype)
            # A dead signal becomes just what the normaliser makes of an absent one.
            values = jnp.where(dead[..., owner], 0, values)
            flags = jnp.where(dead, 1, flags) if flags.size else flags
        return jnp.concatenate([values, flags], axis=-1)
