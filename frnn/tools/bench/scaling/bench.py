"""The three parts together, on one workload."""

import json
import logging
import tempfile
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
from frnn.primitives.interruption import stop_at_once
from frnn.tools.bench.scaling import rank
from frnn.tools.bench.scaling.convergence import converge
from frnn.tools.bench.scaling.launch import Launcher
from frnn.tools.bench.scaling.projection import Interconnect, Job, fit_epoch_time, project
from frnn.tools.bench.scaling.workload import batch_for, count_weights, plan_workload
from frnn.train.loop import pack_lanes
from frnn.train.setup import JobSpec

log = logging.getLogger(__name__)


_TRAINING = ["input", "compute", "synchronisation"]
_WHOLE_CORE = 0.85


def measure(
    plan: JobSpec, counts: Sequence[int], target: float, launcher: Launcher, scratch: Path
) -> dict[str, Any]:
    """`counts` begin with one rank, to which `speedup` compares the others' throughput."""
    batch, rows = batch_for(plan, counts[-1]), []
    training = plan.config.training.but(batch=batch, patience=None)
    time_steps = sum(shot.steps for shot in plan.splits["train"])
    for ranks in counts:
        log.info("timing %s", counted(ranks, "rank"))
        folder, path = RunFolder(scratch / f"ranks-{ranks}"), scratch / f"ranks-{ranks}.yaml"
        config = plan.config.but(out=folder.path, training=training)
        write_text(path, config.as_yaml())
        launcher.run(ranks, rank.__name__, path, target)
        conditions = _conditions(folder, ranks)
        patches = pack_lanes(replace(plan, config=config), ranks).patches
        tables = pd.read_csv(folder.timing), pd.read_csv(folder.history)
        rows.append(conditions | summarise(*tables, time_steps, patches, target))
    for row in rows:
        row["speedup"] = row["throughput"] / rows[0]["throughput"]
    disturbed = any(row["share_of_core"] < _WHOLE_CORE for row in rows)
    return {"batch": batch, "disturbed": disturbed, "rows": rows}


def summarise(
    timing: pd.DataFrame, history: pd.DataFrame, time_steps: int, patches: int, target: float
) -> dict[str, Any]:
    """Medians over the epochs after the first, in which compiling hides in every phase.

    Throughput is unmasked time steps a second of training, without validation and checkpoints.
    """
    steady = timing.iloc[1:]
    training = steady[_TRAINING].sum(axis=1)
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
        "seconds_to_target": epochs and epochs * epoch,
        "best_auc": float(history.validation_auc.max()),
    }


def _conditions(folder: RunFolder, ranks: int) -> dict[str, Any]:
    path = folder.path / rank.CONDITIONS
    conditions = json.loads(path.read_bytes()) if path.exists() else {"ranks": 0}
    if conditions["ranks"] != ranks:
        raise InputError(
            f"the launcher was asked for {counted(ranks, 'rank')}, and {conditions['ranks']} "
            "trained together; run `frnn doctor` under it"
        )
    return conditions


VERSION = 1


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
    """A projection times one rank for itself, unless it is given the seconds of a `step`."""
    timing = "measure" in parts or ("project" in parts and step is None)
    if timing:
        if config.training.epochs < 2:
            raise InputError("training.epochs should be at least 2, since the first is not timed")
        launch = Launcher.find(launcher, config.training.device)
        counts = launch.counts(ranks if "measure" in parts else [1])
    # Other hosts see the working folder, as a rule, and not this one's temporary files.
    within = Path.cwd() if launcher else None
    with stop_at_once(), tempfile.TemporaryDirectory(prefix="frnn-bench-", dir=within) as folder:
        plan = plan_workload(config, shots, Path(folder))
        lengths, model = [shot.steps for shot in plan.splits["train"]], config.model
        result: dict[str, Any] = {
            "version": VERSION,
            "model": {"type": model.type, "layers": model.layers, "width": model.width},
            "simulated": plan.design.simulated,
            "training_shots": len(lengths),
            "length": config.training.length,
            "epochs": config.training.epochs,
            "sync": config.parallel.sync,
            "target": target,
        }
        if timing:
            result["measured"] = measured = measure(plan, counts, target, launch, Path(folder))
            seconds = [row["epoch_s"] for row in measured["rows"]]
            result["fit"] = fit_epoch_time(counts, seconds)
        if "project" in parts:
            batch = measured["batch"] if timing else batch_for(plan, 1)
            alone = step or measured["rows"][0]["step_s"]
            weights = count_weights(plan.design)
            job = Job(alone, weights, batch, config.training.length, lengths, config.parallel)
            origin = "given" if step else f"measured on one {measured['rows'][0]['device']}"
            result["projected"] = {"step_origin": origin, **project(job, link)}
        if "converge" in parts:
            result["convergence"] = converge(plan, sorted(set(workers)), target, jobs)
    return result
