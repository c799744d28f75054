"""Sweeps that are killed, stopped, joined by other jobs, and launched on many ranks."""

import os
import random
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import pandas as pd
import pytest

from frnn.primitives.interruption import STOPPED

pytestmark = pytest.mark.slow

MPIRUN = shutil.which(
    "mpirun", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
)
TWELVE = {"optimiser.learning_rate": [*(k / 100 for k in range(1, 12)), 1e38]}  # the last diverges
BASELINE = "model.type=threshold"  # for tests of the workers alone, since it compiles nothing
LONG = ["training.epochs=12", "training.patience=null", "prune_after=null"]


def finish(job):
    out, errors = job.communicate(timeout=900)
    assert job.returncode == 0, errors
    return out, errors


def table_of(folder):
    return pd.read_csv(folder / "trials.csv").drop(columns="seconds")


def losses(folder):
    files = folder.glob("trials/*/history.csv")
    return {file.parent.name: list(pd.read_csv(file).validation_loss) for file in files}


def logs(folder):
    return "".join(file.read_text() for file in folder.glob("trials/*/log.txt"))


@pytest.mark.long
def test_twelve_trials_with_one_failing_survive_being_killed(conf, start, until, tmp_path):
    file, folder, calm = conf(TWELVE, workers=2), tmp_path / "sweep", tmp_path / "calm"
    keys = [*LONG, "optimiser.type=sgd", "optimiser.clip=null"]
    undisturbed = start(file, *keys, f"out={calm}")

    def lines():
        journal = folder / "journal.log"
        return journal.read_bytes().count(b"\n") if journal.exists() else 0

    # Counted in the journal's lines, one or more an epoch, to spread the kills on any machine.
    rng = random.Random(0)
    for moment in [0, 1, *sorted(rng.sample(range(4, 11 * 12), 6))]:
        job = start(file, *keys)
        moment = moment and max(moment, lines() + 1)
        until(lambda job=job, moment=moment: lines() >= moment or job.poll() is not None)
        time.sleep(rng.uniform(0, 0.1 if moment else 3))
        os.killpg(job.pid, signal.SIGKILL)
        _, errors = job.communicate()
        assert job.returncode == -signal.SIGKILL, errors
    finish(start(file, *keys))
    finish(undisturbed)

    table = table_of(folder)
    assert table.cause[11].startswith("training diverged")
    assert list(table.state) == ["complete"] * 11 + ["failed"]
    assert table.equals(table_of(calm))
    assert losses(folder) == losses(calm)
    assert "resuming" in logs(folder)


@pytest.mark.parametrize(
    ("number", "send"), [(signal.SIGUSR1, os.kill), (signal.SIGTERM, os.killpg)]
)
def test_a_signal_stops_a_job_and_the_next_resumes(conf, start, until, tmp_path, number, send):
    file, folder = conf({"seed": [1]}), tmp_path / "sweep"
    longer = [*LONG, "training.epochs=60"]
    job = start(file, *longer)
    until(lambda: (folder / "trials/0/history.csv").exists() or job.poll() is not None)
    send(job.pid, number)
    _, errors = job.communicate(timeout=400)
    assert (job.returncode, "Traceback" in errors, "warning" in errors) == (STOPPED, False, False)
    assert "trial 0 resumes" in finish(start(file, *longer))[1]
    assert len(re.findall(r"epoch +1 ", logs(folder))) == 1
    assert list(table_of(folder).epochs) == [60]


def test_a_paused_job_keeps_its_trial_and_a_killed_one_takes_its_process_along(
    conf, start, until, tmp_path
):
    file, folder = conf({"seed": [1, 2]}), tmp_path / "sweep"
    first = start(file, BASELINE)
    until(lambda: (folder / "trials/0/log.txt").exists() or first.poll() is not None)
    os.killpg(first.pid, signal.SIGSTOP)
    out, errors = finish(start(file, BASELINE))
    assert "trial 0" not in errors
    assert "1 complete, 1 unfinished" in out
    first.kill()
    first.communicate()
    assert "trial 0 resumes" in finish(start(file, BASELINE))[1]
    assert list(table_of(folder).state) == ["complete"] * 2


@pytest.mark.skipif(not MPIRUN, reason="needs mpirun")
def test_ranks_and_another_job_share_one_sweep(conf, start, tmp_path):
    space = {"optimiser.learning_rate": {"low": 0.003, "high": 0.1, "log": True}}
    file = conf(space, sampler="tpe", trials=4, workers=None)
    jobs = [start(file, launcher=[MPIRUN, "-n", "2"]), start(file, "workers=1")]
    (out, ranks), (_, other) = map(finish, jobs)
    assert sorted(re.findall(r"trial (\d+) starts", ranks + other)) == list("0123")
    assert "up to 2 at a time" in ranks
    assert (out.count("table:"), ranks.count("data:")) == (1, 1)
    assert set(table_of(tmp_path / "sweep").state) <= {"complete", "pruned"}
    assert logs(tmp_path / "sweep").count("compute: 1 rank") == 4


@pytest.mark.skipif(not MPIRUN, reason="needs mpirun")
def test_ranks_stop_together_and_say_an_error_once(conf, start, until, tmp_path):
    file, launcher = conf({"seed": [1, 2]}), [MPIRUN, "-n", "2"]
    job = start(file, "data.source=nowhere.csv", launcher=launcher)
    _, errors = job.communicate(timeout=400)
    assert (job.returncode, errors.count("nowhere.csv")) == (2, 1)
    job = start(file, *LONG, "training.epochs=5000", launcher=launcher)
    until(lambda: len(list(tmp_path.glob("sweep/trials/*/history.csv"))) == 2 or job.poll())
    job.send_signal(signal.SIGUSR1)
    _, errors = job.communicate(timeout=400)
    assert job.returncode == STOPPED, errors
