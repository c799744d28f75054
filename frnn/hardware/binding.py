"""Divides a host's GPUs and cores among its ranks, and finds its memory limits.

A function that takes a `world` must be called by all ranks. None of them starts JAX's backend,
which would claim every GPU.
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
from frnn.primitives.threads import own_cores

T = TypeVar("T", bound=Hashable)


def bind(world: World) -> None:
    """Give this rank its share of the GPUs and cores that it sees in common with other ranks."""
    if world.size == 1:
        return
    if gpus := own_gpus(world):
        import jax  # imported late, because the rest of this module is used without JAX

        jax.config.update("jax_cuda_visible_devices", ",".join(str(gpu.ordinal) for gpu in gpus))
    if max(count_users(world, [gpu.uuid for gpu in gpus]), default=1) > 1:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    share = sum(1 / users for users in count_users(world, own_cores()))
    os.environ.setdefault("PJRT_NPROC", str(max(1, int(share + 1e-6))))


def gpus_are_shared(world: World) -> bool:
    """Whether any two ranks use one GPU, even through different MIG slices. NCCL refuses that."""
    if world.size == 1:
        return False
    users = count_users(world, sorted({gpu.bus for gpu in own_gpus(world)}))
    return any(world.allgather(max(users, default=1) > 1))


def own_gpus(world: World) -> list[Gpu]:
    """The GPUs that `bind` gives this rank."""
    slices = named_slices()
    position, ranks = _position_among_sharers(world, slices)
    if len(slices) > 1 and ranks > 1:
        os.environ["CUDA_VISIBLE_DEVICES"] = slices[position % len(slices)]
    gpus = usable_gpus()
    position, ranks = _position_among_sharers(world, sorted(gpu.uuid for gpu in gpus))
    if not gpus:
        return []
    by_bus = sorted(gpus, key=lambda gpu: (gpu.bus, gpu.uuid))  # keeps neighbours together
    mine = {by_bus[index] for index in share_of_gpus(len(gpus), position, ranks)}
    return [gpu for gpu in gpus if gpu in mine]


def usable_gpus() -> list[Gpu]:
    """The GPUs that JAX would claim if this rank were alone."""
    try:
        return visible_gpus() if gpus_are_allowed() else []
    except NoGpu:
        return []


def share_of_gpus(gpus: int, position: int, ranks: int) -> list[int]:
    """The indices of the GPUs for one of `ranks` ranks. They share only if GPUs are too few."""
    each = gpus // ranks
    return list(range(position * each, (position + 1) * each)) if each else [position % gpus]


def _position_among_sharers(world: World, resources: object) -> tuple[int, int]:
    """This rank's index among the host's ranks that see the same resources, and their number."""
    everyone = world.allgather((socket.gethostname(), resources))
    mine = everyone[world.rank]
    return everyone[: world.rank].count(mine), everyone.count(mine)


def count_users(world: World, resources: Sequence[T]) -> list[int]:
    """For each of this rank's resources, how many ranks of its host have it."""
    here = socket.gethostname()
    everyone = world.allgather((here, resources))
    users = Counter(item for host, theirs in everyone if host == here for item in theirs)
    return [users[item] for item in resources]


def physical_memory() -> int:
    """The host's memory in bytes."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def memory_limits(root: Path = Path("/")) -> Iterator[int]:
    """Yield the limits in bytes of this process's cgroup and its parents, in cgroups v1 or v2."""
    try:
        groups = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, name in (line.split(":", 2) for line in groups):
        if controllers in ("", "memory"):
            group = Path(name.lstrip("/"))
            file = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (group, *group.parents):
                with suppress(OSError, ValueError):  # an unlimited group holds "max"
                    yield int((root / "sys/fs/cgroup" / controllers / folder / file).read_text())
