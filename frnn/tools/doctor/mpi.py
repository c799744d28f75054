"""The MPI library, the launchers that might start it, and a real trial of the first."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from frnn.hardware.gpus import Gpu
from frnn.hardware.world import World, join_world
from frnn.primitives.errors import InputError
from frnn.tools.doctor.host import Finding
from frnn.tools.doctor.placement import Placement, place

MESSAGE_BYTES = 2**21
"""About the float32 weights of the default network, two layers of 200 units."""

_FEWEST, _MOST = 5, 1000


@dataclass(frozen=True)
class Allreduce:
    ranks: int
    latency: float
    """Seconds to sum one number."""
    message_bytes: int
    seconds: float
    """To sum the message."""
    bandwidth: float
    """The message's bytes over its seconds, with no factor for the algorithm's traffic."""


def measure_allreduce(world: World, message_bytes: int = MESSAGE_BYTES) -> Allreduce:
    """Collective, and the same on every rank. Takes about half a second."""
    if world.size < 2:
        raise ValueError("one rank has nobody to sum with")
    latency, seconds = (time_allreduce(world, size) for size in (4, message_bytes))
    return Allreduce(world.size, latency, message_bytes, seconds, message_bytes / seconds)


def time_allreduce(world: World, message_bytes: int, budget: float = 0.2) -> float:
    """Median seconds of a float32 sum, on the slowest rank, over about `budget` seconds."""
    message = np.ones(max(1, message_bytes // 4), np.float32)

    def median(repeats: int) -> float:
        times = []
        for _ in range(repeats):
            start = time.perf_counter()
            world.sum(message)
            times.append(time.perf_counter() - start)
        return max(world.allgather(float(np.median(times))))

    # The first sums open the connections, and give all ranks one number of repeats.
    return median(int(np.clip(budget / median(_FEWEST), _FEWEST, _MOST)))


def main(result: Path) -> None:
    try:
        with join_world() as world:
            if world.size != 2:
                raise InputError("each rank believes that it is alone")
            ranks, allreduce = world.gather(place(world)), measure_allreduce(world)
            if world.is_root:
                result.write_text(json.dumps([ranks, allreduce], default=asdict))
    except InputError as error:
        sys.stderr.write(f"error: {error}\n")
        sys.exit(2)


MATCH = "use the library's own launcher, or point MPI4PY_LIBMPI at the launcher's library"
INSTALL = "load your site's MPI module, or `pip install 'frnn[mpi]'` and activate its environment"

_FAMILIES = {
    "Open MPI": "Open MPI|OpenRTE|Spectrum MPI",
    "MPICH": "MPICH|HYDRA|MVAPICH|Intel",
}
# In order: mpirun inside a Slurm job leaves Slurm's variables in place.
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "SLURM_PROCID")
# Seeing these, mpirun would ask the scheduler for a step on this host, and might wait for ever.
_OF_THE_JOB = re.compile("SLURM_|PBS_|LSB_|PMI_|PMIX_(?!MCA_)")
_PATIENCE = 30  # seconds


class TrialFailed(Exception):
    """The message is a phrase that says why."""


@dataclass(frozen=True)
class Launcher:
    path: str
    family: str | None
    """Open MPI, Slurm, or MPICH with the libraries derived from it."""


def mpi_library() -> str | None:
    """Its name and version, without starting it. None if none loads."""
    try:
        import mpi4py

        mpi4py.rc(initialize=False, finalize=True)
        from mpi4py import MPI
    except (ImportError, RuntimeError):
        return None
    first = MPI.Get_library_version().strip("\0").splitlines()[0]
    return " ".join(first.split(",")[0].replace("Version:", "").split())


def find_launchers() -> list[Launcher]:
    """The one that `mpirun` starts comes first, then those that it hides, then srun."""
    found: dict[Path, str] = {}
    for name in ("mpirun", "mpiexec", "srun"):
        for folder in os.get_exec_path():
            if path := shutil.which(name, path=folder):
                found.setdefault(Path(path).resolve(), path)
    launchers: dict[tuple[Path, str | None], Launcher] = {}
    for path in found.values():
        is_srun = Path(path).name == "srun"  # which cannot give its version without a cluster
        family = "Slurm" if is_srun else _family(_run([path, "--version"], _PATIENCE)[1])
        launchers.setdefault((Path(path).parent.resolve(), family), Launcher(path, family))
    return list(launchers.values())


def launcher_in_use() -> str | None:
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        return "Open MPI's mpirun"
    if "MPI_LOCALNRANKS" in os.environ:
        return "MPICH's mpirun"
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        return "srun"
    return "another launcher" if any(map(os.environ.get, _RANK_VARIABLES[:-1])) else None


def is_first_launched() -> bool:
    """Where MPI cannot number the ranks, the launcher still has."""
    return next(filter(None, map(os.environ.get, _RANK_VARIABLES)), "0") == "0"


def try_launcher(
    launcher: Launcher, patience: float = _PATIENCE
) -> tuple[list[Placement], Allreduce]:
    """Start two ranks on this host, even inside an allocation of many. Raises TrialFailed."""
    host = "localhost:2" if launcher.family == "Open MPI" else "localhost"
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        program = [sys.executable, "-m", "frnn.tools.doctor.mpi", str(result)]
        status, output = _run([launcher.path, "-host", host, "-n", "2", *program], patience)
        if status is None:
            raise TrialFailed(f"it did not finish in {patience:g} s")
        if status or not result.exists():
            raise TrialFailed(_gist(output) or f"it ended with status {status} and no result")
        ranks, allreduce = json.loads(result.read_text())
    placements = [Placement(**r | {"gpus": [Gpu(**gpu) for gpu in r["gpus"]]}) for r in ranks]
    return placements, Allreduce(**allreduce)


def failed_trial(library: str, launchers: Sequence[Launcher], cause: str) -> Finding:
    tried, family = launchers[0], _family(library)
    message = f"{tried.path} cannot start two ranks: {cause}"
    remedy = f"see what `{tried.path} -n 2 hostname` says; if that works, {MATCH}"
    if family and tried.family and tried.family != family:
        message = f"{tried.path} is {tried.family}'s and does not match the library, {library}"
        own = next((other.path for other in launchers if other.family == family), None)
        remedy = f"launch with {own}, or put it first on the PATH" if own else MATCH
    elif "as root" in cause:
        remedy = "run as another user, or give mpirun --allow-run-as-root"
    return Finding("warning", "mpi", message, remedy)


def _family(version: str) -> str | None:
    return next((name for name, sign in _FAMILIES.items() if re.search(sign, version)), None)


def _gist(output: str) -> str:
    """Our own rank's error if there is one, or else how the launcher's begins."""
    lines = [line.strip() for line in output.splitlines() if line.strip("-=* \t")]
    ours = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    return " ".join(ours[:1] or lines[:2])[:400]


def _run(command: list[str], patience: float) -> tuple[int | None, str]:
    """The status, which is None for a command that had to be stopped, and all that it said."""
    outside = {name: value for name, value in os.environ.items() if not _OF_THE_JOB.match(name)}
    with tempfile.TemporaryFile("w+", errors="replace") as output:  # ranks could hold a pipe open
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=outside,
                process_group=0,
            )
        except OSError as error:
            return 127, str(error)
        try:
            status = process.wait(patience)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            _stop(process)
        output.seek(0)
        return status, output.read()


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Gently first, since only the launcher can end ranks in process groups of their own."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            os.killpg(process.pid, number)
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
