"""From physical units to a model's inputs, by statistics of the training shots alone.

Every normaliser centres and scales a signal, transforms it, clips it and smooths it, in that order.
A signal's recent changes, if they are asked for, are treated as further signals. To add a type,
subclass `Method` and name the class in `METHODS`. Any new key goes into `NormaliserSettings`.
"""

import functools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from types import ModuleType
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field, field_validator

from frnn.preprocess.derive import MAX_LOOK_BACK
from frnn.preprocess.features import banded, changes_stage, in_bands, with_changes, with_changes_at
from frnn.primitives.settings import Settings
from frnn.primitives.shot import Shot, Signal
from frnn.primitives.step import Array, Held, Stage, pushed
from frnn.primitives.threads import in_threads

_SAMPLES_KEPT = 256
"""For each shot and signal, so that memory does not grow with the length of shots."""
_PLACES = np.arange(_SAMPLES_KEPT) * ((5**0.5 - 1) / 2) % 1
"""Spread by the golden ratio, since an even stride could land on one channel every time."""
_LONG_SHOT = 4096
"""In time steps. Of a longer shot, the types that keep samples look only at `_PLACES`."""
_VALUES_AT_ONCE, _FEWEST_STEPS_AT_ONCE = 2**17, 256
"""A long shot is normalised in pieces that stay in the processor's cache."""
_IQR_OF_A_NORMAL = 1.349
_LEVELS = tuple((knot + 0.5) / 64 for knot in range(64))

Knots = tuple[float, ...]
_Fit = tuple[float, float, Knots]
"""One signal's part of a `Scaling`."""


class NormaliserSettings(Settings):
    type: str = "robust"
    clip: float | None = Field(None, gt=0, le=60_000)
    """Outputs stay within plus or minus this. None means 10 for `robust`, else 100."""
    window: int = Field(10, ge=1, le=10_000)
    """The number of time steps that `averagevar` averages."""
    window_decay: float = Field(2.0, gt=0)
    """The number of time steps over which its weights fall by a factor e."""
    mark_missing: bool = True
    """Also feed the model one flag for each signal, which is set while that signal is missing."""
    bands: int | None = Field(None, ge=1)
    """First average neighbouring channels of a profile, so that it has at most this many."""
    changes: tuple[Annotated[int, Field(ge=1, le=MAX_LOOK_BACK)], ...] = Field((), max_length=8)
    """Also feed it each signal's change over each of these numbers of time steps."""

    @field_validator("type")
    @classmethod
    def _registered(cls, name: str) -> str:
        if name not in METHODS:
            raise ValueError(f"should be one of {', '.join(METHODS)}")
        return name


class Scaling(Settings):
    """Each signal becomes (x - centre) * gain. A profile's channels share one centre and gain.

    The gain is zero for a signal that never varied in training, since a model knows nothing of it.
    """

    centre: tuple[float, ...]
    gain: tuple[float, ...]
    knots: tuple[Knots, ...] = ()
    """Further fitted numbers for each signal, such as the quantiles of its scaled values."""


@dataclass(frozen=True)
class Method(ABC):
    """A type of normaliser. `transform` and `smooth` each have a one-step form that must agree."""

    settings: NormaliserSettings
    channels: tuple[int, ...]

    keys: ClassVar[tuple[str, ...]] = ()
    """The keys that this type reads, beside those that all types read."""
    default_clip: ClassVar[float] = 100

    def sample(self, steps: int) -> np.ndarray | None:
        """Choose which of a shot's time steps are summarised. None means all of them."""
        return None

    def summarise(self, values: np.ndarray) -> np.ndarray:
        """What to keep of one shot's values of a signal: their mean, deviation, least and most."""
        values = values.astype(np.float64)  # the square of a density overflows float32
        return np.array([values.mean(), values.std(), values.min(), values.max()])

    @abstractmethod
    def centre_and_spread(self, summaries: list[np.ndarray]) -> tuple[float, float]:
        """Fit one signal, from the summary of each shot that has it."""

    def knots(self, summaries: list[np.ndarray], centre: float, gain: float) -> Knots:
        """Fit whatever else `transform` needs for one signal. There may be no summaries."""
        return ()

    def transform(self, x: np.ndarray, knots: Sequence[Knots]) -> np.ndarray:
        """Map the scaled (steps, channels) float32 values, in place if possible. NaN stays NaN."""
        return x

    def transform_step(self, xp: ModuleType, x: Array, knots: Sequence[Knots]) -> Array:
        return x

    def smooth(self, x: np.ndarray) -> np.ndarray:
        """Filter the clipped (steps, channels) float32 values over time, without looking ahead."""
        return x

    def smooth_stage(self, xp: ModuleType) -> Stage:
        """It takes one row of values, and whether the shot has begun."""
        return Stage((), lambda state, x, begun: (state, x))


class Robust(Method):
    """Scales by the median and the quartiles, and compresses outliers with arcsinh."""

    default_clip = 10

    def sample(self, steps: int) -> np.ndarray | None:
        return (_PLACES * steps).astype(int) if steps > _LONG_SHOT else None

    def summarise(self, values: np.ndarray) -> np.ndarray:
        if len(values) > _SAMPLES_KEPT:
            values = values[(_PLACES * len(values)).astype(int)]
        return values.astype(np.float64)

    def centre_and_spread(self, summaries: list[np.ndarray]) -> tuple[float, float]:
        values = np.concatenate(summaries)
        low, centre, high = np.quantile(values, [0.25, 0.5, 0.75])
        return centre, (high - low) / _IQR_OF_A_NORMAL or _typical(np.abs(values - centre))

    def transform(self, x: np.ndarray, knots: Sequence[Knots]) -> np.ndarray:
        """NumPy's arcsinh is vectorised only for AVX-512, and otherwise ten times slower."""
        with np.errstate(over="ignore"):
            y = np.square(x)
        y += 1
        np.sqrt(y, out=y)
        y += np.abs(x)
        np.copysign(np.log(y, out=y), x, out=y)
        overflowed = np.isinf(y)
        return np.arcsinh(x, out=y, where=overflowed) if overflowed.any() else y

    def transform_step(self, xp: ModuleType, x: Array, knots: Sequence[Knots]) -> Array:
        return xp.arcsinh(x)


class Quantile(Robust):
    """Replaces a value by its rank among the training values, as a uniform of unit variance."""

    default_clip = 100

    def knots(self, summaries: list[np.ndarray], centre: float, gain: float) -> Knots:
        knots = np.quantile(np.concatenate(summaries or [np.zeros(1)]), _LEVELS)
        # Rounded as the inputs will be, so that a value that many steps share lands on its knot.
        scaled = (knots.astype(np.float32) - np.float32(centre)) * np.float32(gain)
        return tuple(np.nan_to_num(scaled).tolist())

    def transform(self, x: np.ndarray, knots: Sequence[Knots]) -> np.ndarray:
        for columns, own in zip(_columns(self.channels), knots, strict=True):
            x[:, columns] = np.interp(x[:, columns], *_rank_table(own))
        return x

    def transform_step(self, xp: ModuleType, x: Array, knots: Sequence[Knots]) -> Array:
        """Each channel finds its place in its signal's table by a bisection of fixed length."""
        tables = list(map(_rank_table, knots))
        size = 1 << (max(len(at) for at, _ in tables) - 1).bit_length()
        at, rank, slope = (np.full((len(tables), size), fill) for fill in (np.inf, 0.0, 0.0))
        for row, (places, ranks) in enumerate(tables):
            at[row, : len(places)], rank[row, : len(places)] = places, ranks
            slope[row, : len(places) - 1] = np.diff(ranks) / np.diff(places)
        low, high = np.repeat([places[[0, -1]] for places, _ in tables], self.channels, axis=0).T
        x = x.astype(np.float64).clip(low, high)
        index = xp.asarray(np.repeat(np.arange(len(tables)) * size, self.channels), np.int32)

        def look(table: np.ndarray, index: Array) -> Array:
            return xp.take(table.ravel(), index, mode="clip")

        while size := size // 2:
            index = xp.where(look(at, index + size) <= x, index + size, index)
        return (look(rank, index) + look(slope, index) * (x - look(at, index))).astype(np.float32)


class Var(Method):
    """Divides by the standard deviation. As in FRNN, that is the median over the shots."""

    def centre_and_spread(self, summaries: list[np.ndarray]) -> tuple[float, float]:
        _, deviations, lows, highs = np.transpose(summaries)
        deviations = deviations * (highs > lows)
        return 0.0, np.median(deviations) or _typical(deviations) or _between_shots(lows)


class MeanVar(Var):
    """Also subtracts the median of the shots' means."""

    def centre_and_spread(self, summaries: list[np.ndarray]) -> tuple[float, float]:
        return np.median(np.transpose(summaries)[0]), super().centre_and_spread(summaries)[1]


class AverageVar(Var):
    """Follows `Var` with a trailing average, in which the newest time step weighs most."""

    keys = ("window", "window_decay")

    def smooth(self, x: np.ndarray) -> np.ndarray:
        total, weight = np.zeros_like(x), np.zeros((len(x), 1), np.float32)
        for age in range(min(self.settings.window, len(x))):
            share = np.float32(np.exp(-age / self.settings.window_decay))
            total[age:] += share * x[: len(x) - age]
            weight[age:] += share
        return total / weight

    def smooth_stage(self, xp: ModuleType) -> Stage:
        window = self.settings.window
        shares = np.exp(-np.arange(window)[::-1] / self.settings.window_decay).astype(np.float32)
        shares[shares < 1e-20] = 0  # or their products would be subnormal

        def advance(state: Any, x: Array, begun: Array) -> tuple[Any, Array]:
            past, counted = pushed(state[0], x), pushed(state[1], begun.astype(np.float32))
            return (past, counted), shares @ past / xp.maximum(shares @ counted, 1)

        past = np.zeros((window, sum(self.channels)), np.float32)
        return Stage((past, np.zeros(window, np.float32)), advance)


class MinMax(Method):
    """Maps the median of the shots' minima to 0, and that of their maxima to 1."""

    def centre_and_spread(self, summaries: list[np.ndarray]) -> tuple[float, float]:
        _, _, lows, highs = np.transpose(summaries)
        centre = np.median(lows)
        return centre, np.median(highs) - centre or _typical(highs - lows) or _between_shots(lows)


METHODS: dict[str, type[Method]] = {
    "robust": Robust,
    "quantile": Quantile,
    "var": Var,
    "meanvar": MeanVar,
    "averagevar": AverageVar,
    "minmax": MinMax,
}


def unused_keys(settings: NormaliserSettings) -> list[str]:
    """The keys that are off their default, although the chosen type does not read them."""
    read = ("type", "clip", "mark_missing", "bands", "changes", *METHODS[settings.type].keys)
    changed = settings.model_dump(exclude_defaults=True)
    return [f"data.normaliser.{key}" for key in changed if key not in read]


class Normaliser(Settings):
    settings: NormaliserSettings
    channels: tuple[int, ...]
    """The number of channels of each signal."""
    machines: dict[str, Scaling]
    pooled: Scaling
    """Fitted to all machines together, for a machine that training never saw."""

    @property
    def banded(self) -> tuple[int, ...]:
        """The number of channels of each signal as a model sees it."""
        return banded(self.channels, self.settings.bands)

    @property
    def scaled(self) -> tuple[int, ...]:
        """The width of all that is scaled: the signals, then their changes over each span."""
        return self.banded * (1 + len(self.settings.changes))

    @property
    def inputs(self) -> tuple[int, ...]:
        """The width of each of a model's inputs: those, then any flags."""
        flags = (1,) * len(self.channels) if self.settings.mark_missing else ()
        return self.scaled + flags

    @property
    def features(self) -> int:
        return sum(self.inputs)

    @property
    def smooths(self) -> bool:
        """Whether an input depends on the inputs before it, beyond `scale_step`."""
        return METHODS[self.settings.type].smooth is not Method.smooth

    def scaling(self, machine: str) -> Scaling:
        return self.machines.get(machine, self.pooled)

    def __call__(self, shot: Shot) -> np.ndarray:
        """(steps, features) float32, all finite. A row depends on no later row."""
        method, scaling = self._method(), self.scaling(shot.id.machine)
        limit = self.settings.clip or method.default_clip
        centre, gain = self._by_channel(scaling.centre), self._by_channel(scaling.gain)
        values = in_bands(np, shot.values, self.channels, self.settings.bands)
        values = with_changes(values, self.settings.changes)
        x = np.empty(values.shape, np.float32)
        steps = max(_VALUES_AT_ONCE // len(centre), _FEWEST_STEPS_AT_ONCE)
        for start in range(0, len(x), steps):
            with np.errstate(over="ignore", invalid="ignore"):
                piece = values[start : start + steps] - centre
                piece *= gain
            piece = method.transform(piece, scaling.knots)
            np.clip(piece, -limit, limit, out=piece)
            piece[np.isnan(piece)] = 0
            x[start : start + steps] = piece
        x = method.smooth(x)
        return np.hstack([x, shot.missing]) if self.settings.mark_missing else x

    def stage(self, xp: ModuleType, machine: str) -> Stage:
        """The one-step form. It takes the held signals in order, and whether the shot has begun."""
        smoothing = self._method().smooth_stage(xp)
        changes = changes_stage(xp, self.settings.changes, sum(self.banded))

        def advance(state: Any, signals: Sequence[Held], begun: Array) -> tuple[Any, Array]:
            x = xp.where(begun, xp.concatenate([signal.values for signal in signals]), np.nan)
            x = in_bands(xp, x, self.channels, self.settings.bands)
            past, x = changes.advance(state[0], x)
            recent, x = smoothing.advance(state[1], self.scale_step(xp, x, machine), begun)
            flags = xp.stack([signal.missing for signal in signals]).astype(np.float32)
            return (past, recent), xp.concatenate([x, flags]) if self.settings.mark_missing else x

        return Stage((changes.state, smoothing.state), advance)

    def scale_step(self, xp: ModuleType, x: Array, machine: str) -> Array:
        """Scale, transform and clip one time step's signals and changes. NaN becomes zero."""
        method, scaling = self._method(), self.scaling(machine)
        limit = self.settings.clip or method.default_clip
        x = (x - self._by_channel(scaling.centre)) * self._by_channel(scaling.gain)
        known = ~xp.isnan(x)
        x = method.transform_step(xp, xp.where(known, x, 0), scaling.knots)
        return xp.where(known, x.clip(-limit, limit), 0)

    def _method(self) -> Method:
        return METHODS[self.settings.type](self.settings, self.scaled)

    def _by_channel(self, values: Sequence[float]) -> np.ndarray:
        return np.repeat(values, self.scaled).astype(np.float32)


def fit_normaliser(
    settings: NormaliserSettings, signals: Sequence[Signal], shots: Iterable[Shot]
) -> Normaliser:
    """Held values do not count, so a dead diagnostic cannot drag its signal's statistics."""
    channels = tuple(signal.channels for signal in signals)
    copies = 1 + len(settings.changes)
    scaled = banded(channels, settings.bands) * copies
    method, columns = METHODS[settings.type](settings, scaled), _columns(scaled)
    signal_of_column = np.tile(np.arange(len(signals)), copies).repeat(scaled)

    def summarise(shot: Shot) -> tuple[str, list[np.ndarray | None]]:
        values = in_bands(np, shot.values, channels, settings.bands)
        if (steps := method.sample(len(values))) is None:
            values, missing = with_changes(values, settings.changes), shot.missing
        else:
            values, missing = with_changes_at(values, settings.changes, steps), shot.missing[steps]
        known = np.isfinite(values)
        if missing.any():
            known &= ~missing.T[signal_of_column].T
        # One mask serves all signals, since each call to NumPy hands over the GIL.
        by_column, ends = values.T[known.T], [0, *known.sum(axis=0).cumsum().tolist()]
        measured = (by_column[ends[own.start] : ends[own.stop]] for own in columns)
        return shot.id.machine, [method.summarise(x) if len(x) else None for x in measured]

    summaries: dict[str, list[list[np.ndarray]]] = defaultdict(lambda: [[] for _ in scaled])
    for machine, own in in_threads(summarise, shots):
        for k, summary in enumerate(own):
            if summary is not None:
                summaries[machine][k].append(summary)
    everything = ([s for own in summaries.values() for s in own[k]] for k in range(len(scaled)))
    fits = list(in_threads(functools.partial(_fit, method), everything))

    def fit_machine(own: list[list[np.ndarray]]) -> Scaling:
        """A signal that the machine lacks takes its pooled statistics, as all do on a lone one."""
        return _scaling(
            _fit(method, signal) if signal and len(summaries) > 1 else fit
            for signal, fit in zip(own, fits, strict=True)
        )

    machines = dict(zip(summaries, in_threads(fit_machine, summaries.values()), strict=True))
    pooled = _scaling(fits)
    return Normaliser(settings=settings, channels=channels, machines=machines, pooled=pooled)


def _columns(widths: Sequence[int]) -> list[slice]:
    """Give the columns that each signal takes up."""
    return [slice(*ends) for ends in pairwise(accumulate(widths, initial=0))]


def _fit(method: Method, summaries: list[np.ndarray]) -> _Fit:
    centre, spread = method.centre_and_spread(summaries) if summaries else (0.0, 0.0)
    gain = 1 / float(spread) if np.float64(spread) > np.finfo(np.float32).tiny else 0.0
    return float(centre), gain, method.knots(summaries, float(centre), gain)


def _scaling(fits: Iterable[_Fit]) -> Scaling:
    centre, gain, knots = zip(*fits, strict=True)
    return Scaling(centre=centre, gain=gain, knots=knots if any(knots) else ())


def _typical(spreads: np.ndarray) -> float:
    """A signal that is usually constant, as beam power is, gets its spread from when it is not."""
    return float(np.median(spreads[spreads > 0])) if spreads.any() else 0.0


def _between_shots(levels: np.ndarray) -> float:
    """The spread of a signal that is constant within each shot."""
    return _typical(np.abs(levels - np.median(levels)))


@functools.lru_cache(maxsize=4096)
def _rank_table(knots: Knots) -> tuple[np.ndarray, np.ndarray]:
    """The distinct knots and their ranks. Knots that tie share their mean rank."""
    distinct, which = np.unique(knots, return_inverse=True)
    return distinct, (np.bincount(which, _LEVELS) / np.bincount(which) - 0.5) * 12**0.5
