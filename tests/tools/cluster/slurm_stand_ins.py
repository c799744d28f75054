"""Stand-ins for Slurm's commands and for Python, so that a job's script runs quickly."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress

WORKER = r"""
trap 'touch saved; exit "${ON_SIGNAL:-75}"' USR1 TERM
[[ $IGNORE_SIGNALS ]] && trap '' USR1 TERM
printf '%s\0' "$@" >arguments
printf %s "${TEXT-unset}" >text
for word; do [[ $word == *data.staged=* ]] && cat "${word#*=}" >"read-on-$SLURMD_NODENAME"; done
echo "$SLURMD_NODENAME" >>started
[[ $STATUS ]] && exit "$STATUS"
((SLURM_RESTART_COUNT)) && exit 0
while :; do sleep 0.05; done
"""
"""Exits with $STATUS, or else works until it is signalled, and finishes on a restart."""

_SLURM = {
    "srun": 'while [[ $1 == -* ]]; do shift; done; exec "$@"',
    "mpirun": 'echo "mpirun $1 $2" >>"$CALLS"; shift 2; exec "$@"',
    "squeue": 'echo "${STATE-RUNNING}"',
    "scontrol": 'echo "scontrol $*" >>"$CALLS"',
    "module": 'echo "module $*" >>"$CALLS"; [[ $2 != absent ]]',
}


def program(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/bash\n{text}\n")
    path.chmod(0o755)
    return path


class Node:
    """Runs scripts as job 7, in a folder that holds the programs and what they leave."""

    def __init__(self, folder):
        self.folder, self.bin, self.scratch = folder, folder / "bin", folder / "scratch"
        self.scratch.mkdir()
        self.python = program(self.bin / "python", WORKER)
        for name, text in _SLURM.items():
            program(self.bin / name, text)

    @contextmanager
    def start(self, script, **variables):
        environment = {
            "PATH": f"{self.bin}:{os.environ['PATH']}",
            "CALLS": self.folder / "calls",
            "TMPDIR": self.scratch,
            "SLURM_JOB_ID": 7,
            "SLURMD_NODENAME": "one",
            "SLURM_JOB_NUM_NODES": 1,
        } | variables
        with subprocess.Popen(
            ["bash", "-c", script],
            cwd=self.scratch,
            env={name: str(value) for name, value in environment.items()},
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        ) as job:
            try:
                yield job
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(job.pid, signal.SIGKILL)

    def run(self, script, **variables):
        with self.start(script, **{"STATUS": 0} | variables) as job:
            return job.wait(60)

    @property
    def calls(self):
        calls = self.folder / "calls"
        return calls.read_text().splitlines() if calls.exists() else []

    @property
    def arguments(self):
        return os.fsdecode((self.folder / "arguments").read_bytes()).split("\0")[:-1]

    @property
    def copies(self):
        return list(self.scratch.glob("frnn-staged-*"))
