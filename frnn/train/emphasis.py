"""What differs from shot to shot in an epoch: its weight, and how its diagnostics misbehave."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from frnn.config.schema import TrainingSettings
from frnn.evaluate.alarms import TIME_TOLERANCE
from frnn.models.targets import UNKNOWN_CAUSE
from frnn.preprocess.recipe import ResolvedRecipe
from frnn.primitives.shot import Label, ScoredShot
from frnn.run.design import Design


class Emphasis(NamedTuple):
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
    def plain(cls, shots: int, signals: int) -> "Emphasis":
        causes = np.full(shots, UNKNOWN_CAUSE, np.int32)
        none = np.zeros((shots, 1, signals), np.float32)
        return cls(np.ones(shots, np.float32), causes, dead=none > 0, offset=none)


def emphasise(
    labels: Sequence[Label],
    peaks: np.ndarray | None,
    settings: TrainingSettings,
    design: Design,
    seed: Sequence[int],
) -> Emphasis:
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
    return Emphasis(weight.astype(np.float32), np.array(cause, np.int32), dead, offset)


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
