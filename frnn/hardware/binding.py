"""Sharing a host's GPUs, cores and memory among its ranks, before JAX claims them all.

Whatever takes a world is collective, and leaves JAX's backend unstarted.
"""

import os
import socket
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from frnn.hardware.gpus import Gpu, NoGpu, named_slices, visible_gpus
from frnn.hardware.startup import gpus_are_allowed
from frnn.hardware.world import World

T = TypeVar("T", bound=Hashable)


def bind(world: World) -> None:
    """Ranks that a scheduler has already set apart see different GPUs or cores, and keep them."""
    if world.size == 1:
        return
    if gpus := own_gpus(world):
        import jax  # only here, so that asking who has what stays quick

        jax.config.update("jax_cuda_visible_devices", ",".join(str(gpu.ordinal) for gpu in gpus))
    if max(_users(world, [gpu.uuid for gpu in gpus]), default=1) > 1:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    share = sum(1 / users for users in _users(world, own_cores()))
    os.environ.setdefault("PJRT_NPROC", str(max(1, int(share + 1e-6))))


def gpus_are_shared(world: World) -> bool:
    """Whether any two ranks use one card, if only through its MIG slices. NCCL refuses that."""
    if world.size == 1:
        return False
    users = _users(world, sorted({gpu.bus for gpu in own_gpus(world)}))
    return any(world.allgather(max(users, default=1) > 1))


def own_gpus(world: World) -> list[Gpu]:
    """The GPUs that `bind` gives this rank."""
    slices = named_slices()
    place, ranks = _among_equals(world, slices)
    if len(slices) > 1 and ranks > 1:
        os.environ["CUDA_VISIBLE_DEVICES"] = slices[place % len(slices)]
    gpus = usable_gpus()
    place, ranks = _among_equals(world, sorted(gpu.uuid for gpu in gpus))
    if not gpus:
        return []
    by_bus = sorted(gpus, key=lambda gpu: (gpu.bus, gpu.uuid))  # neighbours go to one rank
    mine = {by_bus[index] for index in share_of_gpus(len(gpus), place, ranks)}
    return [gpu for gpu in gpus if gpu in mine]


def usable_gpus() -> list[Gpu]:
    """Those that JAX would claim if this rank were alone."""
    try:
        return visible_gpus() if gpus_are_allowed() else []
    except NoGpu:
        return []


def own_cores() -> list[int]:
    """The logical cores on which this process may run."""
    affinity = getattr(os, "sched_getaffinity", lambda _: range(os.cpu_count() or 1))
    return sorted(affinity(0))


def share_of_gpus(gpus: int, place: int, ranks: int) -> list[int]:
    """The GPUs of the rank at `place` among `ranks`: its own where there are enough."""
    each = gpus // ranks
    return list(range(place * each, (place + 1) * each)) if each else [place % gpus]


def _among_equals(world: World, resources: object) -> tuple[int, int]:
    """This rank's place among, and the number of, the ranks of its host that see the same."""
    everyone = world.allgather((socket.gethostname(), resources))
    mine = everyone[world.rank]
    return everyone[: world.rank].count(mine), everyone.count(mine)


def _users(world: World, resources: Sequence[T]) -> list[int]:
    """For each of this rank's resources, how many ranks of its host have it."""
    here = socket.gethostname()
    everyone = world.allgather((here, resources))
    users = Counter(item for host, theirs in everyone if host == here for item in theirs)
    return [users[item] for item in resources]


def physical_memory() -> int:
    """In bytes, as are the limits."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def memory_limits(root: Path = Path("/")) -> Iterator[int]:
    """Of this process's control group and those above it, in either version of cgroups."""
    try:
        groups = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, name in (line.split(":", 2) for line in groups):
        if controllers in ("", "memory"):
            group = Path(name.lstrip("/"))
            file = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (group, *group.parents):
                with suppress(OSError, ValueError):  # the latter for "max"
                    yield int((root / "sys/fs/cgroup" / controllers / folder / file).read_text())
