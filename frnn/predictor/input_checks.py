"""Warning when new shots are unlike those of training, since their scores then mean little.

Each signal of a shot is summed up in four measures. Training keeps the quantiles of those over
its shots. A new shot is unusual if it is far beyond every training shot, or if it and the median of
the new shots are well beyond most training shots. Every archive has a few shots with a failed
diagnostic, so those are only noted, unless they are off by as much as a wrong unit would be.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from frnn.predictor.health import HealthLimits
from frnn.predictor.shares import MedianShot
from frnn.preprocess.recipe import ResolvedRecipe
from frnn.preprocess.store import Entry, Store
from frnn.primitives.formatting import counted, listed, milliseconds
from frnn.primitives.quantiles import quantile
from frnn.primitives.settings import Settings
from frnn.primitives.shot import UNNAMED_MACHINE, Shot

log = logging.getLogger(__name__)

MAGNITUDE, MEDIAN, MISSING, INTERVAL = range(4)
"""The measures: the 90th percentile of |value|, the median value, the share of time steps that
are missing, and the seconds between the source's samples."""
_QUANTILES = (0, 0.05, 0.95, 1)
_SHOTS_MEASURED, _STEPS_MEASURED = 256, 512
_SEVERAL_SHOTS = 5
_WELL_BEYOND, _FAR, _WRONG_UNIT = 3.0, 10.0, 200.0
"""The margins, as factors."""
_MORE_THAN_A_FEW = 0.1
_COARSER, _MORE_MISSING, _EMPTY = 1.5, 0.3, 0.99


class InputStatistics(Settings):
    """What the training shots of one machine looked like."""

    fewest_steps: int
    quantiles: tuple[tuple[tuple[float | None, ...], ...], ...]
    """(signals, measures, quantiles), and None where no shot had a value."""
    limits: HealthLimits | None = None
    median_shot: MedianShot | None = None
    """These two serve the predictor's step. A run may have been stored without them."""


def describe_inputs(store: Store, entries: Sequence[Entry]) -> dict[str, InputStatistics]:
    """Measure an even sample of each machine's training shots."""
    statistics = {}
    for machine in dict.fromkeys(entry.id.machine for entry in entries):
        own = [entry for entry in entries if entry.id.machine == machine]
        sample = own[:: -(-len(own) // _SHOTS_MEASURED)]
        measures = np.stack(list(store.map(lambda shot: _measure(shot, store.recipe), sample)))
        quantiles = np.stack([quantile(measures, level) for level in _QUANTILES], axis=-1)
        statistics[machine] = InputStatistics(
            fewest_steps=min(entry.steps for entry in own),
            quantiles=np.where(np.isfinite(quantiles), quantiles, np.array(None)).tolist(),
            limits=HealthLimits.learn(store, own),
            median_shot=MedianShot.learn(store, own),
        )
    return statistics


def checked(
    shots: Iterable[Shot], recipe: ResolvedRecipe, trained: Mapping[str, InputStatistics]
) -> Iterator[Shot]:
    """Pass shots through, and after the last one warn by machine and signal."""

    def usual(machine: str) -> np.ndarray:
        """Return (signals, measures, quantiles). A new machine is compared with all known ones."""
        known = [trained[machine]] if machine in trained else trained.values()
        if not known:
            return np.full((len(recipe.kept), 4, len(_QUANTILES)), np.nan)
        each = np.array([one.quantiles for one in known], float)
        return np.concatenate([np.fmin.reduce(each[..., :2]), np.fmax.reduce(each[..., 2:])], -1)

    fewest = min((one.fewest_steps for one in trained.values()), default=0)
    by_machine: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
    for shot in shots:
        measures = by_machine[shot.id.machine][shot.id.number] = _measure(shot, recipe)
        if len(shot.time) < fewest / 2:  # It has hardly begun, so small values are no surprise.
            small = measures[:, MAGNITUDE] < usual(shot.id.machine)[:, MAGNITUDE, 1]
            measures[small, MAGNITUDE] = measures[small, MEDIAN] = np.nan
        yield shot

    for machine, by_shot in by_machine.items():
        numbers, measures = np.array(list(by_shot)), np.stack(list(by_shot.values()), axis=1)
        total = counted(len(numbers), "shot")
        if machine != UNNAMED_MACHINE:
            total += f" of {machine}"
        for name, new, old in zip(recipe.kept, measures, usual(machine), strict=True):
            found = [one for one in _departures(new, old) if one.shots.any()]
            if worst := max(found, key=lambda one: one.serious, default=None):
                some = listed(numbers[worst.shots].tolist(), 3)
                where = f"in {worst.shots.sum()} of {total} ({some})"
                level = logging.WARNING if worst.serious else logging.INFO
                log.log(level, "'%s' %s %s: %s", name, worst.what, where, worst.advice)


@dataclass(frozen=True)
class _Departure:
    shots: np.ndarray
    """(shots,) bool: the shots that depart from training in this way."""
    what: str
    advice: str
    gross: bool = False

    @property
    def serious(self) -> bool:
        return self.gross or bool(self.shots.mean() >= _MORE_THAN_A_FEW)


def _departures(new: np.ndarray, usual: np.ndarray) -> Iterator[_Departure]:
    """Compare one signal's measures (shots, measures) with training's (measures, quantiles).

    A NaN on either side compares as no departure.
    """
    least, low, high, most = usual.T
    typical, several = quantile(new, 0.5), len(new) >= _SEVERAL_SHOTS

    empty = new[:, MISSING] >= _EMPTY
    if not most[MISSING] >= _EMPTY or (empty.mean() > 0.5 and high[MISSING] < _EMPTY):
        yield _Departure(empty, "is empty", "they are scored without it")

    limit = _COARSER * (high if typical[INTERVAL] > _COARSER * high[INTERVAL] else most)[INTERVAL]
    coarser = new[:, INTERVAL] > limit
    yield _Departure(
        coarser,
        "is sampled more coarsely",
        f"it comes every {milliseconds(np.max(new[coarser, INTERVAL], initial=0))}, where training "
        f"had it every {milliseconds(high[INTERVAL])}, so the scores are unreliable",
    )

    limit = high[MISSING] + _MORE_MISSING
    if several and typical[MISSING] > limit:
        yield _Departure(new[:, MISSING] > limit, "is mostly missing", "training had fewer gaps")

    outside = _outside(new, least, most, _FAR)
    gross = outside & _outside(new, low, high, _WRONG_UNIT, signs=False)
    if several and _outside(typical[None], low, high, _WELL_BEYOND)[0]:
        outside |= _outside(new, low, high, _WELL_BEYOND)
    if outside.any():
        yield _Departure(
            outside,
            "is far out of range",
            f"its median is {quantile(new[outside, MEDIAN], 0.5):.3g}, where training shots had "
            f"{low[MEDIAN]:.3g} to {high[MEDIAN]:.3g}; check its unit, scale and sign",
            gross.any(),
        )


def _outside(
    new: np.ndarray, low: np.ndarray, high: np.ndarray, margin: float, signs: bool = True
) -> np.ndarray:
    """Say which shots are too large, too small or of the wrong sign, by the factor `margin`."""
    magnitude, median = new[:, MAGNITUDE], new[:, MEDIAN]
    large = (magnitude > margin * high[MAGNITUDE]) & (high[MAGNITUDE] > 0)
    small = magnitude < low[MAGNITUDE] / margin
    # A sign counts only for a signal that keeps well clear of zero.
    nearest = np.fmax(low[MEDIAN], -high[MEDIAN])
    clear = nearest > high[MAGNITUDE] / (2 * margin)
    flipped = clear & (median * np.sign(low[MEDIAN]) < -nearest / margin)
    return large | small | (flipped & signs)


def _measure(shot: Shot, recipe: ResolvedRecipe) -> np.ndarray:
    """Return (signals, measures). A profile is represented by its largest channel."""
    rows = shot.values[:: -(-len(shot.time) // _STEPS_MEASURED)]
    starts = np.cumsum([0, *(signal.channels for signal in recipe.layout[:-1])])
    values = np.fmax.reduceat(rows, starts, axis=1).astype(np.float64)
    origins = ([recipe.signals[of] for of in recipe.origins(name)] for name in recipe.kept)
    sizes = [max((one.block_size(recipe.dt) for one in own), default=1) for own in origins]
    interval = np.maximum(shot.cadence[:, 0], recipe.dt / np.array(sizes))  # Finer does not show.
    missing = np.asfortranarray(shot.missing).mean(0)  # which is faster with time contiguous
    columns = quantile(np.abs(values), 0.9), quantile(values, 0.5), missing, interval
    return np.stack(columns, axis=-1)
