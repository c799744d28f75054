"""Whether a larger joint batch still learns in fewer steps, and what warm-up and the cap add.

Workers that share gradients take the very step that one device would take with all their lanes,
so one device with those lanes and their learning rates learns what they would. Only the random
numbers differ, of dropout and noise.
"""

import functools
import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import as_completed
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from frnn.config import OptimiserSettings
from frnn.hardware.binding import own_cores
from frnn.hardware.world import World
from frnn.models.model import Weights, backend_for
from frnn.preprocess.store import Store
from frnn.primitives.errors import InputError
from frnn.primitives.formatting import counted
from frnn.primitives.stopwatch import Stopwatch
from frnn.tools.bench.scaling.workload import batch_for, helpers
from frnn.train.augment import draw_sample_weights
from frnn.train.loader import memory_budget
from frnn.train.loop import make_trainer, pack_lanes
from frnn.train.parallel.ranks import claim_devices
from frnn.train.setup import JobSpec
from frnn.train.step import DTYPES, learning_rates, resolve_precision
from frnn.train.validation import Validator

log = logging.getLogger(__name__)


_LOOKS = 4
"""At the validation area in each epoch, since few workers need very few epochs."""
_FINE = 2**16


def as_one_worker(settings: OptimiserSettings, workers: int) -> OptimiserSettings:
    """The settings that give one worker the learning rates of so many. They are read off those."""
    steady = settings.but(anneal=None)
    peak = float(learning_rates(steady.but(warmup=0), 1, workers, 1)[0])
    first = float(learning_rates(steady, 1, workers, _FINE)[0])
    warmup = round(peak / first / _FINE, 9) if first < peak else 0.0
    return settings.but(learning_rate=peak, warmup=warmup, scaling="none", scaling_cap=1.0)


class Look(NamedTuple):
    steps: int
    auc: float
    weights: Weights


class Emulator:
    """Trains as `workers` of `batch` lanes would, under one schedule after another."""

    def __init__(self, plan: JobSpec, store: Store, workers: int, batch: int) -> None:
        training = plan.config.training.but(batch=workers * batch)
        self._plan = plan = replace(plan, config=plan.config.but(training=training))
        self._store, self._world = store, World()
        self.device = device = claim_devices(self._world, training.device)[0]
        dtype = DTYPES[resolve_precision(training.precision, device)]
        self._loop = backend_for(plan.config.model, training.loop, dtype, device)
        self.lanes = pack_lanes(plan, 1)
        self._room = memory_budget(plan, dtype, self._world, [device])
        self._judge = Validator(plan, store, self._loop, self._world, [device], self._room.scratch)
        blueprint = plan.design.blueprint(self._loop)
        self._start = plan.start or blueprint.initial_weights(plan.config.seed)

    def train(self, optimiser: OptimiserSettings) -> Iterator[Look]:
        """With settings from `as_one_worker`. If it diverges, the last area is NaN."""
        plan = replace(self._plan, config=self._plan.config.but(optimiser=optimiser))
        parts = self._loop, self._world, [self.device], self.lanes, self._start, self._room
        trainer = make_trainer(plan, self._store, *parts, Stopwatch())
        labels = [shot.label for shot in plan.splits["train"] if shot.label]
        patches, settings = self.lanes.patches, plan.config.training
        stops = sorted({-(-patches * look // _LOOKS) for look in range(1, _LOOKS + 1)})

        def is_at(stop: int) -> bool:
            return trainer.done + 1 >= stop  # asked before the step is counted

        for epoch in range(1, settings.epochs + 1):
            peaks = self._judge.peaks(trainer.weights).get("train") if epoch > 1 else None
            emphasis = draw_sample_weights(
                labels, peaks, settings, plan.design, [plan.config.seed, epoch, 1]
            )
            for stop in stops:
                trainer.train(epoch, emphasis, functools.partial(is_at, stop))
                weights = trainer.weights
                yield Look((epoch - 1) * patches + stop, auc := self._area(weights), weights)
                if np.isnan(auc):
                    return

    def _area(self, weights: Weights) -> float:
        try:
            return self._judge.validate(weights)["validation_auc"]
        except InputError:  # the loss is no longer finite
            return np.nan


def emulate(
    plan: JobSpec, workers: int, batch: int, schedules: Sequence[OptimiserSettings], target: float
) -> list[dict[str, Any]]:
    """Train under each schedule until the target area.

    The rates are data, so the compilation cache serves all with the step compiled for the first.
    """
    results = []
    with plan.open_store() as store:
        emulator = Emulator(plan, store, workers, batch)
        lanes = emulator.lanes
        for schedule in schedules:
            curve, reached, diverged = [], None, False
            for steps, auc, _ in emulator.train(schedule):
                if diverged := bool(np.isnan(auc)):
                    break
                curve.append({"steps": steps, "epochs": steps / lanes.patches, "auc": auc})
                if auc >= target:
                    reached = steps
                    break
            room = lanes.patches * lanes.patch_length * len(lanes.tracks)
            results.append(
                {
                    "device": emulator.device.device_kind,
                    "lanes": len(lanes.tracks),
                    "filled": sum(lanes.lengths) / room,
                    "learning_rate": schedule.learning_rate,
                    "warmup": schedule.warmup,
                    "steps_to_target": reached,
                    "epochs_to_target": reached and reached / lanes.patches,
                    "best_auc": max((look["auc"] for look in curve), default=None),
                    "diverged": diverged,
                    "curve": curve,
                }
            )
    return results


AS_CONFIGURED = "as configured"
_VARIANTS: dict[str, dict[str, float]] = {
    AS_CONFIGURED: {},
    "no warm-up": {"warmup": 0},
    "no cap": {"scaling_cap": math.inf},
    "neither": {"warmup": 0, "scaling_cap": math.inf},
}


def schedules_for(settings: OptimiserSettings, workers: int) -> dict[OptimiserSettings, str]:
    """Those that differ, each under the first name that gives it."""
    named: dict[OptimiserSettings, str] = {}
    for name, changes in _VARIANTS.items():
        named.setdefault(as_one_worker(settings.but(**changes), workers), name)
    return named


def converge(
    plan: JobSpec, counts: Sequence[int], target: float, jobs: int | None
) -> dict[str, Any]:
    """Nothing here is timed, so `jobs` processes share the device, each with a count of its own."""
    batch, shots = batch_for(plan, counts[-1]), len(plan.splits["train"])
    if counts[-1] * batch > shots:
        raise InputError(
            f"--workers: {counts[-1]:,} workers of {counted(batch, 'lane')} would leave lanes "
            f"empty with {counted(shots, 'training shot')}; give more shots, fewer workers or a "
            "smaller training.batch"
        )
    jobs = min(jobs or len(own_cores()), len(counts))
    sharing = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    sharing["PJRT_NPROC"] = os.environ.get("PJRT_NPROC", "1")  # the same sums whatever `jobs` is
    named = {workers: schedules_for(plan.config.optimiser, workers) for workers in counts}
    log.info("emulating %s workers", ", ".join(map(str, counts)))
    with helpers(jobs, **sharing) as pool:
        tasks = {
            pool.submit(emulate, plan, workers, batch, list(named[workers]), target): workers
            for workers in reversed(counts)  # the longest first
        }
        results = {}
        for task in as_completed(tasks):
            results[tasks[task]] = task.result()
            log.info("emulated %s", counted(tasks[task], "worker"))
    rows = [
        {"workers": workers, "schedule": name, **result}
        for workers in counts
        for name, result in zip(named[workers].values(), results[workers], strict=True)
    ]
    return {"emulated": True, "batch": batch, "saturates_at": saturation(rows), "rows": rows}


def saturation(rows: Sequence[Mapping[str, Any]]) -> int | None:
    """The fewest workers from which on the target takes over twice the epochs of the best count.

    That is, where over half of the work is wasted. None if there are none such, or no count
    reached the target.
    """
    epochs = {
        row["workers"]: row["epochs_to_target"] or math.inf
        for row in rows
        if row["schedule"] == AS_CONFIGURED
    }
    last = max(workers for workers in epochs if epochs[workers] <= 2 * min(epochs.values()))
    return min((workers for workers in epochs if workers > last), default=None)
