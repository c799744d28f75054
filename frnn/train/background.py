"""Work that runs beside training, on the cores that an accelerator leaves idle."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar

from frnn.hardware.devices import Devices
from frnn.hardware.shards import devices_of
from frnn.hardware.world import World
from frnn.primitives.threads import allotted_cores

T = TypeVar("T")

_PLATFORMS = ("gpu", "tpu")
_FEWEST_CORES = 4
"""With fewer, the training loop would wait for a core, and the accelerator for the loop."""
_MOST_AT_ONCE = 8


class Background:
    """Threads for one rank's work that needs no other rank. Leaving the block waits for them."""

    def __init__(self, world: World, devices: Devices) -> None:
        self.has_cores = devices[0].platform in _PLATFORMS and allotted_cores() >= _FEWEST_CORES
        self.may_use_device = self.has_cores and world.size == len(devices_of(*devices)) == 1
        """Several devices wait for each other, and a thread that held one up could block all."""
        self.seconds: dict[str, float] = {}
        """How long each named stage took in its thread."""
        self._threads = ThreadPoolExecutor(_MOST_AT_ONCE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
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
            return work

        def timed() -> T:
            began = time.perf_counter()
            result = work()
            self.seconds[stage] = time.perf_counter() - began
            return result

        return self._threads.submit(timed if stage else work).result

    def _can_overlap(self, uses_device: bool) -> bool:
        return self.may_use_device if uses_device else self.has_cores
