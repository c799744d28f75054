"""Benchmarks of whole runs on simulated shots, each in a fresh process, as a user's is."""

import itertools
import json
import logging
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import pandas as pd
import yaml

from frnn.primitives.errors import InputError
from frnn.primitives.threads import in_threads
from frnn.tools.bench.run_worker import in_new_process, run_python, usual_epoch
from frnn.tools.bench.scaling.launch import physical_cores
from frnn.train.state import latest_checkpoint

log = logging.getLogger(__name__)


MODELS = ((1, 32), (2, 64), (2, 200))
SHOTS = (100, 400, 1600)


def bench_devices(
    folder: Path, models: Sequence[tuple[int, int]] = MODELS, sizes: Sequence[int] = SHOTS
) -> dict[str, Any]:
    """A real epoch, validation included, with every other key at its default.

    The first device and the CPU work at the same time, each with half of the physical cores.
    """
    stores = dict(zip(sizes, in_threads(partial(_simulated, folder), sizes), strict=True))
    cells, cores = list(itertools.product(models, sizes)), list(physical_cores().values())
    halves = cores[: (len(cores) + 1) // 2], cores[len(cores) // 2 :]

    def measure(device: str, own: list[int]) -> list[dict[str, Any]]:
        jobs = [
            {
                "out": folder / f"{device}-{layers}x{width}-{shots}",
                "data": {"source": stores[shots], "split": {"test": 0}},
                "model": {"layers": layers, "width": width},
                "training": {"device": device, "epochs": 2 if device == "cpu" else 6},
            }
            for (layers, width), shots in cells
        ]
        return in_new_process([("train", keys) for keys in jobs], own)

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
        for ((layers, width), shots), slow, fast in zip(cells, cpu, other, strict=True)
    ]
    return {"device": other[0]["device"], "cpu_cores": len(halves[0]), "rows": rows}


def bench_precision(
    folder: Path, *, shots: int, seeds: int, epochs: int, layers: int, width: int
) -> dict[str, Any]:
    """Each seed trains in both precisions, and all are tested on the same shots."""
    common = {
        "data": {"source": _simulated(folder, shots), "split": {"test": 0.4, "seed": 0}},
        "model": {"layers": layers, "width": width},
        "target": {"warning": 0.25},
        "training": {"epochs": epochs, "patience": None},
    }
    result: dict[str, Any] = {}
    for precision in ("fp32", "fp16"):
        own = common | {"training.precision": precision}
        each = [
            own | {"seed": seed, "out": folder / f"{precision}-{seed}"} for seed in range(seeds)
        ]
        step, *runs = in_new_process([("step", own), *(("train", keys) for keys in each)])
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


def _simulated(folder: Path, shots: int) -> Path:
    path, options = folder / f"{shots}.h5", ["--shots", shots, "--no-profiles"]
    run_python("-m", "frnn", "simulate", *options, "--out", path, JAX_PLATFORMS="cpu")
    return path


_MEAN_SHOT = 2.65  # seconds, of the large simulated machine, rounded down


def make_large_store(path: Path, shots: int, steps: int) -> None:
    """Simulated shots of nine signals, sampled often enough to average `steps`."""
    log.info("simulating %s shots", f"{shots:,}")
    options = ["--shots", shots, "--dt", _MEAN_SHOT / steps, "--no-profiles"]
    run_python("-m", "frnn", "simulate", *options, "--out", path, JAX_PLATFORMS="cpu")


def bench_run(
    store: Path, folder: Path, *, epochs: int, layers: int, width: int, batch: int
) -> dict[str, Any]:
    """The first run has an empty cache, and so builds the kernel and compiles everything."""
    config, keys = (
        folder / "conf.yaml",
        {
            "data": {"split": {"validation": 0.15, "test": 0.15}},
            "model": {"layers": layers, "width": width},
            "optimiser": {
                "learning_rate": 2e-4
            },  # epochs of thousands of steps want less than usual
            "training": {"batch": batch, "patience": None},
        },
    )
    config.write_text(yaml.safe_dump(keys))
    (bare,) = in_new_process([("step", keys)])
    if bare["devices"] > 1:
        raise InputError("this benchmark is for one device; choose it with CUDA_VISIBLE_DEVICES")
    log.info("the bare step takes %.3f ms", bare["ms"])
    cache = {"FRNN_CACHE_DIR": str(folder / "cache")}

    def train(name: str, *overrides: str) -> dict[str, Any]:
        out = folder / name
        arguments = config, f"data.source={store}", f"out={out}", *overrides
        _, seconds, peak = run_python("-m", "frnn", "train", *arguments, **cache)
        log.info("that took %.1f s and %.0f MB", seconds, peak)
        used = pd.read_csv(out / "timing.csv").gpu_utilisation[1:].dropna().tolist()
        return {
            "seconds": seconds,
            "peak_host_mb": peak,
            "epoch_seconds": usual_epoch(out),
            "gpu_utilisation": statistics.median(used) if used else None,
        }

    size = store.stat().st_size
    whole = train("whole", f"training.epochs={epochs}")
    tight = train("tight", f"training.epochs={min(epochs, 4)}", f"training.memory_gb={size / 1e10}")

    metrics = json.loads((folder / "whole/metrics.json").read_text())
    last = latest_checkpoint(folder / "whole/checkpoints")
    assert last
    with h5py.File(store, locking=False) as file:
        shots, (rows, signals) = len(file["shots/steps"]), file["missing"].shape
    ideal, usual = last.layout[-1] * bare["ms"] / 1e3, whole["epoch_seconds"]
    return {
        "hardware": metrics["hardware"],
        "store": {"shots": shots, "steps": rows / shots, "signals": signals, "gb": size / 1e9},
        "epochs": epochs,
        "test_auc": metrics["test"]["auc"],
        "in_memory": whole,
        "tenth_of_the_memory": tight,
        "bare_step_ms": bare["ms"],
        "rates": {
            "epoch_to_bare_step": ideal / (usual["epoch"] - usual["validation"]),
            "epoch_with_validation_to_bare_step": ideal / usual["epoch"],
            "tenth_to_in_memory": usual["epoch"] / tight["epoch_seconds"]["epoch"],
        },
    }
