"""Runs the scaling benchmark's parts on one workload, and times training on real ranks."""

import json
import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from frnn.config import Config
from frnn.predictor.folder import RunFolder
from frnn.primitives.errors import InputError
from frnn.primitives.files import write_text
from frnn.primitives.formatting import counted
from frnn.tools.bench import scratch_folder
from frnn.tools.bench.scaling import rank
from frnn.tools.bench.scaling.convergence import converge
from frnn.tools.bench.scaling.launch import Launcher
from frnn.tools.bench.scaling.projection import Interconnect, ProjectedJob, fit_epoch_time, project
from frnn.tools.bench.scaling.workload import count_weights, plan_workload
from frnn.train.loader import batch_layout, batch_size
from frnn.train.setup import JobSpec

log = logging.getLogger(__name__)


VERSION = 1
_TRAINING_PHASES = ["input", "compute", "synchronisation"]
_LEAST_SHARE_OF_CORE = 0.85  # below this, other work has disturbed the timing


def measure(
    job: JobSpec, counts: Sequence[int], target: float, launcher: Launcher, scratch: Path
) -> dict[str, Any]:
    """Time training on each count of ranks. `counts` starts at 1, the reference for `speedup`."""
    batch, rows = batch_size(job.config.training, job.splits, counts[-1]), []
    training = job.config.training.but(batch=batch, patience=None)
    time_steps = sum(shot.steps for shot in job.splits["train"])
    for ranks in counts:
        log.info("timing %s", counted(ranks, "rank"))
        folder, path = RunFolder(scratch / f"ranks-{ranks}"), scratch / f"ranks-{ranks}.yaml"
        config = job.config.but(out=folder.path, training=training)
        write_text(path, config.as_yaml())
        launcher.run(ranks, rank.__name__, path, target)
        conditions = _conditions(folder, ranks)
        patches = batch_layout(replace(job, config=config), ranks).patches
        timing, history = pd.read_csv(folder.timing), pd.read_csv(folder.history)
        rows.append(conditions | summarise(timing, history, time_steps, patches, target))
    for row in rows:
        row["speedup"] = row["throughput"] / rows[0]["throughput"]
    disturbed = any(row["share_of_core"] < _LEAST_SHARE_OF_CORE for row in rows)
    return {"batch": batch, "disturbed": disturbed, "rows": rows}


def summarise(
    timing: pd.DataFrame, history: pd.DataFrame, time_steps: int, patches: int, target: float
) -> dict[str, Any]:
    """Take medians over the epochs after the first, whose phases all include compilation.

    Throughput is unmasked time steps per second of training, without validation and checkpoints.
    """
    steady = timing.iloc[1:]
    training = steady[_TRAINING_PHASES].sum(axis=1)
    epoch = float((training + steady.validation + steady.checkpoints).median())
    reached = history.epoch[history.validation_auc >= target]
    epochs = int(reached.iloc[0]) if len(reached) else None
    return {
        "epochs_timed": len(steady),
        "epoch_s": epoch,
        "synchronisation_s": float(steady.synchronisation.median()),
        "step_s": float(training.median()) / patches,
        "throughput": time_steps / float(training.median()),
        "epochs_to_target": epochs,
        "seconds_to_target": None if epochs is None else epochs * epoch,
        "best_auc": float(history.validation_auc.max()),
    }


def _conditions(folder: RunFolder, ranks: int) -> dict[str, Any]:
    """Read what the ranks recorded of their hosts and cores, and check how many there were."""
    path = folder.path / rank.CONDITIONS
    conditions = json.loads(path.read_bytes()) if path.exists() else {"ranks": 0}
    if conditions["ranks"] != ranks:
        raise InputError(
            f"the launcher was asked for {counted(ranks, 'rank')}, and {conditions['ranks']} "
            "trained together; run `frnn doctor` under it"
        )
    return conditions


def bench_scaling(
    config: Config,
    parts: Collection[str],
    *,
    shots: int | None,
    target: float,
    ranks: Sequence[int] | None,
    launcher: str | None,
    link: Interconnect,
    step: float | None,
    workers: Sequence[int],
    jobs: int | None,
) -> dict[str, Any]:
    """Run the chosen `parts`, and return the result that `--json` prints.

    The projection starts from `step`, one worker's seconds per update. Without it, one rank is
    timed.
    """
    timing = "measure" in parts or ("project" in parts and step is None)
    if timing:
        if config.training.epochs < 2:
            raise InputError("training.epochs should be at least 2, since the first is not timed")
        launch = Launcher.find(launcher, config.training.device)
        counts = launch.counts(ranks if "measure" in parts else [1])
    # Other hosts usually share the working folder, but not this host's temporary folder.
    parent = Path.cwd() if launcher else None
    with scratch_folder(parent) as folder:
        job = plan_workload(config, shots, folder)
        lengths, model = [shot.steps for shot in job.splits["train"]], config.model
        result: dict[str, Any] = {
            "version": VERSION,
            "model": {"type": model.type, "layers": model.layers, "width": model.width},
            "simulated": job.spec.simulated,
            "training_shots": len(lengths),
            "length": config.training.length,
            "epochs": config.training.epochs,
            "sync": config.parallel.sync,
            "target": target,
        }
        if timing:
            result["measured"] = measured = measure(job, counts, target, launch, folder)
            seconds = [row["epoch_s"] for row in measured["rows"]]
            result["fit"] = fit_epoch_time(counts, seconds)
        if "project" in parts:
            batch = measured["batch"] if timing else batch_size(job.config.training, job.splits, 1)
            alone = step or measured["rows"][0]["step_s"]
            weights = count_weights(job.spec)
            projected = ProjectedJob(
                alone, weights, batch, config.training.length, lengths, config.parallel
            )
            origin = "given" if step else f"measured on one {measured['rows'][0]['device']}"
            result["projected"] = {"step_origin": origin, **project(projected, link)}
        if "converge" in parts:
            result["convergence"] = converge(job, sorted(set(workers)), target, jobs)
    return result
