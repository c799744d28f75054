"""The GPUs as nvidia-smi shows them, whether or not this process may use them."""

import re
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from frnn.hardware.gpus import Gpu
from frnn.primitives.formatting import listed
from frnn.tools.doctor.host import Finding

_QUERY = "index,uuid,pci.bus_id,driver_version,compute_mode,memory.total,memory.used,name"
_PATIENCE = 30  # seconds; without persistence mode the driver takes a few to wake


@dataclass(frozen=True)
class Wiring:
    links: dict[int, str] = field(default_factory=dict)
    """To each other card, in nvidia-smi's words: NV18 is 18 NVLinks, and the rest are PCIe."""
    cores: list[int] = field(default_factory=list)
    """Those nearest to the card."""
    numa: str | None = None


@dataclass(frozen=True)
class Card:
    index: int
    """nvidia-smi's, which need not be CUDA's."""
    name: str
    uuid: str
    bus: str
    driver: str
    exclusive: bool
    """Whether it admits one process at a time."""
    memory: int | None
    """In bytes, as is what other processes hold."""
    memory_used: int | None
    wiring: Wiring

    def holds(self, gpu: Gpu) -> bool:
        # A MIG slice has a UUID of its own, and nvidia-smi pads the address with more zeros.
        return gpu.uuid == self.uuid or gpu.bus.lower().lstrip("0") == self.bus.lower().lstrip("0")


def read_cards() -> list[Card]:
    """Empty where nvidia-smi is missing or fails."""
    listing = _ask(f"--query-gpu={_QUERY}", "--format=csv,noheader,nounits")
    rows = [line.split(", ", _QUERY.count(",")) for line in listing.splitlines()]
    rows = [row for row in rows if len(row) == len(_QUERY.split(",")) and row[0].isdigit()]
    wiring = parse_topology(_ask("topo", "-m")) if rows else {}
    return [
        Card(
            int(index),
            name,
            uuid,
            bus,
            driver,
            mode == "Exclusive_Process",
            _bytes(total),
            _bytes(used),
            wiring.get(int(index), Wiring()),
        )
        for index, uuid, bus, driver, mode, total, used, name in rows
    ]


def parse_topology(text: str) -> dict[int, Wiring]:
    """Read `nvidia-smi topo -m`, whose header is underlined even in a pipe.

    Network cards add columns, old drivers lack the last ones, and empty cells pad the rest.
    """
    lines = re.sub(r"\x1b\[[\d;]*m", "", text).splitlines()
    table = [[cell.strip() for cell in line.split("\t") if cell.strip()] for line in lines]
    header, *rows = [row for row in table if row and _index(row[0]) is not None] or [[]]
    wiring = {}
    for name, *row in rows:
        cells = dict(zip(header, row, strict=False))
        links = {
            other: link
            for column, link in cells.items()
            if (other := _index(column)) is not None and link != "X"
        }
        numa = cells.get("NUMA Affinity", "N/A")
        cores = _parse_ranges(cells.get("CPU Affinity", ""))
        wiring[int(name[3:])] = Wiring(links, cores, None if numa == "N/A" else numa)
    return wiring


def card_findings(cards: Sequence[Card]) -> Iterator[Finding]:
    """Of the cards that the job would use."""
    # JAX starts by claiming three quarters of a card.
    busy = [card.index for card in cards if 4 * (card.memory_used or 0) > (card.memory or 0) > 0]
    if busy:
        yield Finding(
            "warning",
            "gpus",
            f"other processes hold over a quarter of the memory of GPU {listed(busy, 8)}",
            "choose idle GPUs with CUDA_VISIBLE_DEVICES, "
            "or set XLA_PYTHON_CLIENT_PREALLOCATE=false",
        )
    links = [a.wiring.links.get(b.index) for a in cards for b in cards if a.index < b.index]
    if slow := [link for link in links if link and not link.startswith("NV")]:
        crossing = sum(link in ("SYS", "SOC") for link in slow)
        yield Finding(
            "note",
            "topology",
            f"{len(slow)} of {len(links)} pairs of GPUs are joined by PCIe rather than NVLink"
            + f", {crossing} of them across NUMA nodes" * bool(crossing),
            "if synchronisation is slow, give a job GPUs that share NVLink or a NUMA node",
        )


def _ask(*arguments: str) -> str:
    """Whatever the status, since one card that has failed does not spoil the others' rows."""
    try:
        return subprocess.run(
            ["nvidia-smi", *arguments],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def _bytes(mebibytes: str) -> int | None:
    return int(mebibytes) * 2**20 if mebibytes.isdigit() else None


def _index(label: str) -> int | None:
    return int(label[3:]) if re.fullmatch(r"GPU\d+", label) else None


def _parse_ranges(text: str) -> list[int]:
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return [core for first, last in spans for core in range(int(first), int(last or first) + 1)]
