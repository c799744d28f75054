"""Work that runs beside training, on the cores that an accelerator leaves idle."""

import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import cache, partial
from tempfile import TemporaryFile
from typing import Self, TypeVar

from frnn.hardware.devices import Devices
from frnn.hardware.shards import devices_of
from frnn.hardware.world import World
from frnn.primitives.threads import allotted_cores, own_cores

T = TypeVar("T")

_PLATFORMS = ("gpu", "tpu")
_FEWEST_CORES = 4
"""With fewer, the training loop would wait for a core, and the accelerator for the loop."""
_MOST_AT_ONCE = 8
_CHILD = """
import pickle, sys
from frnn.primitives.garbage import collect_garbage_seldom
collect_garbage_seldom()
with open({}, "wb") as result:
    pickle.dump(pickle.load(sys.stdin.buffer)(), result, protocol=5)  # which copies no array
"""


def hint_on_cores(devices: Devices) -> str | None:
    """Give advice if this rank has an accelerator, but is bound to few of its host's cores."""
    own, of_host = len(own_cores()), os.cpu_count() or 1
    if devices[0].platform not in _PLATFORMS or own >= min(_FEWEST_CORES, of_host / 2):
        return None
    return (
        f"this rank may use only {own} of the host's {of_host} cores, which slows all but training "
        "itself; if more are yours, use `mpirun --bind-to none` or `srun --cpus-per-task=8`"
    )


class Background:
    """Threads for one rank's work that needs no other rank. Leaving the block waits for them."""

    def __init__(self, world: World, devices: Devices) -> None:
        self.has_cores = devices[0].platform in _PLATFORMS and allotted_cores() >= _FEWEST_CORES
        self.may_use_device = self.has_cores and world.size == len(devices_of(*devices)) == 1
        """Several devices wait for each other, and a thread that held one up could block all."""
        self.seconds: dict[str, float] = {}
        """How long each named stage took in its thread."""
        self._threads = ThreadPoolExecutor(_MOST_AT_ONCE)
        self._children: list[subprocess.Popen[bytes]] = []
        self._closing, self._is_closed = threading.Lock(), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._closing:
            self._is_closed = True
            for child in self._children:
                child.kill()
        self._threads.shutdown(cancel_futures=True)

    def start(
        self, work: Callable[[], T], stage: str = "", uses_device: bool = False
    ) -> Callable[[], T]:
        """Give a function that waits for the work's result. If it cannot overlap, do it now."""
        if self._can_overlap(uses_device):
            return self.offer(work, stage, uses_device)
        result = work()
        return lambda: result

    def offer(
        self, work: Callable[[], T], stage: str = "", uses_device: bool = False
    ) -> Callable[[], T]:
        """Do as `start` does, but leave work that cannot overlap until its result is asked for."""
        if not self._can_overlap(uses_device):
            return cache(work)

        def timed() -> T:
            began = time.perf_counter()
            result = work()
            self.seconds[stage] = time.perf_counter() - began
            return result

        return self._threads.submit(timed if stage else work).result

    def in_a_process(self, work: Callable[[], T]) -> Callable[[], T]:
        """Make the work run in a process of its own if it overlaps. It is pickled, and cannot log.

        Work of many small NumPy calls would otherwise take turns for the GIL with all the rest.
        """
        return partial(self._in_a_child, work) if self.has_cores else work

    def _in_a_child(self, work: Callable[[], T]) -> T:
        """If the child fails, the work is done here, which also raises any error of its own."""
        variables = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
        with TemporaryFile() as result:
            with self._closing:
                if self._is_closed:
                    raise CancelledError
                command = [sys.executable, "-P", "-c", _CHILD.format(result.fileno())]
                child = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    env=variables,
                    pass_fds=[result.fileno()],
                )
                self._children.append(child)
            child.communicate(pickle.dumps(work))
            if self._is_closed:
                raise CancelledError
            result.seek(0)
            return work() if child.returncode else pickle.load(result)

    def _can_overlap(self, uses_device: bool) -> bool:
        return self.may_use_device if uses_device else self.has_cores
