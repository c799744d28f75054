"""A predictor as something to try altered shots on, whatever its model."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import jax
import numpy as np

from frnn.evaluate import AlarmSettings, apply_rule
from frnn.preprocess.recipe import ResolvedRecipe
from frnn.primitives.shot import ScoredShot, Shot
from frnn.run.predictor import Predictor
from frnn.run.scoring import score_shots


@dataclass(frozen=True)
class Family:
    """A measured signal with all that derives from it, as masks over a shot's columns."""

    name: str
    signals: np.ndarray
    """(signals,) bool, over `Shot.missing`."""
    channels: np.ndarray
    """(channels,) bool, over `Shot.values`."""
    rates: np.ndarray
    """(channels,) bool: its differences and deviations, which are zero while nothing changes."""


def families(predictor: Predictor) -> list[Family]:
    recipe = predictor.design.recipe
    origins = [recipe.origins(name) for name in recipe.kept]
    widths = [signal.channels for signal in recipe.layout]
    rates = np.array([_is_rate(recipe, name) for name in recipe.kept])
    found = []
    for name in dict.fromkeys(name for names in origins for name in names):
        own = np.array([name in names for names in origins])
        found.append(Family(name, own, np.repeat(own, widths), np.repeat(own & rates, widths)))
    return found


def _is_rate(recipe: ResolvedRecipe, name: str) -> bool:
    """A difference or deviation, or a mean, multiple or fraction of one."""
    how = recipe.signals[name].derive
    if how is None or how.op in ("difference", "deviation"):
        return how is not None
    return any(_is_rate(recipe, of) for of in (how.of if how.op == "product" else how.of[:1]))


def raw_scores(predictor: Predictor, shots: Iterable[Shot]) -> list[ScoredShot]:
    """Before any alarm rule."""
    design = predictor.design.model_copy(update={"alarm": _without_rule(predictor.design.alarm)})
    return score_shots(design, predictor.weights, shots, jax.local_devices())


def ruled(predictor: Predictor, raw: ScoredShot, shot: Shot) -> ScoredShot:
    """With the alarm rule, which `shot` arms."""
    recipe, alarm = predictor.design.recipe, predictor.design.alarm
    return replace(raw, score=apply_rule(raw.score, shot, recipe.layout, recipe.dt, alarm))


def _without_rule(alarm: AlarmSettings) -> AlarmSettings:
    return AlarmSettings(min_warning=alarm.min_warning, max_warning=alarm.max_warning)
