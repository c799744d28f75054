"""Reading enough shots to judge the signals by, at a cost that does not grow with the store."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from frnn.audit.findings import Coverage
from frnn.preprocess.prepare import class_of
from frnn.preprocess.store import Entry, Store

CLASSES = ("disruptive", "clean", "unlabelled")

_FEWEST, _MOST = 24, 500
"""Shots read of each machine and class."""


@dataclass(frozen=True)
class Reading:
    """One shot, with each profile reduced to the mean of its channels."""

    entry: Entry
    weight: float
    """How many shots of its machine and class it stands for."""
    time: np.ndarray
    """(steps,) seconds."""
    values: np.ndarray
    """(signals, steps) float32, NaN where missing."""
    frozen: np.ndarray
    """(signals, steps) bool: not missing, yet exactly as at the step before.

    A signal that has been zero so far, like a beam that is still off, is not frozen.
    """


@dataclass(frozen=True)
class Sample:
    readings: list[Reading]
    signals: list[str]
    dt: float
    """Seconds between the steps that were kept."""

    def coverage(self) -> dict[str, dict[str, Coverage]]:
        by_signal: dict[str, dict[str, Coverage]] = {name: {} for name in self.signals}
        for kind in CLASSES:
            shots = [shot for shot in self.readings if class_of(shot.entry.label) == kind]
            if not shots:
                continue
            weights = np.array([shot.weight for shot in shots])
            steps = np.array([len(shot.time) for shot in shots])
            shares = np.array([np.isnan(shot.values).mean(axis=1) for shot in shots])
            present = np.average(shares < 1, axis=0, weights=weights).clip(0, 1)
            missing = np.average(shares, axis=0, weights=weights * steps).clip(0, 1)
            for name, *figures in zip(self.signals, present, missing, strict=True):
                by_signal[name][kind] = Coverage(*(round(float(share), 6) for share in figures))
        return by_signal


def read_sample(store: Store, entries: Sequence[Entry], limit: int) -> Sample:
    """About `limit` values at most: fewer shots, and then, if it must be, fewer of their steps."""
    groups: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: entry.id):
        groups[entry.id.machine, class_of(entry.label)].append(entry)
    random = np.random.default_rng(0)
    shuffled = [[group[k] for k in random.permutation(len(group))] for group in groups.values()]
    channels = np.array([signal.channels for signal in store.recipe.layout])

    def values_in(count: int) -> int:
        return len(channels) * sum(entry.steps for group in shuffled for entry in group[:count])

    count = _MOST
    while count > _FEWEST and values_in(count) > limit:
        count = max(_FEWEST, count * 4 // 5)
    stride = max(1, math.ceil(values_in(count) / limit))
    readings = [
        _read(store, entry, max(1.0, len(group) / count), channels, stride)
        for group in shuffled
        for entry in group[:count]
    ]
    return Sample(readings, store.recipe.kept, stride * store.recipe.dt)


def _read(store: Store, entry: Entry, weight: float, channels: np.ndarray, stride: int) -> Reading:
    shot = store.read(entry)
    values = shot.values if channels.max() == 1 else _channel_means(shot.values, channels)
    values = np.where(shot.missing, np.nan, values).T
    frozen = np.zeros(values.shape, bool)
    frozen[:, 1:] = values[:, 1:] == values[:, :-1]
    for signal in np.flatnonzero((values == 0).any(axis=1)):
        frozen[signal] &= np.logical_or.accumulate(np.abs(values[signal]) > 0)
    kept = (np.ascontiguousarray(rows[..., ::stride]) for rows in (shot.time, values, frozen))
    return Reading(entry, weight, *kept)


def _channel_means(values: np.ndarray, channels: np.ndarray) -> np.ndarray:
    """A channel with no sample yet counts as zero."""
    means = np.empty((len(values), len(channels)), np.float32)
    for signal, block in enumerate(np.split(values, channels.cumsum()[:-1], axis=1)):
        weights = np.full(block.shape[1], 1 / block.shape[1], np.float32)
        means[:, signal] = np.einsum("sc,c->s", np.where(np.isnan(block), 0, block), weights)
    return means
