"""Starts the benchmark's processes. Each timed rank has one core or one GPU of its own.

The ranks run this module as their program, given a configuration and the target auc.
"""

import json
import multiprocessing
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from frnn.config import load_config
from frnn.hardware.binding import gpus_are_shared, own_gpus, usable_gpus
from frnn.hardware.startup import settle_platform
from frnn.hardware.world import World, join_world
from frnn.models.lookup import approve_import
from frnn.primitives.errors import InputError
from frnn.primitives.files import write_text
from frnn.primitives.formatting import counted
from frnn.primitives.threads import own_cores
from frnn.train.stopping import History

_BUSY_SECONDS = 0.3  # spans several of the periods over which a container's CPU quota applies
_LAST_LINES = 12
_FEWEST_EPOCHS = 6  # the first is not timed, and the rest give a median


@contextmanager
def helpers(many: int, **environment: str) -> Iterator[ProcessPoolExecutor]:
    """Start fresh processes. If this one started JAX, it would hold the GPUs that ranks need."""
    others = set(multiprocessing.active_children())
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(many, context, _adopt, (environment,)) as pool:
        try:
            yield pool
        except BaseException:
            for process in set(multiprocessing.active_children()) - others:
                process.terminate()
            raise


def _adopt(environment: dict[str, str]) -> None:
    import jax  # which reads its own variables as it is imported, perhaps before now

    for name, value in environment.items():
        if name.startswith("JAX_"):
            jax.config.update(name.lower(), value)
        os.environ[name] = value


def physical_cores(system: Path = Path("/sys/devices/system/cpu")) -> dict[str, int]:
    """Map each physical core that this process may use to one of its hardware threads."""
    cores: dict[str, int] = {}
    for thread in own_cores():
        name = str(thread)
        with suppress(OSError):
            name = (system / f"cpu{thread}/topology/thread_siblings_list").read_text().strip()
        cores.setdefault(name, thread)
    return cores


def pin(world: World) -> None:
    """Confine each rank to a core that no other has. All ranks call this, before JAX starts."""
    if not hasattr(os, "sched_setaffinity"):
        raise InputError("this system cannot pin ranks to cores, so scaling cannot be timed")
    everyone = world.allgather((socket.gethostname(), physical_cores()))
    taken: set[tuple[str, str]] = set()
    for rank, (host, cores) in sorted(enumerate(everyone), key=lambda pair: len(pair[1][1])):
        free = next((name for name in cores if (host, name) not in taken), None)
        if free is None:
            raise InputError(
                f"rank {rank} would share one of {counted(len(cores), 'core')} on {host}, "
                "so the times would not show scaling; launch fewer ranks there"
            )
        taken.add((host, free))
        if rank == world.rank:
            for task in Path("/proc/self/task").iterdir():  # MPI and BLAS have started threads
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(int(task.name), {cores[free]})


def share_of_core(world: World) -> float:
    """Keep all ranks busy for a moment, and return the least share of a core that any one got."""
    world.any(False)  # a barrier, so that all ranks start together
    began, used = time.perf_counter(), time.thread_time()
    while (passed := time.perf_counter() - began) < _BUSY_SECONDS:
        pass
    return min(1.0, *world.allgather((time.thread_time() - used) / passed))


@dataclass(frozen=True)
class Launcher:
    command: Sequence[str]
    """The launcher and its options, to which `-n RANKS` is added."""
    capacity: int | None = None
    """How many ranks fit on this host; None if the user's launcher places them."""
    gpus: Sequence[str] = ()
    """This host's GPUs, as CUDA_VISIBLE_DEVICES names them."""

    @classmethod
    def find(cls, prefix: str | None, device: Literal["auto", "cpu", "gpu"]) -> "Launcher":
        """Use the launcher that the user gave as `prefix`, or else this host's mpirun."""
        if prefix is not None:
            try:
                command = shlex.split(prefix)
            except ValueError as error:
                raise InputError(f"--launcher: {error}") from error
            if not command or not shutil.which(command[0]):
                raise InputError(f"--launcher: '{prefix}' does not begin with a known program")
            return cls(command)
        settle_platform(device)
        named = list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))
        gpus = [named[gpu.ordinal] if named else str(gpu.ordinal) for gpu in usable_gpus()]
        folders = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
        mpirun = shutil.which("mpirun", path=folders)
        return cls([mpirun] if mpirun else [], len(gpus) or len(physical_cores()), gpus)

    def counts(self, wanted: Sequence[int] | None) -> list[int]:
        """Return the counts to time, always with 1. By default they double up to capacity."""
        if wanted is None:
            if self.capacity is None:
                raise InputError("--launcher needs --ranks, since the allocation's size is unknown")
            wanted = [self.capacity, *(2**power for power in range(self.capacity.bit_length()))]
        if self.capacity and max(wanted) > self.capacity:
            available = counted(self.capacity, "GPU" if self.gpus else "core")
            raise InputError(
                f"--ranks: {max(wanted):,} ranks would share this host's {available}, so the "
                "times would not show scaling; use --launcher to reach other hosts"
            )
        if max(wanted) > 1 and not self.command:
            raise InputError("no mpirun was found; `pip install mpich`, or give --launcher")
        return sorted({1, *wanted})

    def train(self, ranks: int, config: Path, target: float) -> dict[str, Any]:
        """Train on so many ranks, and return what they recorded of their hosts and cores."""
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
        environment.pop("PJRT_NPROC", None)
        if self.gpus:  # otherwise a few ranks would divide all the GPUs among them
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(self.gpus[:ranks])
        launcher = [*self.command, "-n", str(ranks)] if self.command else []
        with subprocess.Popen(
            [*launcher, sys.executable, "-m", __name__, str(config), str(target)],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        ) as job:
            try:
                lines = job.communicate()[0].splitlines()
            finally:
                job.terminate()
        if job.returncode:
            ours = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
            cause = ours[0] if ours else "\n".join(["its output ends:", *lines[-_LAST_LINES:]])
            raise InputError(
                f"training on {counted(ranks, 'rank')} ended with status {job.returncode}: {cause}"
            )
        path = config.with_suffix(".json")
        conditions = json.loads(path.read_bytes()) if path.exists() else {"ranks": 0}
        if conditions["ranks"] != ranks:
            raise InputError(
                f"the launcher was asked for {counted(ranks, 'rank')}, and {conditions['ranks']} "
                "trained together; run `frnn doctor` under it"
            )
        return conditions


def train_timed(path: Path, target: float, world: World) -> None:
    """Train to the target area. The times go in the run, and their conditions beside `path`."""
    config = load_config(path)
    approve_import(config.model.type, path)
    settle_platform(config.training.device)
    if not own_gpus(world):
        pin(world)
    elif gpus_are_shared(world):
        raise InputError("ranks would share a GPU, which says nothing of scaling; launch fewer")

    from frnn.hardware.devices import claim_devices  # only now, so that JAX sees the one core
    from frnn.train.job import try_config

    devices = claim_devices(world, config.training.device, config.parallel.sync)
    if len(devices) > 1:
        raise InputError(
            f"each rank has {len(devices)} devices and should have one; "
            "add --gpus-per-task=1 or its like to the launcher"
        )
    share_before = share_of_core(world)

    def is_enough(history: History) -> bool:
        reached = any(row["validation_auc"] >= target for row in history)
        return reached and len(history) >= _FEWEST_EPOCHS

    try_config(config, world, is_enough)
    conditions = {
        "ranks": world.size,
        "hosts": len(set(world.allgather(socket.gethostname()))),
        "device": devices[0].device_kind,
        "share_of_core": min(share_before, share_of_core(world)),
    }
    if world.is_root:
        write_text(path.with_suffix(".json"), json.dumps(conditions))


if __name__ == "__main__":
    try:
        with join_world() as joined:
            train_timed(Path(sys.argv[1]), float(sys.argv[2]), joined)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
