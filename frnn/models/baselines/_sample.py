"""Reservoir sampling of time steps from the training shots, in a fixed amount of memory."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from frnn.evaluate.alarms import TIME_TOLERANCE
from frnn.models.baseline import Example, Task
from frnn.primitives.errors import InputError
from frnn.primitives.shot import ShotId


class Sample(NamedTuple):
    """Arrays with one entry for each time step drawn."""

    rows: np.ndarray
    positive: np.ndarray
    shot: np.ndarray
    """An index into the shots that were drawn from."""
    time: np.ndarray
    lead: np.ndarray
    key: np.ndarray
    """Uniformly random. In each class, the time steps with the lowest keys are kept."""


def draw(
    task: Task,
    examples: Iterable[Example],
    features: Callable[[np.ndarray, np.ndarray], np.ndarray],
    size: int,
    seed: int,
) -> tuple[Sample, list[ShotId]]:
    """Up to `size` time steps, uniform within each class and as evenly split as the classes allow.

    Those too late for an alarm are left out: they are the easiest to recognise, and never count.
    """
    rng = np.random.default_rng(seed)
    shots: list[ShotId] = []
    parts: list[Sample] = []
    held, cutoffs = 0, np.ones(2)
    for example in examples:
        time, lead = example.time, example.lead
        key, positive = rng.random(len(time)), lead < task.warning - TIME_TOLERANCE
        steps = np.flatnonzero(task.in_time(lead) & (key <= cutoffs[positive.astype(int)]))
        rows, shot = features(example.inputs, steps), np.full(len(steps), len(shots))
        parts.append(Sample(rows, positive[steps], shot, time[steps], lead[steps], key[steps]))
        shots.append(example.id)
        if (held := held + len(steps)) > 2 * size:
            kept, lowered = _lowest_keys(parts, size)
            parts, held, cutoffs = [kept], size, np.minimum(cutoffs, lowered)
    sample, _ = _lowest_keys(parts, size)
    _require_both_classes(task, sample.positive)
    return sample, shots


def _lowest_keys(parts: list[Sample], size: int) -> tuple[Sample, np.ndarray]:
    """The time steps to keep, and for each class the key above which no later one can be kept."""
    joined = Sample(*map(np.concatenate, zip(*parts, strict=True)))
    rank = np.empty(len(joined.key), int)
    for members in (joined.positive, ~joined.positive):
        rank[members] = joined.key[members].argsort().argsort()
    kept = np.zeros(len(rank), bool)
    kept[np.lexsort((joined.positive, rank))[:size]] = True
    cutoffs = [joined.key[~kept & (joined.positive == kind)].min(initial=1) for kind in (0, 1)]
    return Sample(*(column[kept] for column in joined)), np.array(cutoffs)


def _require_both_classes(task: Task, positive: np.ndarray) -> None:
    if not positive.any():
        raise InputError(
            f"no training step lies between alarm.min_warning ({task.min_warning:g} s) and "
            f"target.warning ({task.warning:g} s) before a disruption, so there is nothing to learn"
        )
    if positive.all():
        raise InputError(
            f"every training step lies within target.warning ({task.warning:g} s) of a "
            "disruption, so there is nothing to tell them from"
        )
