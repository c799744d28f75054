"""Times the training step for the table of network shapes that the manual publishes."""

from dataclasses import fields, replace
from typing import Any

import jax
from matplotlib.figure import Figure

from frnn.evaluate import style
from frnn.models.kernels import CELLS
from frnn.primitives.errors import InputError
from frnn.tools.bench.step import Case, bench_steps

_CUDNN = "pytorch_cudnn_fp16_graph"

_FOR_EACH_CELL = (
    Case(),
    Case(batch=1024),
    Case(layers=1, width=64),
    Case(layers=4, width=64, precision="bf16"),
    Case(width=128, precision="bf16"),
    Case(layers=1, width=256, precision="bf16"),
    Case(layers=4, width=256),
    Case(loop="scan"),
)
CASES = (
    *(replace(case, type=cell) for cell in CELLS for case in _FOR_EACH_CELL),
    Case(profiles=True),
    Case(precision="fp32"),
    Case(layers=4, width=256, loop="scan"),
    Case(width=512),
    Case(layers=4, width=1600),
)


def bench_grid() -> dict[str, Any]:
    """Time every case. Each row is a result of `bench_step`, with the `options` that repeat it."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        raise InputError("the grid would take hours on a CPU; time one shape with frnn bench step")
    results = bench_steps(CASES, with_flax=[Case()])
    rows = [{"options": options(case), **row} for case, row in zip(CASES, results, strict=True)]
    return {"device": device.device_kind, "rows": rows}


def options(case: Case) -> str:
    """Return the options of `frnn bench step` in which `case` differs from the defaults."""
    return " ".join(
        f"--{field.name}" if value is True else f"--{field.name} {value}"
        for field in fields(case)
        if (value := getattr(case, field.name)) != field.default
    )


def describe(grid: dict[str, Any]) -> str:
    names = [row["options"] or "defaults" for row in grid["rows"]]
    width = max(map(len, names))
    lines = [
        f"Milliseconds per update on {grid['device']}; cuDNN is PyTorch in fp16 with a CUDA graph",
        f"{'':{width}}  loop     frnn   cuDNN speed-up arithmetic latency  parameters     MB",
    ]
    for name, row in zip(names, grid["rows"], strict=True):
        peer, floors = row["peers"].get(_CUDNN), row["floors"]
        comparison = f"{peer:7.3f} {peer / row['ms']:8.2f}" if peer else f"{'-':>7} {'-':>8}"
        lines.append(
            f"{name:{width}}  {row['loop']:5} {row['ms']:7.3f} {comparison}"
            f" {floors['arithmetic']:10.3f} {floors['latency']:7.3f}"
            f" {row['parameters']:11,} {row['peak_mb']:6,.0f}"
        )
    return "\n".join(lines)


def draw(grid: dict[str, Any]) -> Figure:
    """Plot each shape's time with cuDNN's, and with the larger of its two lower bounds."""
    rows = grid["rows"]
    figure, axes = style.panel("Milliseconds per update", "", 1.2 + 0.22 * len(rows))
    place = axes.get_position()
    axes.set_position((0.47, place.y0, 0.5, place.height))
    series = (
        ("floor", "|", style.MUTED, [max(row["floors"].values()) for row in rows]),
        ("frnn", "o", style.BLUE, [row["ms"] for row in rows]),
        ("cuDNN", "x", style.ORANGE, [row["peers"].get(_CUDNN, float("nan")) for row in rows]),
    )
    for label, marker, colour, times in series:
        axes.plot(times, range(len(rows)), marker, color=colour, label=label)
    axes.set_yticks(range(len(rows)), map(_label, rows))
    axes.set(xscale="log", ylim=(len(rows) - 0.5, -0.5))
    axes.xaxis.set_major_formatter("{x:g}")
    style.add_legend(axes, columns=3)
    return figure


def _label(row: dict[str, Any]) -> str:
    words = [f"{row['layers']} x {row['width']} {row['type'].upper()}"]
    if row["batch"] != Case.batch:
        words.append(f"batch {row['batch']}")
    if row["profiles"]:
        words.append("profiles")
    if row["precision"] != "fp16":
        words.append(row["precision"])
    if row["loop"] == "scan":
        words.append("scan")
    return ", ".join(words)
