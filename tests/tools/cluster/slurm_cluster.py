"""A private Slurm from Debian's packages, which ends with the process that started it.

It lives in network, mount and process namespaces of its own, with nothing but loopback. Each node
is a slurmd with its own /dev/shm.
"""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.tools.cluster.slurm_fixtures import until

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "mungekey", "ip", "unshare", "nsenter")
NODES = ("one", "two")

CONF = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=DEFAULT CPUs=8 RealMemory=8000 Gres=gpu:fake:2 Features=fast
NodeName=one NodeHostname=one NodeAddr=127.0.0.1 Port=6821
NodeName=two NodeHostname=two NodeAddr=127.0.0.1 Port=6822
PartitionName=main Nodes=ALL Default=YES GraceTime=60
PartitionName=urgent Nodes=ALL PriorityTier=2
"""

BOOT = """
set -e
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # or names do not resolve
mount --bind hosts /etc/hosts
hostname localhost
mungekey --create --keyfile="$PWD/munge.key"
munged --force --key-file="$PWD/munge.key" --socket="$PWD/munge.socket" \
    --pid-file="$PWD/munge.pid" --log-file="$PWD/munge.log" --seed-file="$PWD/munge.seed"
slurmctld
for node in "$@"; do
    mkdir "shm-$node" "spool-$node"
    unshare --mount --uts sh -c 'hostname $0 && mount --bind shm-$0 /dev/shm && slurmd -N $0' $node
done
touch booted
read -r
"""


class Cluster:
    def __init__(self, folder, pid):
        self.folder, self._pid = folder, pid

    def call(self, *command, check=True):
        """Runs a command on the login node, in the present folder."""
        spaces = {"net": "net", "mount": "mnt", "uts": "uts", "pid": "pid_for_children"}
        enter = [f"--{kind}=/proc/{self._pid}/ns/{name}" for kind, name in spaces.items()]
        done = subprocess.run(
            ["nsenter", *enter, f"--wdns={Path.cwd()}", *map(str, command)],
            env=_environment(self.folder),
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip() if check else done

    def field(self, job, name):
        """A line for each task of the job."""
        return self.call("squeue", "-h", "--states=all", "-j", job, f"--Format={name}:")

    def outcome(self, job):
        """The state and the number of restarts of each task, once none is left in the queue."""
        until(lambda: not self.call("squeue", "-h", "-j", job), pause=0.5)
        states, restarts = self.field(job, "State").split(), self.field(job, "RestartCnt").split()
        return list(zip(states, map(int, restarts), strict=True))

    def copies(self):
        """The nodes that hold anything staged."""
        return [node for node in NODES if any(self.folder.glob(f"shm-{node}/frnn-staged-*"))]


@contextmanager
def private_cluster(folder):
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        pytest.skip(f"needs {missing[0]}: apt install slurmctld slurmd slurm-client munge iproute2")
    unshare = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
    if os.geteuid() or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs root, and the right to make namespaces, for a Slurm of its own")
    (folder / "slurm.conf").write_text(CONF.format(folder=folder))
    (folder / "gres.conf").write_text(f"Name=gpu Type=fake File={folder}/gpu[0-1]\n")
    (folder / "hosts").write_text(f"127.0.0.1 localhost {' '.join(NODES)}\n")
    for name in ("gpu0", "gpu1"):
        (folder / name).touch()
    with subprocess.Popen(
        [*unshare, "bash", "-c", BOOT, "boot", *NODES],
        cwd=folder,
        env=_environment(folder),
        stdin=subprocess.PIPE,
    ) as boot:
        until(lambda: (folder / "booted").exists() or boot.poll() is not None, 60)
        assert boot.poll() is None, f"Slurm did not start; see the logs in {folder}"
        cluster = Cluster(folder, boot.pid)
        until(lambda: set(cluster.call("sinfo", "-hNo", "%t").split()) == {"idle"}, 60, 0.5)
        yield cluster


def _environment(folder):
    """Nothing of a real cluster that the tests may be running on."""
    theirs = ("SLURM", "SBATCH", "SRUN", "PMI", "JAX_NUM_CPU_DEVICES")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
    return kept | {"SLURM_CONF": str(folder / "slurm.conf")}
