"""Projects parallel efficiency to more workers than were run, and fits measured epoch times.

The projection is calculated from a model of the interconnect. It is not a measurement.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from frnn.config import ParallelSettings
from frnn.train.samplers.patches import PatchLayout

WORKERS = (*(2**power for power in range(13)), 6000)
_FIT_PARAMETERS = 2


@dataclass(frozen=True)
class Interconnect:
    latency: float
    """Seconds to deliver an empty message."""
    bandwidth: float
    """Bytes per second, for each worker and in each direction."""

    def allreduce(self, size: int, workers: int) -> float:
        """Return the seconds to sum `size` bytes by recursive halving and doubling.

        That algorithm has the least possible latency term and the least possible bandwidth term.
        """
        rounds = math.ceil(math.log2(workers))
        return 2 * rounds * self.latency + 2 * (1 - 1 / workers) * size / self.bandwidth


@dataclass(frozen=True)
class ProjectedJob:
    step: float
    """Seconds per update on a single worker."""
    weights: int
    batch: int
    patch_length: int
    lengths: Sequence[int]
    """The number of time steps in each training shot."""
    parallel: ParallelSettings
    sampler: str = "sequential"
    updates: int | None = None
    """The random sampler's updates in an epoch, if they are set."""

    @cached_property
    def most_rows(self) -> int:
        return most_rows(self.sampler, self.lengths, self.patch_length)

    @property
    def message(self) -> int:
        """The size in bytes of one copy of the weights."""
        return self.weights * (2 if self.parallel.messages == "fp16" else 4)

    def patches(self, workers: int) -> int:
        """Return a lower bound on an epoch's updates."""
        if self.sampler == "random":
            return self.updates or math.ceil(self.most_rows / (workers * self.batch))
        longest_row = max(sum(self.lengths) / (workers * self.batch), *self.lengths)
        return math.ceil(longest_row / self.patch_length)

    def useful_share(self, workers: int) -> float:
        """Return the share of the batch rows that are neither empty nor more than the patches."""
        if self.sampler == "random":
            return min(self.most_rows / (workers * self.batch), 1)
        return self.patches(1) / (workers * self.patches(workers))


def most_rows(sampler: str, lengths: Sequence[int], patch_length: int) -> int:
    """Count the batch rows that can each have data of their own: a shot, or a random patch."""
    return PatchLayout(lengths, 1, patch_length).patches if sampler == "random" else len(lengths)


def project(job: ProjectedJob, link: Interconnect) -> dict[str, Any]:
    """Project the efficiency of each count in WORKERS.

    `efficiency` assumes enough shots to fill every batch row. `efficiency_on_these_shots` counts
    as wasted the rows that this job's shots would leave empty, or could fill only with repeats.
    """
    rows = []
    for workers in WORKERS:
        step = step_time(job, link, workers)
        efficiency = job.step / step
        row = {"workers": workers, "step_s": step, "efficiency": efficiency}
        rows.append(row | {"efficiency_on_these_shots": efficiency * job.useful_share(workers)})
    return {
        "projection": True,
        "step_s": job.step,
        "message_bytes": job.message,
        "latency_s": link.latency,
        "bytes_per_s": link.bandwidth,
        "batch": job.batch,
        "most_workers_with_a_shot_a_lane": len(job.lengths) // job.batch,
        "most_workers": job.most_rows // job.batch,
        "shots_needed": math.ceil(WORKERS[-1] * job.batch * len(job.lengths) / job.most_rows),
        "rows": rows,
    }


def step_time(job: ProjectedJob, link: Interconnect, workers: int) -> float:
    """Return the seconds per update, including its share of the synchronisation."""
    settings = job.parallel
    if workers == 1:
        return job.step
    steps = job.patches(workers) if settings.every == "epoch" else settings.every
    work = steps * job.step
    if settings.sync == "async":  # all updates pass through the server's one link
        transfer = job.message / link.bandwidth
        return max(work + 2 * (link.latency + transfer), workers * transfer) / steps
    wait = link.allreduce(job.message, workers)
    if settings.overlap and settings.every != "epoch":  # the sum runs during one update
        wait = max(wait - job.step, 0)
    return (work + wait) / steps


def epoch_time(fit: dict[str, Any], workers: np.ndarray) -> np.ndarray:
    """Evaluate the fitted law T(N) = (A + B log2 N) / N, in seconds."""
    return (fit["a_s"] + fit["b_s"] * np.log2(workers)) / workers


def fit_epoch_time(workers: Sequence[int], seconds: Sequence[float]) -> dict[str, Any] | None:
    """Fit A and B of `epoch_time`, or return None if there is only one count of workers.

    The least squares are on N T, so that short epochs weigh as much as long ones. Two parameters
    pass through any two points, so errors are reported only for three or more.
    """
    if len(workers) < _FIT_PARAMETERS:
        return None
    counts, times = np.array(workers), np.array(seconds)
    doublings, work = np.log2(counts), counts * times
    b, a = np.polyfit(doublings, work, 1)
    fit: dict[str, Any] = {"a_s": float(a), "b_s": float(b), "points": len(counts)}
    fit |= dict.fromkeys(["a_error_s", "b_error_s", "worst_misfit"])
    if len(counts) > _FIT_PARAMETERS:
        errors = np.sqrt(np.diag(np.polyfit(doublings, work, 1, cov=True)[1]))
        fit["b_error_s"], fit["a_error_s"] = errors.tolist()
        fit["worst_misfit"] = float(np.abs(epoch_time(fit, counts) / times - 1).max())
    return fit
