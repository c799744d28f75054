"""Runs the benchmark's fits side by side, each in a new process on its own share of the cores."""

import json
import logging
import multiprocessing
import os
import platform
import re
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import frnn
from frnn.primitives.formatting import counted
from frnn.primitives.job_folder import write_json
from frnn.primitives.threads import own_cores


@dataclass(frozen=True)
class Fit:
    config: Path | Mapping[str, Any]
    keys: Mapping[str, Any]
    out: Path

    def __call__(self) -> None:
        """Train, unless that has been done. A fit that was cut short starts again, to be timed."""
        import jax

        timing = _timing_file(self.out)
        if not timing.exists():
            shutil.rmtree(self.out, ignore_errors=True)
        self.out.parent.mkdir(parents=True, exist_ok=True)
        logging.basicConfig(filename=self.out.with_suffix(".log"), format="%(asctime)s %(message)s")
        start = time.perf_counter()
        frnn.fit(self.config, {**self.keys, "out": self.out})  # It refuses another job's folder.
        seconds = time.perf_counter() - start
        if not timing.exists():
            hardware = f"{counted(len(own_cores()), 'core')} of {_processor()}"
            if (device := jax.devices()[0]).platform != "cpu":
                hardware = f"{device.device_kind} with {hardware}"
            write_json(timing, {"seconds": seconds, "hardware": hardware})


def read_timing(run: Path) -> dict[str, Any]:
    """The `seconds` that a fit took from the shots to the report, and its `hardware`."""
    return json.loads(_timing_file(run).read_bytes())


class Fitter:
    """Runs `jobs` fits at once, in the order of their submission. All share any GPU."""

    def __init__(self, jobs: int) -> None:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        cores = own_cores()
        each = max(1, len(cores) // jobs)
        shares = [cores[job * each % len(cores) :][:each] for job in range(jobs)]
        self.threads = ThreadPoolExecutor(jobs, initializer=lambda: _pin(shares.pop()))
        self.fits: dict[Path, Future[Path]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.threads.shutdown(cancel_futures=True)

    def submit(self, fit: Fit) -> Future[Path]:
        """Promise the run's folder. A fit that is submitted twice runs once."""
        if fit.out not in self.fits:
            self.fits[fit.out] = self.threads.submit(_run, fit)
        return self.fits[fit.out]


def in_new_process(work: Callable[[], object]) -> None:
    """JAX chooses between CPU and GPU once in a process, and so each fit needs its own."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, mp_context=context, initializer=_end_with_parent) as pool:
        pool.submit(work).result()


def _run(fit: Fit) -> Path:
    name = "/".join(fit.out.parts[-3:])
    try:
        in_new_process(fit)
    except Exception as error:
        cause = error if isinstance(error, frnn.InputError) else traceback.format_exc()
        print(f"{name}: {cause}", file=sys.stderr, flush=True)
        raise
    print(f"{name}: {read_timing(fit.out)['seconds']:.0f} s", flush=True)
    return fit.out


def _pin(cores: list[int]) -> None:
    """Confine this thread to the cores, and with it the processes that it starts."""
    if hasattr(os, "sched_setaffinity"):  # macOS lacks it
        os.sched_setaffinity(0, cores)


def _end_with_parent() -> None:
    """An orphan would hold its run's folder, and then wait for ever for another job."""

    def watch() -> None:
        multiprocessing.parent_process().join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _timing_file(run: Path) -> Path:
    return run.with_suffix(".json")


def _processor() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return f"a CPU ({platform.machine()})"
