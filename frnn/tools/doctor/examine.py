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
from frnn.tools.doctor.mpi import Mpi, examine_mpi, is_first_launched, measure_allreduce
from frnn.tools.doctor.node import Node, examine_node, platform_findings
from frnn.tools.doctor.placement import examine_gpus, job_findings, place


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
            return _examine(World(), error)
        stack.enter_context(log_to_stderr(quiet=not world.is_root))
        return _examine(world, None)


def _examine(world: World, join_error: InputError | None) -> Report | None:
    findings = platform_findings()
    bind(world)
    ranks = world.allgather(place(world))
    cards, gpu_findings = examine_gpus(ranks[world.rank], ranks)

    # MPI is timed before JAX starts threads that would disturb it.
    allreduce = measure_allreduce(world) if world.size > 1 else None
    if world.is_root:
        mpi, mpi_findings = examine_mpi(ranks, allreduce, join_error)

    node, node_findings = examine_node(ranks[world.rank], cards)
    everyone = world.gather((node, findings + gpu_findings + node_findings))
    return _report(everyone, mpi, [*job_findings(ranks), *mpi_findings]) if world.is_root else None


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
