"""Real ranks under the real launcher."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pandas as pd

from frnn.train.state import latest_checkpoint

MPIRUN = shutil.which(
    "mpirun", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
)
TRAIN = ["-m", "frnn.train"]


def start(ranks, *arguments, devices=1, **environment):
    launcher = [MPIRUN, "-n", str(ranks)] if ranks > 1 else []
    environment |= {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
        "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
    }
    return subprocess.Popen(
        [*launcher, sys.executable, *map(str, arguments)],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(job):
    """The timeout only turns a hang into a failure."""
    try:
        output, errors = job.communicate(timeout=600)
    finally:
        job.kill()
    return subprocess.CompletedProcess(job.args, job.returncode, output, errors)


def launch(ranks, *arguments, **options):
    return finish(start(ranks, *arguments, **options))


def run_script(ranks, script, *arguments, **options):
    """Its standard output, if it succeeds."""
    done = launch(ranks, "-c", textwrap.dedent(script), *arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_same_bits(ours, theirs):
    """Of two finished runs: everything but their timings."""
    last = [latest_checkpoint(path / "checkpoints") for path in (ours, theirs)]
    for part in ("weights", "best_weights", "optimisers", "positions"):
        np.testing.assert_equal(*(getattr(checkpoint, part) for checkpoint in last))
    for name, read in ("history.csv", pd.read_csv), ("scores.parquet", pd.read_parquet):
        tables = (
            read(path / name).drop(columns="seconds", errors="ignore") for path in (ours, theirs)
        )
        pd.testing.assert_frame_equal(*tables, check_exact=True)
    assert (ours / "metrics.json").read_text() == (theirs / "metrics.json").read_text()
