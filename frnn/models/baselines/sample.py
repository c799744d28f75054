"""Drawing training steps from a stream of shots, in memory that does not grow with the stream."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from frnn.evaluate.alarms import TIME_TOLERANCE
from frnn.models.baselines.base import Describe, Example, Task
from frnn.primitives.errors import InputError
from frnn.primitives.shot import ShotId


class Sample(NamedTuple):
    """Arrays with one entry for each step drawn."""

    rows: np.ndarray
    positive: np.ndarray
    shot: np.ndarray
    """An index into the shots that were drawn from."""
    time: np.ndarray
    lead: np.ndarray
    ticket: np.ndarray
    """Uniformly random; in each class, the lowest win."""


def in_time(task: Task, lead: np.ndarray) -> np.ndarray:
    """Whether an alarm at each step would still be of use."""
    return lead >= task.min_warning - TIME_TOLERANCE


def draw(
    task: Task, examples: Iterable[Example], describe: Describe, size: int, seed: int
) -> tuple[Sample, list[ShotId]]:
    """Up to `size` steps, uniform within each class and as evenly split as the classes allow.

    Steps too late for an alarm are left out: they are the easiest to tell, and never count.
    """
    rng = np.random.default_rng(seed)
    shots: list[ShotId] = []
    parts: list[Sample] = []
    held, cutoffs = 0, np.ones(2)
    for example in examples:
        time, lead = example.time, example.lead
        ticket, positive = rng.random(len(time)), lead < task.warning - TIME_TOLERANCE
        steps = np.flatnonzero(in_time(task, lead) & (ticket <= cutoffs[positive.astype(int)]))
        rows, shot = describe(task, example.inputs, steps), np.full(len(steps), len(shots))
        parts.append(Sample(rows, positive[steps], shot, time[steps], lead[steps], ticket[steps]))
        shots.append(example.id)
        if (held := held + len(steps)) > 2 * size:
            kept, lowered = _winners(parts, size)
            parts, held, cutoffs = [kept], size, np.minimum(cutoffs, lowered)
    sample, _ = _winners(parts, size)
    _require_both_classes(task, sample.positive)
    return sample, shots


def _winners(parts: list[Sample], size: int) -> tuple[Sample, np.ndarray]:
    """The steps to keep, and for each class the ticket above which no later step can win."""
    joined = Sample(*map(np.concatenate, zip(*parts, strict=True)))
    rank = np.empty(len(joined.ticket), int)
    for members in (joined.positive, ~joined.positive):
        rank[members] = joined.ticket[members].argsort().argsort()
    kept = np.zeros(len(rank), bool)
    kept[np.lexsort((joined.positive, rank))[:size]] = True
    cutoffs = [joined.ticket[~kept & (joined.positive == kind)].min(initial=1) for kind in (0, 1)]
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
