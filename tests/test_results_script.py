"""scripts/results.py, without its twenty minutes of training."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

PROGRAM = """
import functools, results
job = "import time; print('at work', flush=True); time.sleep(600)"
results.run_all([functools.partial(exec, job)])
"""


def test_no_worker_outlives_the_script():
    scripts = Path(__file__).parents[1] / "scripts"
    with subprocess.Popen(
        [sys.executable, "-c", PROGRAM], cwd=scripts, stdout=subprocess.PIPE, start_new_session=True
    ) as script:
        try:
            assert script.stdout.readline() == b"at work\n"
            script.terminate()
            script.communicate(timeout=60)  # the pipe stays open while any worker lives
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(script.pid, signal.SIGKILL)
