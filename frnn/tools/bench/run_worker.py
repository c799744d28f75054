"""A fresh process that tries some configurations, and tells what each of them took."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from frnn.primitives.errors import InputError

Keys = Mapping[str, Any]


def in_new_process(
    jobs: Sequence[tuple[Literal["train", "step"], Keys]], cores: Sequence[int] = ()
) -> list[dict[str, Any]]:
    """Train each configuration, or time its bare step. `cores` confines the process to those."""
    request = json.dumps({"jobs": jobs, "cores": cores}, default=str)
    return json.loads(run_python("-m", __name__, request)[0])


def run_python(*arguments: object, **environment: str) -> tuple[str, float, float]:
    """Run Python, and give its output, its seconds in all, and its peak resident memory in MB."""
    command, began = [sys.executable, *map(str, arguments)], time.perf_counter()
    with subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, text=True
    ) as process:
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
    import pandas as pd

    from frnn.train.monitor import PHASES

    timing = pd.read_csv(run / "timing.csv")[list(PHASES)]
    whole = timing.sum(axis=1)
    usual = timing[1:].median().to_dict() | {"epoch": whole[1:].median()}
    return usual | {"start": whole[0] - usual["epoch"]}


def _train(keys: Keys) -> dict[str, Any]:
    """Train up to the report if there are test shots, and otherwise only through the epochs."""
    import jax

    import frnn
    from frnn.config import load_config
    from frnn.hardware.world import World
    from frnn.train.job import try_config

    config, area = load_config(None, keys), None
    if config.data.split.test:
        area = frnn.fit(None, keys, quiet=True).metrics["test"]["auc"]
    else:
        try_config(config, World(), lambda _: False)
    kind = jax.local_devices()[0].device_kind
    return {"device": kind, "seconds": usual_epoch(config.out), "test_auc": area}


def _step(keys: Keys) -> dict[str, Any]:
    import jax

    from frnn.config import load_config
    from frnn.hardware.startup import start_jax
    from frnn.models.model import backend_for
    from frnn.tools.bench.step import ProductStep
    from frnn.tools.bench.workload import Workload
    from frnn.train.step import DTYPES, resolve_precision

    config = load_config(None, keys)
    start_jax(config.training.device)
    training, (device, *others) = config.training, jax.local_devices()
    dtype = DTYPES[resolve_precision(training.precision, device)]
    work = Workload.draw(config.model, training.batch or 128, training.length, profiles=False)
    step = ProductStep(work, backend_for(config.model, training.loop, dtype, device), device)
    return {"ms": step.milliseconds(), "peak_mb": step.peak_bytes / 1e6, "devices": 1 + len(others)}


if __name__ == "__main__":
    asked = json.loads(sys.argv[1])
    if asked["cores"] and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, asked["cores"])
    print(
        json.dumps([{"train": _train, "step": _step}[kind](keys) for kind, keys in asked["jobs"]])
    )
