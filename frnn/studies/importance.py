"""Which signals matter: permutation importance over many shots, and occlusion within one.

Zeros or a mean would show the predictor a plasma that never was. A clean shot of the same machine,
at the same time on its clock, gives a trace that really occurred and says nothing of this shot.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np
import pandas as pd

from frnn.evaluate import AlarmSettings, alarmed, apply_rule, paired_difference
from frnn.predictor.predictor import Predictor
from frnn.predictor.scoring import score_shots
from frnn.preprocess.recipe import ResolvedRecipe
from frnn.primitives.errors import InputError
from frnn.primitives.shot import ScoredShot, Shot
from frnn.studies.outputs import flattened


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


AREAS = ("auc", "strict_auc")
_DRAWS = 3
_FEWEST_LENDERS = 5


def importance(predictor: Predictor, shots: Sequence[Shot]) -> pd.DataFrame:
    """A row for each measured signal, the greatest loss of both areas first."""

    def scored(variants: Sequence[Shot]) -> list[ScoredShot]:
        # The true signal still arms the alarm: that is the rule's need of it, not the model's.
        pairs = zip(raw_scores(predictor, variants), shots, strict=True)
        return [ruled(predictor, raw, shot) for raw, shot in pairs]

    draws, whole, rows = choose_lenders(shots), [scored(shots)], []
    for family in families(predictor):
        without = [
            scored([borrowing(*pair, family) for pair in zip(shots, lenders, strict=True)])
            for lenders in draws
        ]
        loss = paired_difference(whole, without, predictor.design.alarm)
        rows.append({"signal": family.name, **flattened(loss, AREAS, "_loss")})
    rows.sort(key=lambda row: -sum(row[f"{area}_loss"] for area in AREAS))
    return pd.DataFrame(rows)


def choose_lenders(shots: Sequence[Shot]) -> list[tuple[Shot, ...]]:
    """For each draw, a lender for each shot: one that spans it, or one of the nearest to that."""
    rng = np.random.default_rng(0)
    clean = np.array([not (shot.label and shot.label.disruptive) for shot in shots])
    machines = np.array([shot.id.machine for shot in shots])
    starts, ends = np.transpose([shot.time[[0, -1]] for shot in shots])
    chosen = []
    for index, shot in enumerate(shots):
        others = np.flatnonzero(clean & (machines == shot.id.machine))
        others = others[others != index]
        if not len(others):
            raise InputError(
                f"{shot.id}: has no other clean shot of its machine to borrow signals from"
            )
        covered = np.minimum(ends[others], ends[index]) - np.maximum(starts[others], starts[index])
        pool = others[covered >= np.sort(covered)[-_FEWEST_LENDERS:][0]]
        chosen.append([shots[lender] for lender in np.resize(rng.permutation(pool), _DRAWS)])
    return list(zip(*chosen, strict=True))


def borrowing(shot: Shot, lender: Shot, family: Family) -> Shot:
    """The shot with the lender's values and gaps; beyond the lender's ends, its first or last."""
    rows = lender.time.searchsorted(shot.time).clip(max=len(lender.time) - 1)
    values, missing = shot.values.copy(), shot.missing.copy()
    values[:, family.channels] = lender.values[:, family.channels][rows]
    missing[:, family.signals] = lender.missing[:, family.signals][rows]
    return replace(shot, values=values, missing=missing)


_MOST_STARTS = 16
_MOST_OF_THE_DROP = 0.9


@dataclass(frozen=True)
class Freezing:
    """Scores are the predictor's own, before any alarm rule."""

    scored: ScoredShot
    step: int
    """That is explained: the alarm's, or else the peak's."""
    alarmed: bool
    signals: list[str]
    starts: np.ndarray
    """(starts,) the steps at which freezing began, latest first."""
    frozen: np.ndarray
    """(signals, starts, step + 1) the scores of the altered shots."""

    @property
    def drops(self) -> np.ndarray:
        """(signals, starts)."""
        return self.scored.score[self.step] - self.frozen[..., -1]

    @property
    def order(self) -> np.ndarray:
        """Of the signals, largest drop first."""
        return np.argsort(-self.drops.max(axis=1), kind="stable")

    @property
    def onsets(self) -> np.ndarray:
        """(signals,) places among the starts: the latest that gives most of the signal's drop."""
        return (self.drops >= _MOST_OF_THE_DROP * self.drops.max(axis=1, keepdims=True)).argmax(1)

    def table(self) -> pd.DataFrame:
        time, drop = self.scored.time, self.drops.max(axis=1).astype(float)
        columns = {
            "signal": self.signals,
            "drop": drop,
            "since": np.where(drop > 0, time[self.starts[self.onsets]], np.nan),
            "time": time[self.step],
            "score": float(self.scored.score[self.step]),
            "alarm": self.alarmed,
        }
        return pd.DataFrame(columns).iloc[self.order].reset_index(drop=True)


def freeze_each(predictor: Predictor, shot: Shot) -> Freezing:
    """Freeze each measured signal from each of some times up to `max_warning` before the alarm."""
    (scored,) = raw_scores(predictor, [shot])
    effective = ruled(predictor, scored, shot).score
    sounding = alarmed(effective, predictor.threshold)
    step = int((sounding if sounding[-1] else effective).argmax())
    reach = min(step, round(predictor.design.alarm.max_warning / predictor.design.recipe.dt))
    back = np.unique(np.geomspace(1, max(reach, 1), _MOST_STARTS).round()).astype(int)
    starts, groups = np.maximum(step - back, 0), families(predictor)
    variants = (frozen(shot, family, start, step) for family in groups for start in starts)
    scores = np.array([variant.score for variant in raw_scores(predictor, variants)])
    names, shape = [family.name for family in groups], (len(groups), len(starts), step + 1)
    return Freezing(scored, step, bool(sounding[-1]), names, starts, scores.reshape(shape))


def frozen(shot: Shot, family: Family, start: int, last: int) -> Shot:
    """The shot up to step `last`, in which the family keeps the values that it had at `start`."""
    kept, later = slice(last + 1), slice(start + 1, None)
    values, missing = shot.values[kept].copy(), shot.missing[kept].copy()
    values[later, family.channels] = values[start, family.channels]
    values[later, family.rates] *= 0  # one that has no value yet stays without
    missing[later, family.signals] = missing[start, family.signals]
    return replace(shot, time=shot.time[kept], values=values, missing=missing)
