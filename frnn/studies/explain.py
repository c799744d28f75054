"""Which signals a predictor relies on: permutation importance over shots, and occlusion in one.

Both alter one signal at a time and score the shots again, so they serve any model.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import repeat

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from frnn.evaluate import paired_difference, style
from frnn.evaluate.intervals import AREAS, as_columns
from frnn.hardware.devices import Devices
from frnn.predictor.predictor import Predictor
from frnn.predictor.scoring import RawScores
from frnn.preprocess.derive import OPS
from frnn.preprocess.recipe import ResolvedRecipe
from frnn.preprocess.splits import validation_folds
from frnn.preprocess.store import Store
from frnn.primitives.errors import InputError
from frnn.primitives.formatting import milliseconds, shortened
from frnn.primitives.outputs import FIGURE_SUFFIXES, Out, Outputs
from frnn.primitives.shot import Label, ScoredShot, Shot, ShotId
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
    left_out: Mapping[ShotId, np.ndarray] | None,
) -> pd.DataFrame:
    """Permutation importance over a store's labelled shots. `splits` are the run's own.

    With the run's `left_out`, only the shots that tuned its threshold count, scored as they were.
    """
    paths = _IMPORTANCE_FILES.check(out)
    split_of = {shot: split for shot, (split, _) in splits.items()}
    with source as store:
        entries = [entry for entry in store.entries if entry.label]
        if left_out:
            entries = [entry for entry in entries if entry.id in left_out]
        if not entries:
            raise InputError(f"{store.provenance.source}: has no labels; name a shot instead")
        shots = list(predictor.checked(map(store.read, entries)))
        simulated = predictor.spec.simulated or store.provenance.simulated
    if left_out and not np.all(list(left_out.values())):
        predictor = _OutOfFold(predictor.spec, predictor.weights, predictor.threshold, left_out)
    elif seen := sum(split_of.get(shot.id) == "train" for shot in shots):
        log.warning("%d of these %d shots were used to train this predictor", seen, len(shots))
    table = permutation_importance(predictor, shots)
    _IMPORTANCE_FILES.write_table(paths, table)
    _IMPORTANCE_FILES.write_figure(paths, lambda: importance_figure(table, simulated))
    return table


@dataclass(frozen=True)
class _OutOfFold(Predictor):
    """Scores each training shot of a cross-fitted run by the members that left it out."""

    left_out: Mapping[ShotId, np.ndarray]

    def raw_scores(self, shots: Iterable[Shot], devices: Devices = ()) -> Iterator[RawScores]:
        shots = list(shots)
        raws: dict[ShotId, RawScores] = {}
        rows = np.array([self.left_out[shot.id] for shot in shots])
        for members, own in validation_folds(shots, rows).items():
            raws |= {raw.shot.id: raw for raw in self.of_members(members).raw_scores(own, devices)}
        return (raws[shot.id] for shot in shots)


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
    threshold = predictor.threshold
    _OCCLUSION_FILES.write_figure(paths, lambda: occlusion_figure(found, threshold, simulated))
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
        groups.append(SignalGroup(name, own, own.repeat(widths), (own & rates).repeat(widths)))
    return groups


def _is_rate(recipe: ResolvedRecipe, name: str) -> bool:
    """Whether a signal is a difference or deviation, or a mean, multiple or fraction of one."""
    if (derive := recipe.signals[name].derive) is None:
        return False
    return OPS[derive.op].is_rate([_is_rate(recipe, operand) for operand in derive.of])


def permutation_importance(predictor: Predictor, shots: Sequence[Shot]) -> pd.DataFrame:
    """The areas lost when each measured signal is taken from other shots, greatest loss first.

    Zeros or a mean would show the predictor a plasma that never was. A clean shot of the same
    machine, at the same time on its clock, gives a real trace that says nothing of this shot.
    """

    def scores(altered: Iterable[Shot]) -> list[ScoredShot]:
        # The true signal still arms the alarm, since only the model's use of it is in question.
        pairs = zip(predictor.raw_scores(altered), shots, strict=True)
        return [raw.scored(predictor.alarm.apply(raw.score, shot)) for raw, shot in pairs]

    permutations, unaltered, rows = draw_replacements(shots), [predictor.scores(shots)], []
    for group in signal_groups(predictor.spec.recipe):
        altered = [scores(map(permuted, shots, others, repeat(group))) for others in permutations]
        loss = paired_difference(unaltered, altered, predictor.spec.alarm)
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
    effective = predictor.alarm.apply(raw.score, shot)
    raised = predictor.alarm.raised(effective)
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


_MOST_SIGNALS = 24
_COLOURS = (style.ORANGE, style.PURPLE, style.GREEN)
_SMALLEST_DRAWN = 0.1
"""A signal gets its own line if its drop is over this share of the largest."""


def importance_figure(table: pd.DataFrame, simulated: bool) -> Figure:
    """Bars of both areas' loss by signal, with 95% intervals."""
    shown = table.head(_MOST_SIGNALS)
    figure = _figure(1.2 + 0.3 * len(shown))
    axes = figure.subplots()
    for area, colour, shift in zip(AREAS, (style.BLUE, style.ORANGE), (-0.19, 0.19), strict=True):
        rows = np.arange(len(shown)) + shift
        axes.barh(rows, shown[f"{area}_loss"], 0.36, color=colour, label=area)
        low, high = shown[f"{area}_loss_low"], shown[f"{area}_loss_high"]
        axes.hlines(rows, low, high, color=style.INK, linewidth=0.9)
    axes.axvline(0, color=style.RULE, linewidth=0.9)
    axes.grid(axis="x", color=style.GRID)
    _style_axes(axes, "Permutation importance: area lost (95% interval)")
    _name_rows(axes, shown["signal"], len(table))
    style.add_legend(axes)
    return style.mark_simulated(figure, simulated)


def occlusion_figure(found: Occlusion, threshold: float, simulated: bool) -> Figure:
    """The score with and without the chief signals' occlusion, above a map of all the drops."""
    heights = 1.7, 0.22 * min(len(found.signals), _MOST_SIGNALS)
    figure = _figure(2.1 + sum(heights))
    above, below = figure.subplots(2, height_ratios=heights)
    moment = "alarm" if found.alarmed else "peak"
    _draw_scores(above, found, threshold, moment)
    _draw_drops(below, found, moment)
    return style.mark_simulated(figure, simulated)


def _draw_scores(axes: Axes, found: Occlusion, threshold: float, moment: str) -> None:
    time, score, step = found.scored.time, found.scored.score, found.step
    shown = slice(found.starts[-1], step + (step - found.starts[-1]) // 2 + 1)
    axes.plot(time[shown], score[shown], color=style.BLUE, linewidth=1.8, label="score")
    axes.axhline(threshold, color=style.RED, linewidth=0.9, linestyle="--", label="threshold")
    axes.axvline(time[step], color=style.RED, linewidth=1.1, label=moment)
    label = found.scored.label
    if label and label.disruption is not None and shown.stop >= len(time):
        axes.axvline(label.disruption, color=style.INK, linestyle=":", label="disruption")
    drops = found.drops.max(axis=1)
    for index, colour in zip(found.order, _COLOURS, strict=False):
        if drops[index] > _SMALLEST_DRAWN * drops.max():
            onset = found.onsets[index]
            after = slice(found.starts[onset], step + 1)
            (line,) = axes.plot(time[after], found.scores[index, onset, after], "o-", color=colour)
            name = shortened(found.signals[index], 18)
            line.set(markevery=[0], markersize=4, label=f" {name} occluded")
    _style_axes(axes, f"Time in {shortened(str(found.scored.id))} (s)")
    style.add_legend(axes)


def _draw_drops(axes: Axes, found: Occlusion, moment: str) -> None:
    order, time = found.order[:_MOST_SIGNALS], found.scored.time
    drops, back = found.drops[order, ::-1], (time[found.step] - time[found.starts])[::-1]
    limit = float(np.abs(drops).max()) or 1.0
    columns, rows = np.arange(len(back) + 1) - 0.5, np.arange(len(order) + 1) - 0.5
    mesh = axes.pcolormesh(columns, rows, drops, cmap="RdBu_r", vmin=-limit, vmax=limit)
    ticks = range(0, len(back), 1 + len(back) // 8)
    axes.set_xticks(ticks, [milliseconds(back[tick]).removesuffix(" ms") for tick in ticks])
    _style_axes(axes, f"Occluded from (ms before the {moment})")
    _name_rows(axes, [found.signals[index] for index in order], len(found.signals))
    bar = axes.figure.colorbar(mesh, ax=axes, aspect=3 * len(order))
    bar.set_label("Drop in score", color=style.INK, size=style.SMALL_TEXT_SIZE)
    style.tidy(bar.ax)


def _figure(height: float) -> Figure:
    return style.NotebookFigure(figsize=(1.1 * style.WIDTH, height), layout="constrained")


def _style_axes(axes: Axes, xlabel: str) -> None:
    style.tidy(axes)
    axes.set_xlabel(xlabel, color=style.INK, size=style.TEXT_SIZE, parse_math=False, usetex=False)


def _name_rows(axes: Axes, names: Sequence[str], total: int) -> None:
    """Label the rows verbatim, since a name with dollar signs is not a formula."""
    labels = [shortened(name, 24) for name in names]
    axes.set_yticks(range(len(labels)), labels, parse_math=False, usetex=False, color=style.INK)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    if total > len(labels):
        axes.set_ylabel(f"The first {len(labels)} of {total} signals", color=style.MUTED)
