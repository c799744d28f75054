"""Permutation importance: the area that is lost when a signal is taken from other shots.

The shots are altered and scored again, so this serves any model.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, starmap, zip_longest
from typing import Any

import numpy as np
import pandas as pd

from frnn.evaluate import paired_difference
from frnn.evaluate.intervals import AREAS, as_columns
from frnn.hardware.devices import Devices
from frnn.predictor.predictor import Predictor
from frnn.predictor.scoring import VALUES_AT_ONCE, RawScores
from frnn.preprocess.derive import OPS
from frnn.preprocess.recipe import ResolvedRecipe
from frnn.preprocess.splits import validation_folds
from frnn.preprocess.store import Entry, Store
from frnn.primitives.errors import InputError
from frnn.primitives.shot import ScoredShot, Shot, ShotId
from frnn.primitives.threads import in_groups, in_threads

_PERMUTATIONS = 3
_FEWEST_CANDIDATES = 5
"""A shot's replacements are drawn from at least this many clean shots, if there are so many."""
_WORK, _WORK_BESIDE_WEIGHTS = 1.2e10, 20_000
"""What a report may spend, and what preparing a time step costs, in multiplications by a weight."""
_MOST_WEIGHTS = 500_000
"""A forest has more, but a time step meets few of them."""
_FEWEST_OF_A_CLASS = 5
_VALUES_FOR_A_THREAD = 2**20

LeftOut = Mapping[ShotId, np.ndarray]
"""For each shot that tuned the threshold, (members,) bool: which did not learn from it."""


def out_of_fold(predictor: Predictor, left_out: LeftOut) -> Predictor:
    """Give the predictor that scores these shots as they were scored to tune the threshold."""
    if all(members.all() for members in left_out.values()):
        return predictor
    return _OutOfFold(predictor.spec, predictor.weights, predictor.threshold, left_out)


@dataclass(frozen=True)
class _OutOfFold(Predictor):
    """Scores each training shot of a cross-fitted run by the members that left it out."""

    left_out: LeftOut

    def raw_scores(self, shots: Iterable[Shot], devices: Devices = ()) -> Iterator[RawScores]:
        shots = list(shots)
        raws: dict[int, RawScores] = {}
        rows = np.array([self.left_out[shot.id] for shot in shots])
        for members, places in validation_folds(range(len(shots)), rows).items():
            own = self.of_members(members).raw_scores((shots[k] for k in places), devices)
            raws.update(zip(places, own, strict=True))
        return (raws[place] for place in range(len(shots)))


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
        groups.append(SignalGroup(name, own, own.repeat(widths), (own & rates).repeat(widths)))
    return groups


def _is_rate(recipe: ResolvedRecipe, name: str) -> bool:
    """Whether a signal is a difference or deviation, or a mean, multiple or fraction of one."""
    if (derive := recipe.signals[name].derive) is None:
        return False
    return not derive.fast and OPS[derive.op].is_rate([_is_rate(recipe, of) for of in derive.of])


def permutation_importance(
    predictor: Predictor,
    shots: Sequence[Shot],
    permutations: int = _PERMUTATIONS,
    devices: Devices = (),
    steps_at_once: int = 0,
) -> pd.DataFrame:
    """The areas lost when each measured signal is taken from other shots, greatest loss first.

    Zeros or a mean would show the predictor a plasma that never was. A clean shot of the same
    machine, at the same time on its clock, gives a real trace that says nothing of this shot.

    The number of time steps that are scored at once sets the batch size, and so decides whether a
    network must be compiled again. By default it is that of the shots.
    """
    groups, drawn = signal_groups(predictor.spec.recipe), draw_replacements(shots, permutations)
    altered = _all_permuted(shots, groups, drawn)
    size = steps_at_once or sum(len(shot.time) for shot in shots)
    batches = in_groups(chain(shots, altered), lambda s: len(s.time), size)
    raws = chain.from_iterable(predictor.raw_scores(batch, devices) for batch in batches)

    def next_scores() -> list[ScoredShot]:
        # The true signal still arms the alarm, since only the model's use of it is in question.
        pairs = zip(shots, raws, strict=False)
        return [raw.scored(predictor.alarm.apply(raw.score, shot)) for shot, raw in pairs]

    unaltered, rows = [next_scores()], []
    for group in groups:
        loss = paired_difference(unaltered, [next_scores() for _ in drawn], predictor.spec.alarm)
        rows.append({"signal": group.name, **as_columns(loss, AREAS, "_loss")})
    rows.sort(key=lambda row: -sum(row[f"{area}_loss"] for area in AREAS))
    return pd.DataFrame(rows)


def importance_for_report(
    predictor: Predictor, store: Store, left_out: LeftOut, devices: Devices = ()
) -> dict[str, Any]:
    """Give the `importance` of metrics.json: one permutation of the shots that tuned the threshold.

    It may cost as much as scoring those shots once, or a few seconds of one core if that is more.
    Where that does not cover them all, it takes a sample.
    """
    entries = [entry for entry in store.entries if entry.id in left_out]
    if not any(entry.disrupts for entry in entries):
        return {"skipped": "it takes disruptions, and none of the validation shots has one"}
    steps = sum(entry.steps for entry in entries)
    used = np.mean(list(left_out.values()))  # the share of the members that score a shot
    weights = min(used * sum(array.size for array in predictor.weights.values()), _MOST_WEIGHTS)
    budget = max(steps, _WORK / (weights + _WORK_BESIDE_WEIGHTS))
    sample = _sample(entries, budget / (1 + len(signal_groups(predictor.spec.recipe))))
    disruptive = sum(entry.disrupts for entry in sample)
    fewest = min(disruptive, len(sample) - disruptive)
    if not fewest or (fewest < _FEWEST_OF_A_CLASS and len(sample) < len(entries)):
        return {"skipped": "too few shots could be scored in a small part of a fit's time"}
    shots = list(in_threads(store.read, sample))
    # These shots were scored in equal groups, and so the network is compiled for that size.
    groups = math.ceil(steps * sum(predictor.spec.normaliser.channels) / VALUES_AT_ONCE)
    scorer, at_once = out_of_fold(predictor, left_out), math.ceil(steps / groups)
    try:
        table = permutation_importance(scorer, shots, 1, devices, at_once)
    except InputError as error:
        return {"skipped": str(error)}
    return {"shots": len(sample), "of": len(entries), "signals": table.to_dict("records")}


def _sample(entries: Sequence[Entry], steps: float) -> list[Entry]:
    """Draw disruptive and clean shots in turn, up to so many time steps."""
    drawn = [entries[index] for index in np.random.default_rng(0).permutation(len(entries))]
    classes = ([entry for entry in drawn if entry.disrupts == kind] for kind in (True, False))
    in_turn = [entry for pair in zip_longest(*classes) for entry in pair if entry]
    count = np.cumsum([entry.steps for entry in in_turn]).searchsorted(steps, side="right")
    return sorted(in_turn[:count], key=lambda entry: entry.id)


def draw_replacements(
    shots: Sequence[Shot], permutations: int = _PERMUTATIONS
) -> list[tuple[Shot, ...]]:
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
        chosen.append([shots[other] for other in np.resize(rng.permutation(pool), permutations)])
    return list(zip(*chosen, strict=True))


def _all_permuted(
    shots: Sequence[Shot], groups: Sequence[SignalGroup], drawn: Sequence[Sequence[Shot]]
) -> Iterator[Shot]:
    """Permute the shots for each group and each draw of replacements, a few at a time."""
    cases = (
        (shot, other, group)
        for group in groups
        for others in drawn
        for shot, other in zip(shots, others, strict=True)
    )
    shares = in_groups(cases, lambda case: case[0].values.size, _VALUES_FOR_A_THREAD)
    return chain.from_iterable(in_threads(lambda share: list(starmap(permuted, share)), shares))


def permuted(shot: Shot, other: Shot, group: SignalGroup) -> Shot:
    """The shot with the group's values and gaps from `other`."""
    rows = same_times(shot, other)
    values, missing = shot.values.copy(), shot.missing.copy()
    values[:, group.channels] = other.values[:, group.channels][rows]
    missing[:, group.signals] = other.missing[:, group.signals][rows]
    return replace(shot, values=values, missing=missing)


def same_times(shot: Shot, other: Shot) -> np.ndarray:
    """Give the time step of `other` at each of the shot's times. Beyond its ends, they stand in."""
    return other.time.searchsorted(shot.time).clip(max=len(other.time) - 1)
