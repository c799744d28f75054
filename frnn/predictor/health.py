"""Each signal's health at each time step, and whether the score can be trusted.

What training saw is normal, be it a signal that many shots lack or one that rests at zero. So
training measures for how long each of `CONDITIONS` usually lasts, and a signal is faulty once one
has lasted longer. A signal is judged by one number a time step, its level: a scalar's value, or
that of a profile's channel of the largest magnitude.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any, Self

import numpy as np
from pydantic import Field

from frnn.preprocess.recipe import ResolvedRecipe
from frnn.preprocess.store import Entry, Store
from frnn.primitives.quantiles import quantile
from frnn.primitives.settings import Settings
from frnn.primitives.shot import Shot
from frnn.primitives.step import Array, Arrays, Held, Stage

HEALTH = ("ok", "missing", "stale", "frozen", "out of range")
"""The name of each code. Where several apply, the earliest after `ok` is given."""
OK, MISSING, STALE, FROZEN, OUT_OF_RANGE = map(np.int32, range(len(HEALTH)))

CONDITIONS = ("missing", "stale", "constant", "zero", "faint", "stuck")
"""There has been no sample yet; the newest is too old; the level stays at one value; it stays at
zero, as a beam's may; its magnitude is far too small, as in a wrong unit; most channels of a
profile keep their value, or have none."""
_FROZEN = ("constant", "zero", "stuck")

PERIOD_TOLERANCE = 0.1
"""The share of the period by which a step may come early or late."""

_RECOVERY = 10
"""A signal stays out of range for so many time steps after it is back, since a model remembers."""

_USUAL = 0.99
"""Every archive has some failed diagnostics, so only this share of the shots must fit a limit."""
_WIDER, _LEAST_WIDTH = 0.5, 0.1
"""A range grows on each side by this share of its width, which is taken to be at least this share
of its magnitude."""
_FAINTER = 10.0
"""A level is faint if it is this factor below the median magnitude of every usual shot."""
_LONGER, _GRACE = 1.5, (0, 0, 3, 3, 3, 3)
"""A condition may last this factor longer than is usual, and then these further time steps."""
_THROUGHOUT = 0.9
"""A condition that lasts for this share of a shot would have lasted in a longer shot too."""
_FEWEST_SHOTS, _MOST_SHOTS, _STEPS_MEASURED = 100, 1000, 1_000_000


class SignalLimits(Settings):
    """What is normal for one signal's level, in its own unit. None sets no limit."""

    low: float | None = None
    high: float | None = None
    faint: float | None = None
    steps: dict[str, int] = Field(default_factory=dict)
    """For how many time steps each condition may last. One that is not named may last for ever."""


class HealthLimits(Settings):
    """What is normal for the model's signals on one machine."""

    signals: dict[str, SignalLimits]
    gaps: int
    """How many signals may be missing or stale at once."""

    @classmethod
    def learn(cls, store: Store, entries: Sequence[Entry]) -> Self:
        """Measure an even sample of shots. They are read twice, so that few are in memory."""
        count = _STEPS_MEASURED / np.mean([entry.steps for entry in entries])
        entries = entries[:: math.ceil(len(entries) / np.clip(count, _FEWEST_SHOTS, _MOST_SHOTS))]

        def summarise(shot: Shot) -> list[np.ndarray]:
            level = np.asfortranarray(_levels(shot, store.recipe))
            return [-np.fmin.reduce(level), np.fmax.reduce(level), -quantile(np.abs(level), 0.5)]

        summaries = np.array(list(store.map(summarise, entries)), float)
        low, high, median = quantile(summaries, _USUAL) * [[-1], [1], [-1]]
        margin = _WIDER * np.maximum(high - low, _LEAST_WIDTH * np.maximum(high, -low))
        ranges = np.array([low - margin, high + margin, median / _FAINTER])

        def worst(shot: Shot) -> tuple[np.ndarray, int]:
            steps = _longest_runs(_conditions(shot, store.recipe, ranges[2]))
            throughout = steps > _THROUGHOUT * (len(shot.time) - 1)
            return np.where(throughout, np.inf, steps), shot.missing.sum(axis=1).max()

        longest, gaps = zip(*store.map(worst, entries), strict=True)
        allowed = np.ceil(_LONGER * quantile(np.array(longest), _USUAL).T) + _GRACE
        signals = map(_signal_limits, ranges.T, allowed)
        return cls(
            signals=dict(zip(store.recipe.kept, signals, strict=True)),
            gaps=int(quantile(np.array(gaps), _USUAL)),
        )

    @classmethod
    def widest(cls, machines: Sequence[Self]) -> Self:
        """Allow whatever any of these machines allows."""
        signals = {}
        for name in machines[0].signals:
            ranges, steps = _as_arrays([machine.signals[name] for machine in machines])
            (low, _, faint), (_, high, _) = np.fmin.reduce(ranges, 1), np.fmax.reduce(ranges, 1)
            signals[name] = _signal_limits(np.array([low, high, faint]), steps.max(axis=1))
        return cls(signals=signals, gaps=max(machine.gaps for machine in machines))

    def with_ranges_of(self, others: Self) -> Self:
        """Give a range to each signal that this machine never had in training."""
        signals = {
            name: others.signals[name].but(steps=own.steps) if own.high is None else own
            for name, own in self.signals.items()
        }
        return self.but(signals=signals)


def _signal_limits(ranges: np.ndarray, steps: np.ndarray) -> SignalLimits:
    low, high, faint = (float(limit) if math.isfinite(limit) else None for limit in ranges)
    allowed = {name: int(n) for name, n in zip(CONDITIONS, steps, strict=True) if n < math.inf}
    return SignalLimits(low=low, high=high, faint=faint, steps=allowed)


def _as_arrays(each: Sequence[SignalLimits]) -> tuple[np.ndarray, np.ndarray]:
    """Give low, high and faint as (3, signals) with NaN for none, and (conditions, signals)."""
    ranges = np.array([(one.low, one.high, one.faint) for one in each], float).T
    steps = [[one.steps.get(name, np.inf) for one in each] for name in CONDITIONS]
    return ranges, np.array(steps, float)


@dataclass(frozen=True)
class HealthCheck:
    """The check of the model's signals, which changes nothing that the model reads.

    Both forms give `health` (signals,) as codes, and `faulty` (signals,) bool.
    """

    recipe: ResolvedRecipe
    limits: HealthLimits | None
    """This is None for a run that was stored without them. Only gaps are then found."""

    @cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        each, no_gaps = [], SignalLimits(steps={"missing": 0, "stale": 0})
        for name in self.recipe.kept:
            own = self.limits.signals[name] if self.limits else no_gaps
            derive = self.recipe.signals[name].derive
            if derive and not derive.fast:  # Rounding decides whether such a value stays the same.
                own = own.but(steps={key: n for key, n in own.steps.items() if key not in _FROZEN})
            each.append(own)
        ranges, steps = _as_arrays(each)
        with np.errstate(over="ignore"):
            return ranges.astype(np.float32), steps.astype(np.float32)

    @cached_property
    def _most_gaps(self) -> int:
        """Whatever training saw, some signal other than the time must have a fresh value."""
        fed = sum(bool(self.recipe.origins(name)) for name in self.recipe.kept)
        return max(min(self.limits.gaps if self.limits else fed, fed - 1), 0)

    def apply(self, shot: Shot) -> dict[str, np.ndarray]:
        """The whole-shot form. Each result has a row for each time step."""
        ((low, high, faint), steps), level = self._table, _levels(shot, self.recipe)
        lasted = _durations(_conditions(shot, self.recipe, faint))
        too_long = dict(zip(CONDITIONS, lasted > steps[:, None], strict=True))
        now = np.arange(len(level))[:, None]
        last_beyond = np.maximum.accumulate(np.where((level < low) | (level > high), now, -np.inf))
        cases = {
            MISSING: np.isnan(level),
            STALE: shot.missing,
            FROZEN: np.any([too_long[name] for name in _FROZEN], axis=0),
            OUT_OF_RANGE: too_long["faint"] | (now - last_beyond <= _RECOVERY),
        }
        too_many = shot.missing & (shot.missing.sum(axis=1, keepdims=True) > self._most_gaps)
        faulty = np.any([*too_long.values(), too_many, cases[OUT_OF_RANGE]], axis=0)
        return {"health": np.select(list(cases.values()), list(cases), OK), "faulty": faulty}

    def stage(self, xp: ModuleType) -> Stage:
        """The one-step form. It takes the `Held` signals in order, and `begun`."""
        (low, high, faint), steps = self._table

        def level_of(values: Array) -> Array:
            if len(values) == 1:
                return values[0]
            known = xp.where(xp.isnan(values), 0, values)
            largest = xp.where(-known.min() > known.max(), known.min(), known.max())
            return xp.where(xp.isnan(values).all(), np.nan, largest)

        def is_stuck(values: Array, before: Array | None) -> Array:
            if before is None:
                return xp.array(False)
            return 2 * (xp.isnan(values) | (values == before)).sum() > len(values)

        def advance(state: Any, signals: Sequence[Held], begun: Array) -> tuple[Any, Arrays]:
            level = xp.stack([level_of(signal.values) for signal in signals])
            gap = xp.stack([signal.missing for signal in signals])
            never, same = xp.isnan(level), ~gap & (level == state["level"])
            weak = ~gap & (abs(level) < faint)
            before = state["profiles"]
            most = ~gap & xp.stack(
                [is_stuck(x.values, before.get(k)) for k, x in enumerate(signals)]
            )
            holds = never, gap & ~never, same & (level != 0), same & (level == 0), weak, most
            lasted = xp.where(xp.stack(holds) & begun, state["lasted"] + 1, 0)
            absent, stale, constant, zero, small, stuck = lasted > steps
            back = xp.where(begun & ((level < low) | (level > high)), 0, state["back"] + 1)

            frozen, outside = constant | zero | stuck, small | (back <= _RECOVERY)
            health = xp.where(frozen, FROZEN, xp.where(outside, OUT_OF_RANGE, OK))
            health = xp.where(never, MISSING, xp.where(gap, STALE, health))
            faulty = absent | stale | frozen | outside | (gap & (gap.sum() > self._most_gaps))
            after = {"level": xp.where(begun, level, np.nan), "lasted": lasted, "back": back}
            after["profiles"] = {k: xp.where(begun, signals[k].values, np.nan) for k in before}
            return after, {"health": health, "faulty": faulty}

        state = {"level": np.full_like(low, np.nan), "back": np.full_like(low, np.inf)}
        channels = enumerate(signal.channels for signal in self.recipe.layout)
        profiles = {k: np.full(size, np.nan, np.float32) for k, size in channels if size > 1}
        return Stage(state | {"lasted": np.zeros_like(steps), "profiles": profiles}, advance)


def period_stage(xp: ModuleType, dt: float) -> Stage:
    """Takes the time, and says whether it is one period after the last. On a grid it always is.

    A clock that goes back means a new shot without a reset, so no later step is on its period.
    """

    def advance(state: Any, time: Array) -> tuple[Any, Array]:
        last, stepped, went_back = state
        slack = xp.minimum(abs(time) * 2.0**-23, dt / 4)  # A caller's clock may be float32.
        on_period = abs(time - last - dt) <= PERIOD_TOLERANCE * dt + slack
        went_back |= stepped & (time < last - dt)
        after = time, xp.array(True), went_back
        return after, xp.isfinite(time) & (on_period | ~stepped) & ~went_back

    return Stage((np.float64(0), np.False_, np.False_), advance)


def _levels(shot: Shot, recipe: ResolvedRecipe) -> np.ndarray:
    """Give (steps, signals) float32, which are NaN until a signal's first sample."""
    if shot.values.shape[1] == len(recipe.layout):
        return shot.values
    starts = np.cumsum([0, *(signal.channels for signal in recipe.layout[:-1])])
    least, most = (extreme.reduceat(shot.values, starts, axis=1) for extreme in (np.fmin, np.fmax))
    return np.where(-least > most, least, most)


def _are_stuck(shot: Shot, recipe: ResolvedRecipe) -> np.ndarray:
    """Give (steps, signals) bool: whether most of a profile's channels have no new value."""
    if shot.values.shape[1] == len(recipe.layout):
        return np.zeros_like(shot.missing)
    channels, kept = np.array([one.channels for one in recipe.layout]), np.isnan(shot.values)
    kept[1:] |= shot.values[1:] == shot.values[:-1]
    count = np.add.reduceat(kept, channels.cumsum() - channels, axis=1, dtype=np.int32)
    return (2 * count > channels) & (channels > 1)


def _conditions(shot: Shot, recipe: ResolvedRecipe, faint: np.ndarray) -> np.ndarray:
    """Say where each of `CONDITIONS` holds, as (conditions, steps, signals) bool."""
    level, gap = _levels(shot, recipe), shot.missing
    fresh = np.where(gap, np.nan, level)
    same = np.vstack([np.zeros_like(gap[:1]), fresh[1:] == level[:-1]])
    conditions = {
        "missing": np.isnan(level),
        "stale": gap & ~np.isnan(level),
        "constant": same & (level != 0),
        "zero": same & (level == 0),
        "faint": np.abs(fresh) < faint,
        "stuck": ~gap & _are_stuck(shot, recipe),
    }
    return np.stack([conditions[name] for name in CONDITIONS])


def _longest_runs(holds: np.ndarray) -> np.ndarray:
    """Give the highest of `_durations` over time, as (conditions, signals), at far less cost."""
    conditions, steps, signals = holds.shape
    padded = np.zeros((conditions, signals, steps + 2), bool)
    padded[..., 1:-1] = holds.swapaxes(1, 2)
    flat = padded.ravel()
    begins, ends = np.flatnonzero(flat[1:] != flat[:-1]).reshape(-1, 2).T
    longest = np.zeros(conditions * signals, int)
    np.maximum.at(longest, begins // (steps + 2), ends - begins)
    return longest.reshape(conditions, signals)


def _durations(holds: np.ndarray) -> np.ndarray:
    """Count the time steps for which each condition has lasted: (conditions, steps, signals)."""
    total = holds.cumsum(axis=1, dtype=np.int32)
    return total - np.maximum.accumulate(np.where(holds, 0, total), axis=1)
