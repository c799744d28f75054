"""The report for people and for programs."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import groupby
from typing import Any

from frnn.primitives.formatting import counted, listed
from frnn.tools.doctor.examine import Mpi, Node, Report
from frnn.tools.doctor.placement import Card, Placement

_MOST_RANKS = 16
_MARGIN = 11


def as_json(report: Report) -> dict[str, Any]:
    return {
        "ok": report.ok,
        "nodes": [asdict(node) for node in report.nodes],
        "mpi": asdict(report.mpi),
        "findings": [asdict(each) | {"nodes": on} for each, on in report.findings.items()],
    }


def as_text(report: Report) -> str:
    """The first node stands for the rest. The findings come last, where they stay in sight."""
    cards = {node.name: node.gpus for node in report.nodes}
    rows = [*_node(report.nodes[0], len(report.nodes) - 1), *_mpi(report.mpi, cards)]
    lines = []
    for label, group in groupby(rows, key=lambda row: row[0]):
        for index, (_, text) in enumerate(group):
            lines.append(_wrapped(("" if index else label).ljust(_MARGIN), text, _MARGIN))
    for finding, nodes in report.findings.items():
        where = f" on {listed(nodes)}" if nodes and len(report.nodes) > 1 else ""
        lines += ["", _wrapped(f"{finding.severity} ({finding.topic}){where}: ", finding.message)]
        lines.append(_wrapped("  remedy: ", finding.remedy))
    counts = Counter(finding.severity for finding in report.findings)
    found = f"{counted(counts['fault'], 'fault')}, {counted(counts['warning'], 'warning')}"
    return "\n".join([*lines, "", f"found: {found}"])


def ranges(numbers: Iterable[int]) -> str:
    """As taskset and Slurm write them: 0-3,8."""
    runs = groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)


def _node(node: Node, others: int) -> Iterator[tuple[str, str]]:
    host, kernel = node.host, node.kernel
    yield "node", node.name + f", and {counted(others, 'other')}" * bool(others)
    yield "versions", ", ".join(f"{name} {version}" for name, version in host.versions.items())
    usable = f", of which this process may use {host.usable_cores}"
    yield "cores", f"{host.cores}" + usable * (host.usable_cores < host.cores)
    limit = f", limited to {_gibibytes(host.memory_limit)}" if host.memory_limit else ""
    yield "memory", _gibibytes(host.memory) + limit
    kinds = ", ".join(f"{count} x {kind}" for kind, count in Counter(node.devices).items())
    yield "devices", kinds or "none"
    for card in node.gpus:
        yield "gpus", _card(card)
    if node.gpus:
        yield "driver", node.gpus[0].driver
    for card in node.gpus:
        if card.wiring.links:
            yield "links", f"GPU {card.index}: {_links(card.wiring.links)}"
    outcome = "fused: it builds and launches" if kernel.fused else f"scan, as {kernel.reason}"
    yield "kernel", outcome
    yield "nvcc", kernel.nvcc or "not found"
    yield "cache", f"{host.cache}, {'not writable' if host.cache_obstacle else 'writable'}"


def _card(card: Card) -> str:
    parts = [f"GPU {card.index}: {card.name}"]
    parts += [_gibibytes(card.memory)] if card.memory else []
    parts += [f"NUMA node {card.wiring.numa}"] if card.wiring.numa else []
    parts += [f"cores {ranges(card.wiring.cores)}"] if card.wiring.cores else []
    return ", ".join(parts)


def _links(links: dict[int, str]) -> str:
    parts = []
    for kind in dict.fromkeys(links.values()):
        name = f"NVLink x{kind[2:]}" if kind.startswith("NV") else f"PCIe ({kind})"
        parts.append(f"{name} to {ranges(other for other in links if links[other] == kind)}")
    return "; ".join(parts)


def _mpi(mpi: Mpi, cards: dict[str, list[Card]]) -> Iterator[tuple[str, str]]:
    yield "mpi", (mpi.library or "none") + f", started by {mpi.in_use}" * bool(mpi.in_use)
    for launcher in mpi.launchers:
        outcome = ", started two ranks" if mpi.allreduce else ", failed to start two ranks"
        family = launcher.family or "unknown kind"
        yield "launchers", f"{launcher.path} ({family})" + outcome * (launcher.path == mpi.tried)
    for rank in mpi.ranks[:_MOST_RANKS]:
        yield "ranks", _rank(rank, cards.get(rank.host, []))
    if len(mpi.ranks) > _MOST_RANKS:
        yield "ranks", f"and {len(mpi.ranks) - _MOST_RANKS:,} more, which --json lists"
    if measured := mpi.allreduce:
        yield (
            "allreduce",
            f"{measured.ranks:,} ranks: latency {1e6 * measured.latency:,.1f} us; "
            f"{measured.message_bytes / 2**20:g} MiB in {1e3 * measured.seconds:,.2f} ms, "
            f"{measured.bandwidth / 1e9:.3g} GB/s",
        )


def _rank(rank: Placement, cards: list[Card]) -> str:
    """GPUs go by nvidia-smi's numbers, since CUDA's may be 0 on every rank."""
    gpus = [next((str(c.index) for c in cards if c.holds(gpu)), gpu.bus) for gpu in rank.gpus]
    on = f", GPU {','.join(gpus)}" if gpus else ""
    return f"{rank.rank}: {rank.host}, cores {ranges(rank.cores)}{on}"


def _gibibytes(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"


def _wrapped(start: str, text: str, indent: int = 2) -> str:
    return textwrap.fill(
        text,
        100,
        initial_indent=start,
        subsequent_indent=" " * indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
