"""Runs the scaling benchmark's parts on one workload, and times training on real ranks."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from frnn.api import simulate
from frnn.config import Config, load_config
from frnn.models.lookup import approve_import
from frnn.models.model import NetworkModel
from frnn.models.settings import BASELINES
from frnn.predictor.folder import RunFolder
from frnn.predictor.predictor import PredictorSpec
from frnn.preprocess.layers import expand
from frnn.primitives.errors import InputError
from frnn.primitives.files import write_text
from frnn.primitives.formatting import counted
from frnn.primitives.settings import Overrides
from frnn.tools.bench import scratch_folder
from frnn.tools.bench.scaling.convergence import converge
from frnn.tools.bench.scaling.launch import Launcher, helpers
from frnn.tools.bench.scaling.projection import Interconnect, ProjectedJob, fit_epoch_time, project
from frnn.train.samplers import batch_size
from frnn.train.setup import JobSpec, set_up_job
from frnn.train.state import latest_checkpoint

log = logging.getLogger(__name__)

VERSION = 1
_USUAL_SHOTS, _SAMPLING = 4000, 0.02
_TRAINING_PHASES = ["input", "compute", "synchronisation"]
_LEAST_SHARE_OF_CORE = 0.85  # below this, other work has disturbed the timing


def load_workload(path: Path | None, overrides: Overrides) -> Config:
    config = load_config(path or Path(__file__).with_name("workload.yaml"), overrides)
    if config.model.type in BASELINES:
        raise InputError(f"model.type: {config.model.type} is fitted on one rank; choose a network")
    approve_import(config.model.type, path)
    return config


def plan_workload(config: Config, shots: int | None, scratch: Path) -> JobSpec:
    """Set up a job in `scratch`, on simulated shots unless the configuration has a source."""
    source = expand(config.data).source
    if source and shots:
        raise InputError("--shots is for simulated shots, and data.source names others")
    if not source:
        shots, store = shots or _USUAL_SHOTS, scratch / "simulated.h5"
        log.info("simulating %s shots", f"{shots:,}")
        with helpers(1, JAX_PLATFORMS="cpu") as pool:
            pool.submit(simulate, shots, store, dt=_SAMPLING, profiles=False).result()
        config = config.but(data=config.data.but(source=store))
    folder = RunFolder(scratch / "plan")
    with folder.claim():
        return set_up_job(config.but(out=folder.path), folder)


def _count_weights(spec: PredictorSpec) -> int:
    approve_import(spec.model.type)  # in this new process too; `load_workload` checked it
    model = NetworkModel(spec.model, spec.normaliser.inputs, spec.objective)
    return sum(weight.size for weight in model.weight_shapes.values())


def measure(
    job: JobSpec, counts: Sequence[int], target: float, launcher: Launcher, scratch: Path
) -> dict[str, Any]:
    """Time training on each count of ranks. `counts` starts at 1, the reference for `speedup`.

    An epoch is here one pass over the shots, so that all counts do the same work.
    """
    batch, rows = batch_size(job.config.training, job.splits, counts[-1]), []
    training = job.config.training.but(batch=batch, patience=None, updates=None)
    time_steps = sum(shot.steps for shot in job.splits["train"])
    for ranks in counts:
        log.info("timing %s", counted(ranks, "rank"))
        folder, path = RunFolder(scratch / f"ranks-{ranks}"), scratch / f"ranks-{ranks}.yaml"
        config = job.config.but(out=folder.path, training=training)
        write_text(path, config.as_yaml())
        conditions = launcher.train(ranks, path, target)
        patches = latest_checkpoint(folder.checkpoints).layout[-1]  # type: ignore[union-attr]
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


def bench_scaling(
    config: Config,
    parts: Collection[str],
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
    with scratch_folder(Path.cwd() if launcher else None) as folder:
        job = plan_workload(config, shots, folder)
        model, training = job.config.model, job.config.training  # with what a preset chose
        lengths = [shot.steps for shot in job.splits["train"]]
        result: dict[str, Any] = {
            "version": VERSION,
            "model": {"type": model.type, "layers": model.layers, "width": model.width},
            "simulated": job.spec.simulated,
            "training_shots": len(lengths),
            "sampler": training.sampler,
            "length": training.length,
            "epochs": training.epochs,
            "sync": config.parallel.sync,
            "target": target,
        }
        if timing:
            result["measured"] = measured = measure(job, counts, target, launch, folder)
            seconds = [row["epoch_s"] for row in measured["rows"]]
            result["fit"] = fit_epoch_time(counts, seconds)
        if "project" in parts:
            batch = measured["batch"] if timing else batch_size(training, job.splits, 1)
            alone = step or measured["rows"][0]["step_s"]
            with helpers(1, JAX_PLATFORMS="cpu") as pool:
                weights = pool.submit(_count_weights, job.spec).result()
            projected = ProjectedJob(
                alone,
                weights,
                batch,
                training.length,
                lengths,
                config.parallel,
                training.sampler,
                training.updates,
            )
            origin = "given" if step else f"measured on one {measured['rows'][0]['device']}"
            result["projected"] = {"step_origin": origin, **project(projected, link)}
        if "converge" in parts:
            result["convergence"] = converge(job, sorted(set(workers)), target, jobs)
    return result
