"""Generated scripts under a real bash, with stand-ins for Slurm and for training."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from frnn.tools.slurm.job import make_job
from tests.tools.cluster.slurm_fixtures import until, write_configurations
from tests.tools.cluster.slurm_stand_ins import Node, program

pytestmark = pytest.mark.skipif(not shutil.which("flock"), reason="needs a Linux node's programs")

AWKWARD = "a b 'c' \"d\" $HOME $(touch ran) `touch ran` %j \\ * ; ! é"
REQUEUE = "scontrol requeue 7"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, shots_csv):
    return write_configurations(tmp_path_factory.mktemp("inputs"), shots_csv)


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Node(tmp_path)


@pytest.fixture
def script(node, inputs):
    def make(*overrides, conf="train.yaml"):
        ours = [f"site.python={node.python}", "site.stage=$TMPDIR"]
        return make_job(inputs / conf, [*ours, *overrides]).script

    return make


def started(node, job):
    """Wait until the work has begun, and the script has gone on to wait for it."""
    until((node.folder / "started").exists)
    until(lambda: "State:\tS" in Path(f"/proc/{job.pid}/status").read_text())


@pytest.mark.parametrize("stage", ["$TMPDIR", "null"])
@pytest.mark.parametrize(("status", "calls"), [(0, []), (1, []), (137, []), (75, [REQUEUE])])
def test_only_a_job_that_stopped_requeues(node, script, stage, status, calls):
    assert node.run(script(f"site.stage={stage}"), STATUS=status) == status
    assert (node.calls, node.copies) == (calls, [])


@pytest.mark.parametrize(
    ("sent", "status", "calls"),
    [
        (signal.SIGUSR1, 75, [REQUEUE]),
        (signal.SIGUSR1, 138, [REQUEUE]),  # Python was still starting
        (signal.SIGUSR1, 0, []),  # it finished just in time
        (signal.SIGTERM, 75, []),
    ],
)
def test_signals_reach_the_work_and_only_the_warning_requeues(node, script, sent, status, calls):
    with node.start(script(), ON_SIGNAL=status) as job:
        started(node, job)
        assert node.copies
        job.send_signal(sent)
        assert job.wait(60) == status
        assert (node.folder / "saved").exists()
        assert (node.calls, node.copies) == (calls, [])


def test_work_that_does_not_stop_is_killed_in_time_to_requeue(node, script):
    with node.start(script("site.warning=1"), IGNORE_SIGNALS=1) as job:
        started(node, job)
        job.send_signal(signal.SIGUSR1)
        assert job.wait(60) == 137
        assert (node.calls, node.copies) == ([REQUEUE], [])


def test_a_warning_in_the_middle_of_the_copy_requeues(node, script):
    program(node.bin / "dd", "touch started; exec sleep 600")
    with node.start(script()) as job:
        started(node, job)
        job.send_signal(signal.SIGUSR1)
        assert job.wait(60) == 75
        assert (node.calls, node.copies) == ([REQUEUE], [])


@pytest.mark.parametrize(
    ("variables", "calls"),
    [
        ({"STATE": "COMPLETING"}, []),  # cancelled, and the ranks heard of it first
        ({"STATE": ""}, [REQUEUE]),
        ({"SLURM_RESTART_COUNT": 1}, [REQUEUE]),
        ({"SLURM_RESTART_COUNT": 2}, []),
    ],
)
def test_requeueing_obeys_the_jobs_state_and_the_limit_on_restarts(node, script, variables, calls):
    assert node.run(script("site.restarts=2"), STATUS=75, **variables) == 75
    assert node.calls == calls


def test_a_task_of_a_sweep_requeues_itself_alone(node, script, inputs):
    node.run(script(conf="sweep.yaml"), STATUS=75, SLURM_ARRAY_JOB_ID=7, SLURM_ARRAY_TASK_ID=2)
    assert node.calls == ["scontrol requeue 7_2"]
    assert node.arguments[:4] == ["-m", "frnn", "sweep", str(inputs / "sweep.yaml")]
    assert node.arguments[-1].startswith("set.data.staged=")


def test_mpirun_is_told_of_every_nodes_ranks(node, script):
    keys = ("site.launcher=mpirun", "site.gpus_per_node=4", "site.stage=null")
    assert node.run(script(*keys), SLURM_JOB_NUM_NODES=3) == 0
    assert node.calls == ["mpirun -n 12"]


@pytest.mark.parametrize(
    ("name", "text"), [("df", "echo 100"), ("dd", "echo part; exit 1"), ("mkdir", "exit 1")]
)
def test_without_room_the_store_is_read_where_it_is(node, script, capfd, name, text):
    program(node.bin / name, text)
    assert node.run(script()) == 0
    assert "could not stage" in capfd.readouterr().err
    assert not any("staged" in word for word in node.arguments)
    assert not node.copies


def test_a_job_clears_away_a_killed_jobs_copy_but_not_a_live_ones(node, script):
    with node.start(script(), SLURM_JOB_ID=8) as other:
        started(node, other)
        theirs = node.copies
        assert node.run(script()) == 0
        assert node.copies == theirs
        os.killpg(other.pid, signal.SIGKILL)
    assert node.copies == theirs != []
    until(lambda: node.run(script()) == 0 and not node.copies)


@pytest.mark.parametrize("failing", ["site.modules=[a, absent]", "site.setup=false"])
def test_a_job_that_cannot_set_up_goes_no_further(node, script, failing):
    assert node.run(script(failing)) == 1
    assert not (node.folder / "started").exists()


@pytest.mark.parametrize("text", [AWKWARD, AWKWARD + "\n#SBATCH --nodes=9\r\n\udcff\t"])
def test_users_text_stays_text(node, script, inputs, monkeypatch, text):
    folder = node.folder / text
    (folder / "stage").mkdir(parents=True)
    shutil.copy(inputs / "shots.h5", folder)
    monkeypatch.chdir(folder)
    overrides = [f"out={text}", f"data.source={folder}/shots.h5"]
    site = [
        f"site.environment.TEXT={text}",
        f"site.stage={folder}/stage",
        f"site.modules={AWKWARD}",
    ]
    written = script(*overrides, *site)
    assert "\n#SBATCH --nodes=9" not in written
    assert node.run(written) == 0
    assert node.calls == [f"module load {AWKWARD}"]
    node.folder = folder
    assert node.arguments[3:5] == overrides
    assert (folder / "text").read_bytes() == os.fsencode(text)
    assert (folder / "read-on-one").read_bytes() == (inputs / "shots.h5").read_bytes()
    assert not list(folder.parent.rglob("ran")) + list((folder / "stage").iterdir())
