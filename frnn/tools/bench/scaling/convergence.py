"""Whether a larger joint batch still learns in fewer updates, and what warm-up and the cap add.

Workers that share gradients take the very update that one device would take with all their batch
rows. So one device with those rows and their learning rates learns what they would. Only the random
numbers differ: those of dropout and noise, and the random sampler's draws.
"""

import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import as_completed
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from frnn.config import OptimiserSettings
from frnn.hardware.devices import claim_devices, first_replica, replicate
from frnn.hardware.world import World
from frnn.models.kernels.backend import backend_for
from frnn.models.lookup import approve_import
from frnn.models.model import NetworkModel, Weights
from frnn.preprocess.store import Store
from frnn.primitives.errors import InputError
from frnn.primitives.formatting import counted
from frnn.primitives.threads import own_cores
from frnn.tools.bench.scaling.launch import helpers
from frnn.tools.bench.scaling.projection import most_rows
from frnn.train.loader import Loader, training_inputs
from frnn.train.loop import plan_epoch
from frnn.train.memory import memory_budget, require_memory
from frnn.train.samplers import batch_size, make_sampler
from frnn.train.setup import JobSpec
from frnn.train.step import DTYPES, initial_state, learning_rates, make_step, resolve_precision
from frnn.train.validation import Validator

log = logging.getLogger(__name__)

_VALIDATIONS = 4  # in an epoch, since few workers need very few epochs
_FINE = 2**16


def as_one_worker(settings: OptimiserSettings, workers: int) -> OptimiserSettings:
    """Give the settings under which one worker has the learning rates of so many."""
    steady = settings.but(anneal=None)
    peak = float(learning_rates(steady.but(warmup=0), 1, workers, 1)[0])
    first = float(learning_rates(steady, 1, workers, _FINE)[0])
    warmup = round(peak / first / _FINE, 9) if first < peak else 0.0
    return settings.but(learning_rate=peak, warmup=warmup, scaling="none", scaling_cap=1.0)


class Validation(NamedTuple):
    updates: int
    auc: float
    weights: Weights


class Emulator:
    """Trains as `workers` of `batch` rows each would, under one schedule after another."""

    def __init__(self, job: JobSpec, store: Store, workers: int, batch: int) -> None:
        spec, training, world = job.spec, job.config.training.but(batch=workers * batch), World()
        self._job = job = replace(job, config=job.config.but(training=training))
        approve_import(spec.model.type)  # in this new process too; `load_workload` checked it
        self.devices = devices = claim_devices(world, training.device)[:1]
        dtype = DTYPES[resolve_precision(training.precision, devices[0])]
        backend = backend_for(spec.model, training.loop, dtype, devices[0])
        self._model = NetworkModel(spec.model, spec.normaliser.inputs, spec.objective, backend)
        require_memory(job.config, self._model, workers * batch, devices, neighbours=1)
        self.sampler = make_sampler(job, world, 1)
        budget = memory_budget(job, dtype, world, devices)
        inputs = training_inputs(job, store, budget.scratch)
        self._loader = Loader(self.sampler, inputs, dtype, devices, budget.steps_at_once)
        self._validator = Validator(job, store, self._model, world, devices, budget.scratch)

    def train(self, optimiser: OptimiserSettings) -> Iterator[Validation]:
        """Train with settings from `as_one_worker`. If it diverges, the last area is NaN."""
        job = replace(self._job, config=self._job.config.but(optimiser=optimiser))
        config, model, sampler, devices = job.config, self._model, self.sampler, self.devices
        weights = job.start or model.initial_weights(config.seed)
        state, progress = replicate(initial_state(config, model, sampler, weights), devices)
        step, updates = make_step(config, model, sampler, devices), 0
        stops = {math.ceil(sampler.updates * (k + 1) / _VALIDATIONS) for k in range(_VALIDATIONS)}
        for number in range(1, config.training.epochs + 1):
            peaks = self._validator.peaks(weights) if number > 1 else {}
            epoch = replicate(plan_epoch(job, sampler, number, peaks, True), devices)
            for done in range(1, sampler.updates + 1):
                state, progress = step(state, progress, self._loader.batch(updates)[0], epoch)
                updates += 1
                if done in stops:
                    weights = first_replica(state.weights)
                    yield Validation(updates, auc := self._area(weights), weights)
                    if np.isnan(auc):
                        return
            progress = progress.for_next_epoch(devices)

    def _area(self, weights: Weights) -> float:
        try:
            return self._validator.validate(weights)["validation_auc"]
        except InputError:  # the loss is no longer finite
            return np.nan


def emulate(job: JobSpec, workers: int, batch: int, target: float) -> list[dict[str, Any]]:
    """Train under each schedule until the target area.

    The "epochs" of the result are passes over the shots, whatever `training.updates` is.
    The rates are data, so the compilation cache serves all with the step compiled for the first.
    """
    rows = []
    with job.open_store() as store:
        emulator = Emulator(job, store, workers, batch)
        sampler = emulator.sampler
        for schedule, name in schedules_for(job.config.optimiser, workers).items():
            curve, reached, diverged = [], None, False
            for updates, auc, _ in emulator.train(schedule):
                if diverged := bool(np.isnan(auc)):
                    break
                passes = updates / sampler.updates_a_pass
                curve.append({"steps": updates, "epochs": passes, "auc": auc})
                if auc >= target:
                    reached = updates
                    break
            row = {
                "workers": workers,
                "schedule": name,
                "device": emulator.devices[0].device_kind,
                "lanes": sampler.batch,
                "filled": sampler.filled,
                "learning_rate": schedule.learning_rate,
                "warmup": schedule.warmup,
                "steps_to_target": reached,
                "epochs_to_target": reached and reached / sampler.updates_a_pass,
                "best_auc": max((point["auc"] for point in curve), default=None),
                "diverged": diverged,
                "curve": curve,
            }
            rows.append(row)
    return rows


AS_CONFIGURED = "as configured"
_VARIANTS: dict[str, dict[str, float]] = {
    AS_CONFIGURED: {},
    "no warm-up": {"warmup": 0},
    "no cap": {"scaling_cap": math.inf},
    "neither": {"warmup": 0, "scaling_cap": math.inf},
}


def schedules_for(settings: OptimiserSettings, workers: int) -> dict[OptimiserSettings, str]:
    """Give the schedules that differ, each under the first name that gives it."""
    named: dict[OptimiserSettings, str] = {}
    for name, changes in _VARIANTS.items():
        named.setdefault(as_one_worker(settings.but(**changes), workers), name)
    return named


def converge(
    job: JobSpec, counts: Sequence[int], target: float, jobs: int | None
) -> dict[str, Any]:
    """Nothing here is timed, so `jobs` processes share the device, each with a count of its own."""
    training, lengths = job.config.training, [shot.steps for shot in job.splits["train"]]
    batch = batch_size(training, job.splits, counts[-1])
    if counts[-1] * batch > most_rows(training.sampler, lengths, training.length):
        fault = "outnumber the patches" if training.sampler == "random" else "leave rows empty"
        raise InputError(
            f"--workers: {counts[-1]:,} workers of {counted(batch, 'batch row')} would {fault} "
            f"with {counted(len(lengths), 'training shot')}; give more shots, fewer workers or "
            "a smaller training.batch"
        )
    jobs = min(jobs or len(own_cores()), len(counts))
    sharing = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    sharing["PJRT_NPROC"] = os.environ.get("PJRT_NPROC", "1")  # the same sums whatever `jobs` is
    log.info("emulating %s workers", ", ".join(map(str, counts)))
    with helpers(jobs, **sharing) as pool:
        tasks = {
            pool.submit(emulate, job, workers, batch, target): workers
            for workers in reversed(counts)  # the longest first
        }
        for task in as_completed(tasks):
            for row in task.result():  # a failure ends the others at once
                updates = row["steps_to_target"]
                outcome = counted(updates, "update") if updates else "not reached"
                log.info("%s, %s: %s", counted(row["workers"], "worker"), row["schedule"], outcome)
    rows = [row for task in reversed(tasks) for row in task.result()]
    return {"emulated": True, "batch": batch, "saturates_at": saturation(rows), "rows": rows}


def saturation(rows: Sequence[Mapping[str, Any]]) -> int | None:
    """Give the fewest workers from which on over half of the work is wasted.

    That is where the target takes over twice the passes of the best count. The result is None if
    there is no such count, or if none reached the target.
    """
    epochs = {
        row["workers"]: row["epochs_to_target"] or math.inf
        for row in rows
        if row["schedule"] == AS_CONFIGURED
    }
    last = max(workers for workers in epochs if epochs[workers] <= 2 * min(epochs.values()))
    return min((workers for workers in epochs if workers > last), default=None)
