"""Parallel efficiency on more workers than were run. It is arithmetic, and no measurement."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from frnn.config import ParallelSettings

WORKERS = (*(1 << power for power in range(13)), 6000)


@dataclass(frozen=True)
class Interconnect:
    latency: float
    """Seconds for a message of no length."""
    bandwidth: float
    """Bytes a second, for each worker and in each direction."""

    def allreduce(self, size: int, workers: int) -> float:
        """Seconds to sum by halving and then doubling, whose two terms are the least possible."""
        rounds = math.ceil(math.log2(workers))
        return 2 * rounds * self.latency + 2 * (1 - 1 / workers) * size / self.bandwidth


@dataclass(frozen=True)
class Job:
    step: float
    """Seconds, on one worker alone."""
    weights: int
    batch: int
    patch_length: int
    lengths: Sequence[int]
    """Time steps of each training shot."""
    parallel: ParallelSettings

    @property
    def message(self) -> int:
        """In bytes."""
        return self.weights * (2 if self.parallel.messages == "fp16" else 4)

    def patches(self, workers: int) -> int:
        """In an epoch, at the least: a shot is played in one lane, however many stand empty."""
        lane = max(sum(self.lengths) / (workers * self.batch), *self.lengths)
        return math.ceil(lane / self.patch_length)


def project(job: Job, link: Interconnect) -> dict[str, Any]:
    """`efficiency` supposes shots enough for every lane; `efficiency_on_these_shots` does not."""
    rows = []
    for workers in WORKERS:
        step = step_time(job, link, workers)
        shortened = job.patches(1) / (workers * job.patches(workers))
        rows.append(
            {
                "workers": workers,
                "step_s": step,
                "efficiency": job.step / step,
                "efficiency_on_these_shots": job.step / step * shortened,
            }
        )
    return {
        "projection": True,
        "step_s": job.step,
        "message_bytes": job.message,
        "latency_s": link.latency,
        "bytes_per_s": link.bandwidth,
        "batch": job.batch,
        "most_workers_with_a_shot_a_lane": len(job.lengths) // job.batch,
        "shots_needed": WORKERS[-1] * job.batch,
        "rows": rows,
    }


def step_time(job: Job, link: Interconnect, workers: int) -> float:
    """Seconds, with its share of a meeting."""
    settings = job.parallel
    if workers == 1:
        return job.step
    steps = job.patches(workers) if settings.every == "epoch" else settings.every
    work = steps * job.step
    if settings.sync == "async":  # all updates pass through the server's one link
        transfer = job.message / link.bandwidth
        return max(work + 2 * (link.latency + transfer), workers * transfer) / steps
    wait = link.allreduce(job.message, workers)
    if settings.overlap and settings.every != "epoch":  # it hides behind one step
        wait = max(wait - job.step, 0)
    return (work + wait) / steps


_PARAMETERS = 2


def epoch_time(fit: dict[str, Any], workers: np.ndarray) -> np.ndarray:
    return (fit["a_s"] + fit["b_s"] * np.log2(workers)) / workers


def fit_epoch_time(workers: Sequence[int], seconds: Sequence[float]) -> dict[str, Any] | None:
    """Least squares on N T, so that short epochs count as much as long ones. None for one count.

    With no more counts than parameters the curve passes through them all, whatever they are, so
    it has no errors to report.
    """
    if len(workers) < _PARAMETERS:
        return None
    counts, times = np.array(workers), np.array(seconds)
    line = np.log2(counts), counts * times
    b, a = np.polyfit(*line, 1)
    fit: dict[str, Any] = {"a_s": float(a), "b_s": float(b), "points": len(counts)}
    fit |= dict.fromkeys(["a_error_s", "b_error_s", "worst_misfit"])
    if len(counts) > _PARAMETERS:
        errors = np.sqrt(np.diag(np.polyfit(*line, 1, cov=True)[1]))
        fit["b_error_s"], fit["a_error_s"] = errors.tolist()
        fit["worst_misfit"] = float(np.abs(epoch_time(fit, counts) / times - 1).max())
    return fit
