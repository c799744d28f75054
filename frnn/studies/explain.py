"""Which signals a predictor relies on: permutation importance over shots, and occlusion in one.

Both alter one signal at a time and score the shots again, so they serve any model.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from frnn.evaluate import alarmed, apply_rule, paired_difference
from frnn.evaluate.intervals import AREAS, as_columns
from frnn.evaluate.style import mark_simulated
from frnn.predictor.predictor import Predictor
from frnn.preprocess.derive import OPS
from frnn.preprocess.recipe import ResolvedRecipe
from frnn.preprocess.store import Store
from frnn.primitives.errors import InputError
from frnn.primitives.outputs import FIGURE_SUFFIXES, Out, Outputs
from frnn.primitives.shot import Label, ScoredShot, Shot, ShotId
from frnn.studies.explain_plots import importance_figure, occlusion_figure
from frnn.studies.views import read_shot

log = logging.getLogger(__name__)

_SUFFIXES = (".csv", *FIGURE_SUFFIXES)
_IMPORTANCE_FILES = Outputs("frnn explain", ("signal", "auc_loss"), _SUFFIXES)
_OCCLUSION_FILES = Outputs("frnn explain", ("signal", "drop", "since"), _SUFFIXES)

_PERMUTATIONS = 3
_FEWEST_CANDIDATES = 5
"""A shot's replacements are drawn from at least this many clean shots, if there are so many."""
_MOST_STARTS = 16
_ONSET_SHARE = 0.9


def explain_signals(
    predictor: Predictor,
    source: AbstractContextManager[Store],
    splits: Mapping[ShotId, tuple[str, Label]],
    out: Out,
    *,
    validation_only: bool,
) -> pd.DataFrame:
    """Permutation importance over a store's labelled shots. `splits` are the run's own."""
    paths = _IMPORTANCE_FILES.check(out)
    split_of = {shot: split for shot, (split, _) in splits.items()}
    with source as store:
        entries = [entry for entry in store.entries if entry.label]
        if validation_only:
            entries = [entry for entry in entries if split_of.get(entry.id) == "validation"]
        if not entries:
            raise InputError(f"{store.provenance.source}: has no labels; name a shot instead")
        shots = list(predictor.checked(map(store.read, entries)))
        simulated = predictor.spec.simulated or store.provenance.simulated
    if seen := sum(split_of.get(shot.id) == "train" for shot in shots):
        log.warning("%d of these %d shots were used to train this predictor", seen, len(shots))
    table = permutation_importance(predictor, shots)
    _IMPORTANCE_FILES.write_table(paths, table)
    _IMPORTANCE_FILES.write_figure(
        paths, lambda: mark_simulated(importance_figure(table), simulated)
    )
    return table


def explain_shot(
    predictor: Predictor, source: AbstractContextManager[Store], name: int | str, out: Out
) -> pd.DataFrame:
    """The occlusion of each signal before one shot's alarm."""
    paths = _OCCLUSION_FILES.check(out)
    with source as store:
        (shot,) = predictor.checked([read_shot(store, name)])
        simulated = predictor.spec.simulated or store.provenance.simulated
    found = occlusion(predictor, shot)
    table = found.table()
    _OCCLUSION_FILES.write_table(paths, table)
    _OCCLUSION_FILES.write_figure(
        paths, lambda: mark_simulated(occlusion_figure(found, predictor.threshold), simulated)
    )
    return table


@dataclass(frozen=True)
class SignalGroup:
    """A measured signal and all that derive from it, as masks over a shot's columns."""

    name: str
    signals: np.ndarray
    """(signals,) bool, over `Shot.missing`."""
    channels: np.ndarray
    """(channels,) bool, over `Shot.values`."""
    rates: np.ndarray
    """(channels,) bool: the group's channels that are zero while the signal is constant."""


def signal_groups(recipe: ResolvedRecipe) -> list[SignalGroup]:
    origins = [recipe.origins(name) for name in recipe.kept]
    widths = [signal.channels for signal in recipe.layout]
    rates = np.array([_is_rate(recipe, name) for name in recipe.kept])
    groups = []
    for name in dict.fromkeys(name for names in origins for name in names):
        own = np.array([name in names for names in origins])
        groups.append(
            SignalGroup(name, own, np.repeat(own, widths), np.repeat(own & rates, widths))
        )
    return groups


def _is_rate(recipe: ResolvedRecipe, name: str) -> bool:
    """Whether a signal is a difference or deviation, or a mean, multiple or fraction of one."""
    derive = recipe.signals[name].derive
    if derive is None:
        return False
    return OPS[derive.op].is_rate([_is_rate(recipe, operand) for operand in derive.of])


def permutation_importance(predictor: Predictor, shots: Sequence[Shot]) -> pd.DataFrame:
    """The areas lost when each measured signal is taken from other shots, greatest loss first.

    Zeros or a mean would show the predictor a plasma that never was. A clean shot of the same
    machine, at the same time on its clock, gives a real trace that says nothing of this shot.
    """
    recipe, alarm = predictor.spec.recipe, predictor.spec.alarm

    def scores(altered: Iterable[Shot]) -> list[ScoredShot]:
        # The true signal still arms the alarm, since only the model's use of it is in question.
        return [
            raw.scored(apply_rule(raw.score, shot, recipe.layout, recipe.dt, alarm))
            for raw, shot in zip(predictor.raw_scores(altered), shots, strict=True)
        ]

    permutations, unaltered, rows = draw_replacements(shots), [predictor.scores(shots)], []
    for group in signal_groups(recipe):
        altered = [
            scores(permuted(shot, other, group) for shot, other in zip(shots, others, strict=True))
            for others in permutations
        ]
        loss = paired_difference(unaltered, altered, alarm)
        rows.append({"signal": group.name, **as_columns(loss, AREAS, "_loss")})
    rows.sort(key=lambda row: -sum(row[f"{area}_loss"] for area in AREAS))
    return pd.DataFrame(rows)


def draw_replacements(shots: Sequence[Shot]) -> list[tuple[Shot, ...]]:
    """For each permutation, a clean shot for each shot, from those that best cover its times."""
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
                f"{shot.id}: has no other clean shot of its machine to take signals from"
            )
        covered = np.minimum(ends[others], ends[index]) - np.maximum(starts[others], starts[index])
        pool = others[covered >= np.sort(covered)[-_FEWEST_CANDIDATES:][0]]
        chosen.append([shots[other] for other in np.resize(rng.permutation(pool), _PERMUTATIONS)])
    return list(zip(*chosen, strict=True))


def permuted(shot: Shot, other: Shot, group: SignalGroup) -> Shot:
    """The shot with the group's values and gaps from `other`, held beyond that shot's ends."""
    rows = other.time.searchsorted(shot.time).clip(max=len(other.time) - 1)
    values, missing = shot.values.copy(), shot.missing.copy()
    values[:, group.channels] = other.values[:, group.channels][rows]
    missing[:, group.signals] = other.missing[:, group.signals][rows]
    return replace(shot, values=values, missing=missing)


@dataclass(frozen=True)
class Occlusion:
    """One shot's raw scores, as it was and with each signal held constant from several times."""

    scored: ScoredShot
    step: int
    """The time step that is explained: the alarm's, or without an alarm the peak's."""
    alarmed: bool
    signals: list[str]
    starts: np.ndarray
    """(starts,) the time steps from which a signal was held, latest first."""
    scores: np.ndarray
    """(signals, starts, step + 1) the scores of the altered shots."""

    @property
    def drops(self) -> np.ndarray:
        """(signals, starts) how much lower the score at `step` is for each alteration."""
        return self.scored.score[self.step] - self.scores[..., -1]

    @property
    def order(self) -> np.ndarray:
        """The signals' indices, largest drop first."""
        return np.argsort(-self.drops.max(axis=1), kind="stable")

    @property
    def onsets(self) -> np.ndarray:
        """(signals,) the index of the latest start that gives 90% of the signal's largest drop."""
        return (self.drops >= _ONSET_SHARE * self.drops.max(axis=1, keepdims=True)).argmax(1)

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


def occlusion(predictor: Predictor, shot: Shot) -> Occlusion:
    """Hold each measured signal from several times, up to `max_warning` before the alarm."""
    spec = predictor.spec
    (raw,) = predictor.raw_scores([shot])
    effective = apply_rule(raw.score, shot, spec.recipe.layout, spec.recipe.dt, spec.alarm)
    raised = alarmed(effective, predictor.threshold)
    step = int((raised if raised[-1] else effective).argmax())
    reach = min(step, round(spec.alarm.max_warning / spec.recipe.dt))
    back = np.unique(np.geomspace(1, max(reach, 1), _MOST_STARTS).round()).astype(int)
    starts, groups = np.maximum(step - back, 0), signal_groups(spec.recipe)
    altered = (occluded(shot, group, start, step) for group in groups for start in starts)
    scores = np.array([each.score for each in predictor.raw_scores(altered)])
    scores = scores.reshape(len(groups), len(starts), step + 1)
    names = [group.name for group in groups]
    return Occlusion(raw.scored(raw.score), step, bool(raised[-1]), names, starts, scores)


def occluded(shot: Shot, group: SignalGroup, start: int, last: int) -> Shot:
    """The shot up to time step `last`, with the group held at the values that it had at `start`."""
    kept, later = slice(last + 1), slice(start + 1, None)
    values, missing = shot.values[kept].copy(), shot.missing[kept].copy()
    values[later, group.channels] = values[start, group.channels]
    values[later, group.rates] *= 0  # a rate that has no value yet stays NaN
    missing[later, group.signals] = missing[start, group.signals]
    return replace(shot, time=shot.time[kept], values=values, missing=missing)
