import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest
import yaml

from tests import synthetic


@pytest.fixture(scope="session")
def keys_for(shots_csv):
    """A sweep of the tiny network, on made-up shots."""

    def keys(out, space, **more):
        common = {"base": synthetic.TINY, "set": {"data.source": str(shots_csv)}, "workers": 1}
        return common | {"out": str(out), "sampler": "grid", "space": space} | more

    return keys


@pytest.fixture
def conf(tmp_path, keys_for):
    """Writes such a sweep's file."""

    def write(space, **more):
        path = tmp_path / "sweep.yaml"
        path.write_text(
            yaml.safe_dump(keys_for(tmp_path / "sweep", space, **more), sort_keys=False)
        )
        return path

    return write


@pytest.fixture
def start(tmp_path_factory):
    """Starts `frnn sweep` in a process group of its own, which does not outlive the test."""
    started = []
    environment = os.environ | {
        "JAX_NUM_CPU_DEVICES": "1",
        "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
        # These tests start many processes, which would all compile the same tiny programs.
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path_factory.getbasetemp() / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }

    def begin(*arguments, launcher=()):
        command = [*launcher, sys.executable, "-m", "frnn", "sweep", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        job = subprocess.Popen(command, env=environment, text=True, process_group=0, **pipes)
        started.append(job)
        return job

    yield begin
    for job in started:
        if job.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
            job.communicate()


@pytest.fixture
def until():
    """Waits for something to hold. The deadline only turns a hang into a failure."""

    def wait(holds):
        deadline = time.monotonic() + 400
        while not holds():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    return wait
