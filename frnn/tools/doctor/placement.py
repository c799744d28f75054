"""Which GPUs and cores each rank gets, and where ranks tread on each other."""

import os
import socket
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from frnn.hardware.binding import own_cores, own_gpus, usable_gpus
from frnn.hardware.gpus import Gpu
from frnn.hardware.world import World
from frnn.primitives.formatting import counted, listed
from frnn.tools.doctor.cards import Card
from frnn.tools.doctor.host import Finding

_BIND = "`srun --cpus-per-task=N`, Open MPI's `--map-by slot:PE=N` or MPICH's `-bind-to core:N`"


@dataclass(frozen=True)
class Placement:
    rank: int
    host: str
    cores: list[int]
    host_cores: int
    gpus: list[Gpu]
    visible_gpus: int


def place(world: World) -> Placement:
    """Collective: this rank's share, as training would give it."""
    gpus, cores = own_gpus(world), own_cores()
    host_cores = os.cpu_count() or len(cores)
    return Placement(world.rank, socket.gethostname(), cores, host_cores, gpus, len(usable_gpus()))


def host_findings(ranks: Sequence[Placement], cards: Sequence[Card]) -> Iterator[Finding]:
    """Of the ranks of one host. They name no rank, so that like hosts are reported together."""
    yield from _gpu_findings(ranks, cards)
    if len(ranks) > 1:
        yield from _core_findings(ranks)
    far = [
        card.index
        for rank in ranks
        for card in cards
        if any(map(card.holds, rank.gpus))
        and card.wiring.cores
        and set(card.wiring.cores).isdisjoint(rank.cores)
    ]
    if far:
        yield Finding(
            "warning",
            "binding",
            f"GPU {listed(sorted(set(far)), 8)} would be driven from another NUMA node's cores",
            "bind ranks near their GPUs, as `srun --gpu-bind=closest` does",
        )


def job_findings(ranks: Sequence[Placement]) -> Iterator[Finding]:
    fewest, most = (extreme(len(rank.gpus) for rank in ranks) for extreme in (min, max))
    if 0 < fewest < most:
        poorest = [rank.rank for rank in ranks if len(rank.gpus) == fewest]
        yield Finding(
            "warning",
            "binding",
            f"some ranks have {counted(most, 'GPU')}, but all must keep step with rank "
            f"{listed(poorest)}, with {fewest}",
            "ask for the same GPUs and the same number of ranks on every node",
        )


def _gpu_findings(ranks: Sequence[Placement], cards: Sequence[Card]) -> Iterator[Finding]:
    users = Counter(gpu for rank in ranks for gpu in {gpu.uuid for gpu in rank.gpus})
    shared = [gpu for rank in ranks for gpu in rank.gpus if users[gpu.uuid] > 1]
    remedy = "start one rank for each GPU"
    if any(card.exclusive and card.holds(gpu) for card in cards for gpu in shared):
        yield Finding("fault", "binding", "ranks share a GPU that admits one process only", remedy)
    elif shared:
        crowd = (
            f"{counted(len(shared), 'rank')} share {counted(len({g.uuid for g in shared}), 'GPU')}"
        )
        message = f"{crowd}: they take turns, and NCCL refuses to join them"
        yield Finding("warning", "binding", message, remedy)
    if (idle := max(rank.visible_gpus for rank in ranks) - len(users)) > 0:
        message = f"{counted(idle, 'GPU')} would stay idle"
        yield Finding("warning", "binding", message, remedy)


def _core_findings(ranks: Sequence[Placement]) -> Iterator[Finding]:
    users = Counter(core for rank in ranks for core in rank.cores)
    overlapping = sum(any(users[core] > 1 for core in rank.cores) for rank in ranks)
    starved = sum(sum(1 / users[core] for core in rank.cores) < 0.999 for rank in ranks)
    if starved:
        message = f"{starved} of {len(ranks)} ranks have less than a core each"
        yield Finding("warning", "binding", message, f"start fewer, or give each N cores: {_BIND}")
    elif overlapping:
        message = f"the cores of {overlapping} ranks overlap, so the system moves them about"
        yield Finding("note", "binding", message, f"give each N cores of its own: {_BIND}")
    elif max(len(rank.cores) for rank in ranks) <= 2 and 2 * len(users) <= ranks[0].host_cores:
        message = f"the ranks are bound to only {len(users)} of {ranks[0].host_cores} cores"
        yield Finding("note", "binding", message, f"if the rest are yours, use them: {_BIND}")
