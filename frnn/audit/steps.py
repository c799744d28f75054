"""One machine's labelled shots laid end to end, so that a signal is judged in a few passes.

A trace is a (steps,) array over all of them, NaN where it has nothing to say.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from frnn.audit.sample import Reading
from frnn.evaluate.alarms import TIME_TOLERANCE

_SHORT = 0.04
"""Seconds: enough to average noise away, and well inside a leak of 100 ms."""


class Steps:
    """Windows are counted in steps, and are powers of two."""

    def __init__(
        self, shots: Sequence[Reading], signals: Sequence[str], dt: float, min_warning: float
    ) -> None:
        self._shots, self.signals, self.dt, self.min_warning = shots, signals, dt, min_warning
        labels = [shot.entry.label for shot in shots]
        disruptions = np.array([label and label.disruption for label in labels], np.float64)
        self.disruptive = ~np.isnan(disruptions)
        self.lengths = np.array([len(shot.time) for shot in shots])
        self.first = self.lengths.cumsum() - self.lengths
        self.last = self.first + self.lengths - 1
        self.time = np.concatenate([shot.time for shot in shots])
        self.place = np.arange(len(self.time)) - self.spread(self.first)
        """Of each step within its shot."""
        self.end = np.where(self.disruptive, disruptions, self.time[self.last])
        self.lead = self.spread(self.end) - self.time
        """Seconds to the disruption, or to the end of a clean shot."""
        self.timely = self.spread(~self.disruptive) | (self.lead >= min_warning - TIME_TOLERANCE)
        """The steps at which an alarm counts, for better or worse."""

        self.timely_lengths = np.add.reduceat(self.timely, self.first, dtype=int)
        clean_length = np.median(self.lengths[~self.disruptive]) if self.has_both else np.inf
        skipped = np.where(self.disruptive, self.timely_lengths - clean_length, 0)
        self.fair = self.timely & (self.place >= self.spread(skipped))
        """Timely steps, but no more of a disruptive shot than a usual clean one has: the longer
        shots would otherwise peak higher by luck alone."""
        self.short = _power_of_two(_SHORT / dt)
        self.long = _power_of_two(float(np.quantile(self.timely_lengths, 0.1)) / 2)

    @property
    def has_both(self) -> bool:
        return bool(self.disruptive.any() and not self.disruptive.all())

    def values(self) -> Iterator[tuple[str, np.ndarray]]:
        for k, name in enumerate(self.signals):
            yield name, np.concatenate([shot.values[k] for shot in self._shots])

    def frozen(self) -> Iterator[tuple[str, np.ndarray]]:
        for k, name in enumerate(self.signals):
            yield name, np.concatenate([shot.frozen[k] for shot in self._shots])

    def is_the_clock(self, events: np.ndarray) -> bool:
        """Whether these steps of disruptive shots fall at one time, when clean shots are over."""
        spreads = [np.ptp(np.quantile(by[events], [0.25, 0.75])) for by in (self.time, self.lead)]
        outlasts = np.median(self.time[events]) >= np.median(self.end[~self.disruptive])
        return bool(outlasts and spreads[0] <= spreads[1] + self.dt / 2)

    def spread(self, figure: np.ndarray) -> np.ndarray:
        """From (shots,) to (steps,)."""
        return np.repeat(figure, self.lengths)

    def trailing_mean(self, trace: np.ndarray, window: int) -> np.ndarray:
        """Built by doubling, since a running sum would carry one wild value into later shots."""
        mean = trace.astype(np.float32)
        for level in range(window.bit_length() - 1):
            mean *= 0.5
            mean[2**level :] = mean[2**level :] + mean[: -(2**level)]
        mean[self.place < window - 1] = np.nan
        return mean

    def peak(self, trace: np.ndarray, where: np.ndarray) -> np.ndarray:
        """(shots,): the highest value over the chosen steps, NaN if there is none."""
        return np.fmax.reduceat(np.where(where, trace, np.nan), self.first)

    def opening(self, trace: np.ndarray, window: int) -> np.ndarray:
        """(shots,): the mean of the first steps, NaN unless all of them are timely."""
        steps = np.minimum(self.first[:, None] + np.arange(window)[None, :], self.last[:, None])
        whole = (self.lengths >= window) & self.timely[steps[:, -1]]
        return np.where(whole, trace[steps].mean(axis=1, dtype=np.float64), np.nan)

    def first_step(self, where: np.ndarray) -> np.ndarray:
        """(shots,): the index of each shot's first chosen step, -1 if there is none."""
        chosen = np.append(np.flatnonzero(where), len(where))
        steps = chosen[chosen.searchsorted(self.first)]
        return np.where(steps <= self.last, steps, -1)


def _power_of_two(most: float) -> int:
    return 2 ** (max(1, int(most + 1e-6)).bit_length() - 1)
