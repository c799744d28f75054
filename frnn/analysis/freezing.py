"""Which signals drove one alarm: how far its score falls when one stops changing beforehand."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from frnn.analysis.probe import Family, families, raw_scores, ruled
from frnn.evaluate import alarmed
from frnn.primitives.shot import ScoredShot, Shot
from frnn.run.predictor import Predictor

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
