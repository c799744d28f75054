"""Runs the doctor's checks. Every rank examines its own node, and rank 0 gathers the report."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

from frnn.hardware.binding import bind
from frnn.hardware.world import World, join_world
from frnn.primitives.errors import InputError
from frnn.primitives.formatting import listed, log_to_stderr
from frnn.tools.doctor import SEVERITIES, Finding
from frnn.tools.doctor.mpi import (
    Mpi,
    failure_to_join,
    find_launchers,
    is_first_launched,
    launcher_in_use,
    measure_allreduce,
    mpi_library,
    try_mpi,
)
from frnn.tools.doctor.node import (
    Host,
    Kernel,
    describe_host,
    platform_findings,
    try_devices,
    try_kernel,
)
from frnn.tools.doctor.placement import (
    Card,
    card_findings,
    host_findings,
    job_findings,
    place,
    read_cards,
)


@dataclass(frozen=True)
class Node:
    """A node, as its first rank sees it."""

    name: str
    host: Host
    gpus: list[Card]
    devices: list[str]
    kernel: Kernel


@dataclass(frozen=True)
class Report:
    nodes: list[Node]
    mpi: Mpi
    findings: dict[Finding, list[str]]
    """The findings, worst first, each with its nodes. One about the whole job has no nodes."""

    @property
    def ok(self) -> bool:
        return all(finding.severity != "fault" for finding in self.findings)


def examine() -> Report | None:
    """Examine this node. Under a launcher all ranks call this, and only rank 0 gets a report."""
    with ExitStack() as stack:
        try:
            world = stack.enter_context(join_world())
        except InputError as error:
            if not is_first_launched():
                return None
            return _examine(World(), failure_to_join(error))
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

    # The allreduce is timed before JAX starts threads that would disturb it.
    allreduce = measure_allreduce(world) if world.size > 1 else None
    job_wide = [failure] if failure else list(job_findings(ranks))
    if world.is_root:
        mpi = Mpi(mpi_library(), find_launchers(), launcher_in_use())
        if allreduce:
            mpi.ranks, mpi.allreduce = ranks, allreduce
        elif not failure:
            job_wide += try_mpi(mpi)

    host = describe_host()
    devices, device_findings = try_devices(expect_gpu=bool(mine.gpus))
    kernel, kernel_findings = try_kernel(devices)
    node = Node(mine.host, host, cards, [device.device_kind for device in devices], kernel)
    everyone = world.gather((node, [*found, *device_findings, *kernel_findings, *host.findings()]))
    return _report(everyone, mpi, job_wide) if world.is_root else None


def _report(
    everyone: list[tuple[Node, list[Finding]]], mpi: Mpi, job_wide: list[Finding]
) -> Report:
    nodes: dict[str, Node] = {}
    node_names: dict[Finding, set[str]] = defaultdict(set)
    for node, findings in everyone:
        nodes.setdefault(node.name, node)
        for finding in findings:
            node_names[finding].add(node.name)
    for finding in (*job_wide, *_node_differences([node for node, _ in everyone])):
        node_names[finding] = set()
    ordered = sorted(node_names, key=lambda finding: SEVERITIES.index(finding.severity))
    return Report(list(nodes.values()), mpi, {each: sorted(node_names[each]) for each in ordered})


def _node_differences(nodes: list[Node]) -> Iterator[Finding]:
    """Compare the ranks' devices and versions. `nodes` holds one entry for each rank."""
    on_cpu = [rank for rank, node in enumerate(nodes) if "cpu" in node.devices]
    if on_cpu and any(set(node.devices) - {"cpu"} for node in nodes):
        message = f"some ranks have an accelerator, but rank {listed(on_cpu)} would use the CPU"
        remedy = "give every rank a working GPU, or set training.device=cpu"
        yield Finding("fault", "devices", message, remedy)
    first, *others = nodes
    for other in others:
        if differences := first.host.versions.items() ^ other.host.versions.items():
            packages = ", ".join(sorted({name for name, _ in differences}))
            message = f"{first.name} and {other.name} have different versions of {packages}"
            yield Finding("warning", "versions", message, "use one environment on every node")
            break
