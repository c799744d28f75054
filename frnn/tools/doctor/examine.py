"""The examination: every rank looks at its node, and the first gathers the report."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field

from frnn.hardware.binding import bind
from frnn.hardware.world import World, join_world
from frnn.primitives.errors import InputError
from frnn.primitives.formatting import listed, log_to_stderr
from frnn.tools.doctor import mpi as launchers
from frnn.tools.doctor.devices import Kernel, platform_findings, try_devices, try_kernel
from frnn.tools.doctor.host import SEVERITIES, Finding, Host, describe_host
from frnn.tools.doctor.mpi import Allreduce, measure_allreduce
from frnn.tools.doctor.placement import (
    Card,
    Placement,
    card_findings,
    host_findings,
    job_findings,
    place,
    read_cards,
)


@dataclass(frozen=True)
class Node:
    """As its first rank sees it."""

    name: str
    host: Host
    gpus: list[Card]
    devices: list[str]
    kernel: Kernel


@dataclass
class Mpi:
    library: str | None
    launchers: list[launchers.Launcher]
    in_use: str | None
    tried: str | None = None
    """The launcher through which a lone doctor started two ranks."""
    ranks: list[Placement] = field(default_factory=list)
    allreduce: Allreduce | None = None


@dataclass(frozen=True)
class Report:
    nodes: list[Node]
    mpi: Mpi
    findings: dict[Finding, list[str]]
    """The worst first, each with the nodes on which it was found, unless it is the whole job's."""

    @property
    def ok(self) -> bool:
        return all(finding.severity != "fault" for finding in self.findings)


def examine() -> Report | None:
    """Collective under a launcher, where only the first rank gets the report."""
    with ExitStack() as stack:
        try:
            world = stack.enter_context(join_world())
        except InputError as error:
            if not launchers.is_first_launched():
                return None
            return _examine(World(), _failure_to_join(error))
        stack.enter_context(log_to_stderr(quiet=not world.is_root))
        return _examine(world, None)


def _examine(world: World, failure: Finding | None) -> Report | None:
    found = platform_findings()
    bind(world)
    mine = place(world)
    ranks = world.allgather(mine)
    neighbours = [rank for rank in ranks if rank.host == mine.host]
    cards = read_cards() if mine.rank == neighbours[0].rank else []
    used = [c for c in cards if any(c.holds(gpu) for rank in neighbours for gpu in rank.gpus)]
    found += [*card_findings(used), *host_findings(neighbours, cards)]

    # Messages are timed before JAX has threads to disturb them.
    allreduce = measure_allreduce(world) if world.size > 1 else None
    of_job = [failure] if failure else list(job_findings(ranks))
    if world.is_root:
        mpi = Mpi(launchers.mpi_library(), launchers.find_launchers(), launchers.launcher_in_use())
        if allreduce:
            mpi.ranks, mpi.allreduce = ranks, allreduce
        elif not failure:
            of_job += _try_mpi(mpi)

    host = describe_host()
    devices, of_devices = try_devices(expect_gpu=bool(mine.gpus))
    kernel, of_kernel = try_kernel(devices)
    node = Node(mine.host, host, cards, [device.device_kind for device in devices], kernel)
    everyone = world.gather((node, [*found, *of_devices, *of_kernel, *host.findings()]))
    return _report(everyone, mpi, of_job) if world.is_root else None


def _try_mpi(mpi: Mpi) -> list[Finding]:
    """None of this stops one rank from training."""
    if mpi.library is None:
        return [Finding("note", "mpi", "no MPI loads, so only one rank can run", launchers.INSTALL)]
    if mpi.in_use not in (None, "srun"):  # launchers do not nest
        return [Finding("note", "mpi", "one rank has no allreduce to measure", "start two or more")]
    direct = [launcher for launcher in mpi.launchers if launcher.family != "Slurm"]
    if not direct:
        remedy = "try `srun -n 2 frnn doctor`" if mpi.launchers else launchers.INSTALL
        return [Finding("note", "mpi", "there is no mpirun on the PATH", remedy)]
    mpi.tried = direct[0].path
    try:
        mpi.ranks, mpi.allreduce = launchers.try_launcher(direct[0])
    except launchers.TrialFailed as error:
        return [launchers.failed_trial(mpi.library, direct, str(error))]
    return []


def _failure_to_join(error: InputError) -> Finding:
    if launchers.mpi_library() is None:
        message = "several ranks were launched, but no MPI loads"
        return Finding("fault", "mpi", message, launchers.INSTALL)
    remedy = launchers.MATCH
    if launchers.launcher_in_use() == "srun":
        remedy = "give srun --mpi=pmi2 for MPICH, or --mpi=pmix for Open MPI; see `srun --mpi=list`"
    return Finding("fault", "mpi", str(error).partition(". Use ")[0], remedy)


def _report(everyone: list[tuple[Node, list[Finding]]], mpi: Mpi, of_job: list[Finding]) -> Report:
    nodes: dict[str, Node] = {}
    places: dict[Finding, set[str]] = defaultdict(set)
    for node, findings in everyone:
        nodes.setdefault(node.name, node)
        for finding in findings:
            places[finding].add(node.name)
    for finding in (*of_job, *_unlike_nodes([node for node, _ in everyone])):
        places[finding] = set()
    ordered = sorted(places, key=lambda finding: SEVERITIES.index(finding.severity))
    return Report(list(nodes.values()), mpi, {each: sorted(places[each]) for each in ordered})


def _unlike_nodes(nodes: list[Node]) -> Iterator[Finding]:
    """Each is one rank's view."""
    on_cpu = [rank for rank, node in enumerate(nodes) if "cpu" in node.devices]
    if on_cpu and any(set(node.devices) - {"cpu"} for node in nodes):
        message = f"some ranks have an accelerator, but rank {listed(on_cpu)} would use the CPU"
        remedy = "give every rank a working GPU, or set training.device=cpu"
        yield Finding("fault", "devices", message, remedy)
    first, *others = nodes
    if odd := next((node for node in others if node.host.versions != first.host.versions), None):
        differing = sorted(
            {name for name, _ in first.host.versions.items() ^ odd.host.versions.items()}
        )
        message = f"{first.name} and {odd.name} have different versions of {', '.join(differing)}"
        yield Finding("warning", "versions", message, "use one environment on every node")
