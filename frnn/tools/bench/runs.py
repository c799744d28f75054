"""Times whole training runs on simulated shots, in fresh processes that run this module."""

import itertools
import json
import logging
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

import frnn
from frnn.config import load_config
from frnn.hardware.startup import start_jax
from frnn.hardware.world import World
from frnn.models.kernels.backend import backend_for
from frnn.models.settings import NETWORKS
from frnn.predictor.folder import RunFolder
from frnn.preprocess.store import Store
from frnn.primitives.errors import InputError
from frnn.primitives.settings import Overrides, as_changes
from frnn.primitives.threads import for_each
from frnn.tools.bench.floors import stage_floors
from frnn.tools.bench.scaling.launch import physical_cores
from frnn.tools.bench.step import ProductStep, prepare_product
from frnn.tools.bench.workload import Workload
from frnn.train.job import BESIDE, try_config
from frnn.train.monitor import PHASES
from frnn.train.state import latest_checkpoint
from frnn.train.step import DTYPES, resolve_precision

log = logging.getLogger(__name__)

MODELS = ((1, 32), (2, 64), (2, 200))
SHOTS = (100, 400, 1600)
_MEAN_SHOT_SECONDS = 2.65  # on the large simulated machine, rounded down
_TIMED_RUN = """
import json, sys
from frnn.primitives.garbage import collect_garbage_seldom
collect_garbage_seldom()
from frnn.config import load_config
from frnn.hardware.world import World
from frnn.primitives.formatting import log_to_stderr
from frnn.train.job import run_job
with log_to_stderr():
    print(json.dumps(run_job(load_config(None, json.loads(sys.argv[1])), World())))
"""
"""This starts as `frnn train` does, without the benchmark's own imports, and prints its stages."""
Keys = Mapping[str, Any]


def bench_devices(
    folder: Path, models: Sequence[tuple[int, int]] = MODELS, sizes: Sequence[int] = SHOTS
) -> dict[str, Any]:
    """Time an epoch, with validation, on the CPU and on the first accelerator.

    The two train at the same time, each with half of the physical cores.
    """
    for_each(lambda shots: _simulate(folder / f"{shots}.h5", shots), sizes)
    cases, cores = list(itertools.product(models, sizes)), list(physical_cores().values())
    halves = cores[: (len(cores) + 1) // 2], cores[len(cores) // 2 :]

    def measure(device: str, own_cores: list[int]) -> list[dict[str, Any]]:
        if hasattr(os, "sched_setaffinity"):  # confines this thread, and the process that it starts
            os.sched_setaffinity(0, own_cores)
        jobs = [
            {
                "out": folder / f"{device}-{layers}x{width}-{shots}",
                "data": {"source": folder / f"{shots}.h5", "split": {"test": 0}},
                "model": {"layers": layers, "width": width},
                "training": {"device": device, "epochs": 2 if device == "cpu" else 6},
            }
            for (layers, width), shots in cases
        ]
        return in_new_process([("train", keys) for keys in jobs])

    with ThreadPoolExecutor(2) as pool:
        cpu, other = pool.map(measure, ("cpu", "auto"), halves)
    rows = [
        {
            "layers": layers,
            "width": width,
            "shots": shots,
            "cpu": slow["seconds"],
            "device": fast["seconds"],
            "speed_up": slow["seconds"]["epoch"] / fast["seconds"]["epoch"],
        }
        for ((layers, width), shots), slow, fast in zip(cases, cpu, other, strict=True)
    ]
    return {"device": other[0]["device"], "cpu_cores": len(halves[0]), "rows": rows}


def bench_precision(
    folder: Path, shots: int, seeds: int, epochs: int, layers: int, width: int
) -> dict[str, Any]:
    """Train each seed in fp32 and in fp16, and test all the runs on the same shots."""
    store = _simulate(folder / "shots.h5", shots)
    common = {
        "data": {"source": store, "split": {"test": 0.4, "seed": 0}},
        "model": {"layers": layers, "width": width},
        "target": {"warning": 0.25},
        "training": {"epochs": epochs, "patience": None},
    }
    result: dict[str, Any] = {}
    for precision in ("fp32", "fp16"):
        keys = common | {"training.precision": precision}
        trainings = [keys | {"seed": n, "out": folder / f"{precision}-{n}"} for n in range(seeds)]
        step, *runs = in_new_process([("step", keys), *(("train", each) for each in trainings)])
        areas = [run["test_auc"] for run in runs]
        result["device"] = runs[0]["device"]
        result[precision] = {
            "step_ms": step["ms"],
            "step_mb": step["peak_mb"],
            "epoch_seconds": statistics.median(run["seconds"]["epoch"] for run in runs),
            "auc": statistics.mean(areas),
            "auc_by_seed": areas,
        }
    return result


def _simulate(path: Path, shots: int, *options: str) -> Path:
    command = ["-m", "frnn", "simulate", f"--shots={shots}", "--no-profiles", f"--out={path}"]
    run_python(*command, *options, JAX_PLATFORMS="cpu")
    return path


def make_large_store(path: Path, shots: int, steps: int) -> None:
    """Simulate shots of nine signals, sampled so that they average `steps` time steps."""
    log.info("simulating %s shots", f"{shots:,}")
    _simulate(path, shots, f"--dt={_MEAN_SHOT_SECONDS / steps}")


def bench_run(
    store: Path, folder: Path, epochs: int, layers: int, width: int, batch: int
) -> dict[str, Any]:
    """Time `frnn train` with the whole store in memory, then with memory for a tenth of it.

    The first run has an empty cache, so its time includes building the kernel and compiling.
    """
    size = _size(store)
    keys = {
        "data": {"source": store, "split": {"validation": 0.15, "test": 0.15}},
        "model": {"layers": layers, "width": width},
        "optimiser": {"learning_rate": 2e-4},  # lowered for epochs of thousands of updates
        "training": {"batch": batch, "patience": None},
    }
    bare = _bare_step(keys)
    in_memory = _timed_run(folder / "in-memory", keys | {"training.epochs": epochs})
    less = {"training.epochs": min(epochs, 4), "training.memory_gb": size["gb"] / 10}
    limited = _timed_run(folder / "limited", keys | less)

    last = latest_checkpoint(folder / "in-memory/checkpoints")
    assert last
    ideal, usual = last.layout[-1] * bare["ms"] / 1e3, in_memory["epoch_seconds"]
    return {
        "store": size,
        **_outcome(folder / "in-memory", in_memory, bare),
        "tenth_of_the_memory": limited,
        "rates": {
            "epoch_to_bare_step": ideal / (usual["epoch"] - usual["validation"]),
            "epoch_with_validation_to_bare_step": ideal / usual["epoch"],
            "tenth_to_in_memory": usual["epoch"] / limited["epoch_seconds"]["epoch"],
        },
    }


def preset_keys(overrides: Overrides) -> Keys:
    """Check a user's keys for `bench_preset`, before any shots are simulated."""
    keys = as_changes(overrides) | {"preset": "auto"}
    config = load_config(None, keys)
    if (
        config.model.type not in NETWORKS
        or config.training.epochs < 2
        or not config.data.split.test
    ):
        raise InputError("this benchmark needs a built-in network, two epochs and some test shots")
    return keys


def bench_preset(store: Path, folder: Path, keys: Keys) -> dict[str, Any]:
    """Time `frnn train STORE`, for which the preset chooses the work, with an empty cache."""
    size, out = _size(store), folder / "preset"
    timed = _timed_run(out, {**keys, "data.source": store})
    chosen = RunFolder(out).read_record().config
    bare = _bare_step(chosen.model_dump(mode="json", include={"model", "training"}))
    return {"store": size, **_outcome(out, timed, bare)}


def _size(store: Path) -> dict[str, Any]:
    with Store(store) as opened:
        lengths, signals = [entry.steps for entry in opened.entries], len(opened.recipe.signals)
    gb = store.stat().st_size / 1e9
    return {"shots": len(lengths), "steps": statistics.fmean(lengths), "signals": signals, "gb": gb}


def _bare_step(keys: Keys) -> dict[str, Any]:
    bare, ceiling = in_new_process([("step", keys), ("product", {})])
    if bare["devices"] > 1:
        raise InputError("this benchmark is for one device; choose it with CUDA_VISIBLE_DEVICES")
    log.info("the training step alone takes %.3f ms", bare["ms"])
    return bare | ceiling


def _timed_run(out: Path, keys: Keys) -> dict[str, Any]:
    """Train in a new process, whose cache is shared only with the runs beside `out`."""
    job = json.dumps({**keys, "out": out}, default=str)
    printed, seconds, peak = run_python("-c", _TIMED_RUN, job, FRNN_CACHE_DIR=f"{out.parent}/cache")
    log.info("that took %.1f s and %.0f MB", seconds, peak)
    timed = json.loads(printed)
    stages = {name: spent for name, spent in timed.items() if not name.endswith(BESIDE)}
    beside = {name.removesuffix(BESIDE): timed[name] for name in timed if name not in stages}
    used = pd.read_csv(out / "timing.csv").gpu_utilisation[1:].dropna().tolist()
    return {
        "seconds": seconds,
        "stage_seconds": {"start": seconds - sum(stages.values()), **stages},
        "seconds_beside_training": beside,
        "peak_host_mb": peak,
        "epoch_seconds": usual_epoch(out),
        "gpu_utilisation": statistics.median(used) if used else None,
    }


def _outcome(out: Path, timed: dict[str, Any], bare: dict[str, Any]) -> dict[str, Any]:
    metrics = RunFolder(out).finished_metrics()
    floors = stage_floors(out, bare["ms"], bare["tflops"])
    for name in timed["seconds_beside_training"]:  # The job need not wait for these at all.
        floors.pop(name, None)
    floors["start"] = run_python("-c", "import jax")[1]
    return {
        "hardware": metrics["hardware"],
        "epochs": metrics["epochs"],
        "test_auc": metrics["test"]["auc"],
        "in_memory": timed,
        "stage_floors": floors,
        "bare_step_ms": bare["ms"],
    }


def in_new_process(jobs: Sequence[tuple[str, Keys]]) -> list[dict[str, Any]]:
    """Do each job, which is a name from `_JOBS` and the keys of a configuration."""
    return json.loads(run_python("-m", __name__, json.dumps(jobs, default=str))[0])


def run_python(*arguments: object, **variables: str) -> tuple[str, float, float]:
    """Run Python, and give its output, its seconds in all, and its peak resident memory in MB."""
    command, environment = [sys.executable, *map(str, arguments)], os.environ | variables
    began = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            output = process.stdout.read() if process.stdout else ""
            _, status, usage = os.wait4(process.pid, 0)
        except BaseException:
            process.kill()
            raise
    if code := os.waitstatus_to_exitcode(status):
        raise InputError(f"the benchmark's training ended with status {code}, as is said above")
    return output, time.perf_counter() - began, usage.ru_maxrss / 1e3


def usual_epoch(run: Path) -> dict[str, float]:
    """Give each phase's median seconds after the first epoch, and as `start` the first's excess."""
    timing = pd.read_csv(run / "timing.csv")[list(PHASES)]
    whole = timing.sum(axis=1)
    usual = timing[1:].median().to_dict() | {"epoch": whole[1:].median()}
    return usual | {"start": whole[0] - usual["epoch"]}


def _train(keys: Keys) -> dict[str, Any]:
    """Train up to the report if there are test shots, and otherwise only through the epochs."""
    config, area = load_config(None, keys), None
    if config.data.split.test:
        area = frnn.fit(None, keys, quiet=True).metrics["test"]["auc"]
    else:
        try_config(config, World(), lambda _: False)
    kind = jax.local_devices()[0].device_kind
    return {"device": kind, "seconds": usual_epoch(config.out), "test_auc": area}


def _step(keys: Keys) -> dict[str, Any]:
    config = load_config(None, keys)
    start_jax(config.training.device)
    training, (device, *others) = config.training, jax.local_devices()
    dtype = DTYPES[resolve_precision(training.precision, device)]
    work = Workload.draw(config.model, training.batch or 128, training.length, profiles=False)
    step = ProductStep(work, backend_for(config.model, training.loop, dtype, device), device)
    return {"ms": step.milliseconds(), "peak_mb": step.peak_bytes / 1e6, "devices": 1 + len(others)}


def _product(_: Keys) -> dict[str, Any]:
    return {"tflops": prepare_product(np.float32, jax.local_devices()[0])()}


_JOBS = {"train": _train, "step": _step, "product": _product}

if __name__ == "__main__":
    print(json.dumps([_JOBS[kind](keys) for kind, keys in json.loads(sys.argv[1])]))
