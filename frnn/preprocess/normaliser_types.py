"""The types of normaliser: which statistics each takes of a signal, and how it transforms it.

To add a type, subclass `Method` and name the class in `METHODS`. Any new key goes into
`NormaliserSettings`.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from frnn.primitives.step import Array, Stage, pushed

if TYPE_CHECKING:
    from frnn.preprocess.normalise import NormaliserSettings

_SAMPLES_KEPT = 256
"""For each shot and signal, so that memory does not grow with the length of shots."""
_PLACES = np.arange(_SAMPLES_KEPT) * ((5**0.5 - 1) / 2) % 1
"""Spread by the golden ratio, since an even stride could land on one channel every time."""
_LONG_SHOT = 4096
"""In time steps. The changes of a longer shot are taken only at `_PLACES`, if that is enough."""
_IQR_OF_A_NORMAL = 1.349
_LEVELS = tuple((knot + 0.5) / 64 for knot in range(64))

Knots = tuple[float, ...]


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
        for columns, own in zip(columns_of(self.channels), knots, strict=True):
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


def columns_of(widths: Sequence[int]) -> list[slice]:
    """Give the columns that each signal takes up."""
    return [slice(*ends) for ends in pairwise(accumulate(widths, initial=0))]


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
