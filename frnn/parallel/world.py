"""The ranks of a job. One rank alone is the same interface, and loads no MPI library."""

import os
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from frnn.primitives.errors import InputError

T = TypeVar("T")

_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_RANK_VARIABLES = ("PMIX_RANK", "PMI_RANK", "PALS_RANKID")
_INSTALL = "load your site's MPI module, or `pip install mpich` and use the mpirun that it brings"


class World:
    def __init__(self, comm: Any = None) -> None:
        self._comm = comm
        self.rank: int = comm.rank if comm else 0
        self.size: int = comm.size if comm else 1

    @property
    def is_root(self) -> bool:
        """Rank 0 alone speaks and writes."""
        return self.rank == 0

    def on_root(self, work: Callable[[], T]) -> T:
        """Do something once, and give every rank its result."""
        result = work() if self.is_root else None
        return self._comm.bcast(result) if self._comm else result  # type: ignore[return-value]

    def gather(self, value: T) -> list[T]:
        """Every rank's value on the root; an empty list elsewhere."""
        return (self._comm.gather(value) or []) if self._comm else [value]

    def allgather(self, value: T) -> list[T]:
        return self._comm.allgather(value) if self._comm else [value]

    def sum(self, buffer: np.ndarray) -> np.ndarray:
        """One allreduce of a contiguous array."""
        if not self._comm:
            return buffer
        total = np.empty_like(buffer)
        self._comm.Allreduce(buffer, total)
        return total


@contextmanager
def join_world() -> Iterator[World]:
    """Meet the other ranks, if a launcher started any.

    An exception on one rank would leave the rest waiting for ever, so here it ends them all.
    """
    comm = _connect()
    try:
        yield World(comm)
    except BaseException as error:
        if comm:
            _abort(comm, error)
        raise


def _connect() -> Any:
    variable = next((name for name in _SIZE_VARIABLES if os.environ.get(name, "").isdigit()), None)
    launched = int(os.environ[variable]) if variable else None
    if launched == 1 or (launched is None and not any(map(os.environ.get, _RANK_VARIABLES))):
        return None
    if int(os.environ.get("MPI_LOCALNRANKS", 1)) > (os.cpu_count() or 1):
        os.environ.setdefault("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")  # or waiting ranks hog cores
    MPI = _load_mpi()
    library = " ".join(MPI.Get_library_version().splitlines()[0].strip("\0").split())
    # Started by Open MPI's launcher, the MPICH family would die without saying why.
    if variable != "OMPI_COMM_WORLD_SIZE" or not re.search("MPICH|MVAPICH|Intel", library):
        if not MPI.Is_initialized():
            MPI.Init_thread()
        if launched in (None, MPI.COMM_WORLD.size):
            return MPI.COMM_WORLD if MPI.COMM_WORLD.size > 1 else None
    raise InputError(
        f"the launcher started {launched} ranks ({variable}), but does not match the MPI library, "
        f"{library}. Use that library's launcher, or point MPI4PY_LIBMPI at the launcher's library"
    )


def _load_mpi() -> Any:
    """Without starting it, unless the user's program already has."""
    try:
        import mpi4py

        mpi4py.rc(initialize=False, finalize=True)
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        raise InputError(
            f"several ranks were launched, but no MPI loads; {_INSTALL} ({cause})"
        ) from error
    return MPI


def _abort(comm: Any, error: BaseException) -> None:
    if comm.rank:
        time.sleep(2)  # if all ranks met the same error, the root says it once and ends us
    if isinstance(error, InputError):
        message, status = f"error: {error}\n", 2
    elif isinstance(error, KeyboardInterrupt):
        message, status = "", 130
    else:
        message, status = f"rank {comm.rank}: " + "".join(traceback.format_exception(error)), 1
    sys.stdout.flush()
    sys.stderr.write(message)
    sys.stderr.flush()
    time.sleep(0.2)  # launchers drop output that is still in the pipe
    comm.Abort(status)
    os._exit(status)  # MPICH returns from Abort
