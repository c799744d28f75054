"""The scaling benchmark's result, as text for the terminal and as a figure."""

import math
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, PercentFormatter, StrMethodFormatter

from frnn.evaluate import style
from frnn.primitives.formatting import aligned, counted, percent
from frnn.tools.bench.scaling.convergence import AS_CONFIGURED
from frnn.tools.bench.scaling.projection import epoch_time

Result = Mapping[str, Any]

_SHOWN_WORKERS = (1, 4, 16, 64, 256, 1024, 6000)
_WELL_FILLED = 0.8
_COLOURS = {
    "as configured": style.BLUE,
    "no warm-up": style.ORANGE,
    "no cap": style.PURPLE,
    "neither": style.RED,
}
_ROW_HEIGHT = 3.5
_MOST_TICKS = 8


def describe(result: Result) -> str:
    blocks = ["\n".join(lines(result)) for name, (lines, _) in _PARTS.items() if name in result]
    return "\n\n".join([_title(result), *blocks])


def _title(result: Result) -> str:
    noun = "simulated training shot" if result["simulated"] else "training shot"
    model = "{layers} x {width} {type}".format_map(result["model"])
    return f"{model} on {counted(result['training_shots'], noun)}, {result['sampler']} sampler"


def _describe_measured(result: Result) -> Iterator[str]:
    measured, rows = result["measured"], result["measured"]["rows"]
    device = "pinned core" if rows[0]["device"] == "cpu" else rows[0]["device"]
    yield _wrapped(
        f"Measured: each rank has one {device} and {counted(measured['batch'], 'batch row')} of "
        f"{result['length']} time steps; sync {result['sync']}, on up to "
        f"{counted(rows[-1]['hosts'], 'host')}"
    )
    yield from _table(
        {
            "ranks": f"{row['ranks']:,}",
            "epoch": f"{row['epoch_s']:.2f} s",
            "of which sync": f"{row['synchronisation_s']:.3f} s",
            "time steps/s": f"{row['throughput']:,.0f}",
            "speed-up": f"{row['speedup']:.2f}",
            f"to auc {result['target']:g}": (
                f"{row['seconds_to_target']:.1f} s, {counted(row['epochs_to_target'], 'epoch')}"
                if row["epochs_to_target"]
                else f"not reached: {row['best_auc']:.3f}"
            ),
        }
        for row in rows
    )
    if measured["disturbed"]:
        least = percent(min(row["share_of_core"] for row in rows))
        yield _wrapped(
            f"These times do not show scaling: a rank got only {least} of its core, "
            "since other work or a quota took the rest."
        )
    yield _wrapped(describe_fit(result["fit"]))


def describe_fit(fit: Result | None) -> str:
    if fit is None:
        return "No fit: one count of ranks cannot fix two parameters."
    law = "T(N) = (A + B log2 N) / N"
    if fit["worst_misfit"] is None:
        return (
            f"{law} with A = {fit['a_s']:.3g} s and B = {fit['b_s']:.3g} s. Two parameters pass "
            "through any two points, so this does not test the law; that takes more ranks."
        )
    return (
        f"{law} with A = {fit['a_s']:.3g} ± {fit['a_error_s']:.2g} s and B = {fit['b_s']:.3g} ± "
        f"{fit['b_error_s']:.2g} s. Its largest error over {fit['points']} points is "
        f"{percent(fit['worst_misfit'])}."
    )


def _describe_projected(result: Result) -> Iterator[str]:
    projected = result["projected"]
    yield _wrapped(
        f"Projection, not a measurement: sync {result['sync']}, updates of "
        f"{1e3 * projected['step_s']:.3g} ms ({projected['step_origin']}), messages of "
        f"{projected['message_bytes'] / 1e6:.3g} MB, and an assumed interconnect of "
        f"{_interconnect(projected)}"
    )
    yield from _table(
        {
            "workers": f"{row['workers']:,}",
            "projected update": f"{1e3 * row['step_s']:.3f} ms",
            "projected efficiency": percent(row["efficiency"]),
            "on these shots alone": percent(row["efficiency_on_these_shots"]),
        }
        for row in projected["rows"]
        if row["workers"] in _SHOWN_WORKERS
    )
    most, last = projected["most_workers"], projected["rows"][-1]["workers"]
    if most < last:
        yield _wrapped(
            f"The data runs out: with {counted(projected['batch'], 'batch row')} each, more than "
            f"{counted(most, 'worker')} would have {_too_many_rows(result)}. {last:,} workers "
            f"need at least {projected['shots_needed']:,} such shots."
        )
    yield "This is an upper bound: it assumes no late worker, no congestion and free copies."


def _too_many_rows(result: Result) -> str:
    return f"more rows than {'patches' if result['sampler'] == 'random' else 'shots'}"


def _interconnect(projected: Result) -> str:
    return f"{1e6 * projected['latency_s']:g} µs and {projected['bytes_per_s'] / 1e9:g} GB/s"


def _describe_convergence(result: Result) -> Iterator[str]:
    convergence, rows = result["convergence"], result["convergence"]["rows"]
    yield _wrapped(
        f"Emulated on one {rows[0]['device']}: workers that share gradients, with "
        f"{counted(convergence['batch'], 'batch row')} of {result['length']} time steps each, "
        f"to a validation auc of {result['target']:g} within {counted(result['epochs'], 'epoch')}"
    )
    yield from _table(
        {
            "workers": f"{row['workers']:,}",
            "schedule": row["schedule"],
            "rate": f"{row['learning_rate']:.3g}",
            "batch filled": f"{row['filled']:.0%}",
            "passes": f"{row['epochs_to_target']:.2f}" if row["steps_to_target"] else _failure(row),
            "updates": f"{row['steps_to_target']:,}" if row["steps_to_target"] else "-",
            "best auc": "-" if row["best_auc"] is None else f"{row['best_auc']:.3f}",
        }
        for row in rows
    )
    yield _wrapped(f"{_describe_saturation(convergence)} Each row is one seed.")
    if result["sampler"] != "random" and min(row["filled"] for row in rows) < _WELL_FILLED:
        yield "Partly empty batch rows make the effective batch smaller; more shots fill them."


def _failure(row: Result) -> str:
    return "diverged" if row["diverged"] else "not reached"


def _describe_saturation(convergence: Result) -> str:
    rows = [row for row in convergence["rows"] if row["schedule"] == AS_CONFIGURED]
    if not any(row["steps_to_target"] for row in rows):
        return "As configured, no count reached the target; lower it, or raise training.epochs."
    if rows[0]["workers"] == rows[-1]["workers"]:
        return "One count cannot show saturation."
    if workers := convergence["saturates_at"]:
        return (
            f"As configured, convergence saturates: from {workers:,} workers on, the target takes "
            "over twice the passes of the best count, or is not reached."
        )
    # Under training.updates, fewer workers are allowed fewer passes.
    best = min(row["epochs_to_target"] or math.inf for row in rows)
    if any(row["curve"][-1]["epochs"] < best for row in rows if not row["diverged"]):
        return (
            "As configured, saturation is unknown: some counts ran out of updates in fewer passes "
            "than the best count took. Raise training.epochs."
        )
    return (
        f"As configured, convergence has not saturated: {rows[-1]['workers']:,} workers take at "
        "most twice the passes of the best count."
    )


def _table(rows: Iterable[dict[str, str]]) -> Iterator[str]:
    first, *others = rows
    lines = [list(first), *(list(row.values()) for row in (first, *others))]
    return (f"  {line}" for line in aligned(lines))


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 100, break_on_hyphens=False)


def draw(result: Result) -> Figure:
    """Draw one row of plots for each part of the benchmark that was run."""
    parts = [plots for name, (_, plots) in _PARTS.items() if name in result]
    size = 2 * style.WIDTH, _ROW_HEIGHT * len(parts) + 0.3
    figure = style.NotebookFigure(figsize=size, layout="constrained")
    figure.suptitle(_title(result), color=style.INK, size=style.TEXT_SIZE + 1)
    grid = figure.add_gridspec(len(parts), 2)
    for row, plots in enumerate(parts):
        for column, plot in enumerate(plots):
            axes = figure.add_subplot(grid[row, column] if len(plots) > 1 else grid[row, :])
            style.tidy(axes)
            axes.grid(color=style.GRID)
            plot(axes, result)
            if axes.get_legend_handles_labels()[0]:
                style.add_legend(axes, columns=4)
    return figure


def _plot_epoch_time(axes: Axes, result: Result) -> None:
    rows, fit = result["measured"]["rows"], result["fit"]
    ranks = [row["ranks"] for row in rows]
    axes.plot(ranks, [row["epoch_s"] for row in rows], "o", color=style.BLUE, label="epoch")
    waits = [row["synchronisation_s"] for row in rows]
    axes.plot(ranks, waits, "s", color=style.ORANGE, label="synchronisation", clip_on=False)
    between = np.geomspace(1, ranks[-1])
    if fit:
        name = "untested fit" if fit["worst_misfit"] is None else "fit"
        axes.plot(between, epoch_time(fit, between), color=style.BLUE, lw=1, label=name)
        axes.plot(between, rows[0]["epoch_s"] / between, ":", color=style.MUTED, label="ideal")
    axes.set_ylim(bottom=0)
    _set_count_axis(axes, ranks)
    _set_labels(axes, f"{_measured_title(result)}: an epoch", "ranks", "seconds")


def _plot_time_to_target(axes: Axes, result: Result) -> None:
    rows = result["measured"]["rows"]
    ranks, seconds = [row["ranks"] for row in rows], [row["seconds_to_target"] for row in rows]
    _plot_reached(axes, ranks, seconds, style.BLUE, None)
    axes.set_ylim(0, 1.2 * max(filter(None, seconds), default=1))
    _set_count_axis(axes, ranks)
    _set_labels(axes, f"{_measured_title(result)}: to auc {result['target']:g}", "ranks", "seconds")


def _plot_projection(axes: Axes, result: Result) -> None:
    projected = result["projected"]
    workers = [row["workers"] for row in projected["rows"]]
    for key, colour, name in (
        ("efficiency", style.BLUE, "projected, with data for every batch row"),
        ("efficiency_on_these_shots", style.ORANGE, "projected, on these shots alone"),
    ):
        axes.plot(workers, [row[key] for row in projected["rows"]], "--", color=colour, label=name)
    if (most := max(projected["most_workers"], 1)) < workers[-1]:
        axes.axvspan(most, workers[-1], color=style.GRID, zorder=0, label=_too_many_rows(result))
    axes.set_ylim(0, 1.05)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _set_count_axis(axes, [*workers[:-2:2], workers[-1]])
    step = f"{1e3 * projected['step_s']:.3g} ms ({projected['step_origin']})"
    basis = f"from updates of {step}, at {_interconnect(projected)}"
    _set_labels(axes, f"Projection, not a measurement\n{basis}", "workers", "projected efficiency")


def _plot_updates_to_target(axes: Axes, result: Result) -> None:
    rows = result["convergence"]["rows"]
    for place, (name, colour) in enumerate(_COLOURS.items()):
        if own := [row for row in rows if row["schedule"] == name]:
            workers = [row["workers"] * 1.06**place for row in own]  # so that none hides another
            _plot_reached(axes, workers, [row["steps_to_target"] for row in own], colour, name)
    counts = sorted({row["workers"] for row in rows})
    if first := rows[0]["steps_to_target"]:
        ideal = first * counts[0] / np.array(counts)
        axes.plot(counts, ideal, ":", color=style.MUTED)
        axes.annotate("ideal ", (counts[-1], ideal[-1]), ha="right", va="top", color=style.MUTED)
    if any(row["steps_to_target"] for row in rows):
        axes.set_yscale("log")
        axes.margins(y=0.15)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    _set_count_axis(axes, counts)
    _set_labels(axes, f"Emulated: to auc {result['target']:g}", "workers", "updates")


def _plot_learning_curves(axes: Axes, result: Result) -> None:
    rows = result["convergence"]["rows"]
    most = rows[-1]["workers"]
    for row in rows:
        if row["workers"] == most:
            epochs = [point["epochs"] for point in row["curve"]]
            areas = [point["auc"] for point in row["curve"]]
            axes.plot(epochs, areas, color=_COLOURS[row["schedule"]], label=row["schedule"])
    axes.axhline(result["target"], ls=":", color=style.MUTED)
    _set_labels(
        axes, f"Emulated: {counted(most, 'worker')}", "passes over the shots", "validation auc"
    )


def _plot_reached(
    axes: Axes, x: Sequence[float], y: Sequence[float | None], colour: str, name: str | None
) -> None:
    """Plot `y`, with a cross at the top for each count that never reached the target."""
    axes.plot(x, np.array(y, float), "o-", color=colour, ms=5, lw=1, label=name)
    if missed := [at for at, value in zip(x, y, strict=True) if value is None]:
        top = axes.get_xaxis_transform()
        axes.plot(missed, [0.97] * len(missed), "x", color=colour, transform=top)
        if not axes.texts:
            note = "crosses: not reached"
            axes.text(0.02, 0.03, note, color=style.MUTED, transform=axes.transAxes)


def _measured_title(result: Result) -> str:
    return "Measured on busy cores" if result["measured"]["disturbed"] else "Measured"


def _set_count_axis(axes: Axes, counts: Sequence[int]) -> None:
    axes.set_xscale("log", base=2)
    ticks = counts[:: math.ceil(len(counts) / _MOST_TICKS)]
    axes.set_xticks(ticks, [f"{count:,}" for count in ticks])
    axes.xaxis.set_minor_locator(NullLocator())


def _set_labels(axes: Axes, title: str, x: str, y: str) -> None:
    axes.set_title(title, loc="left", pad=24, color=style.INK, size=style.TEXT_SIZE, weight="bold")
    axes.set_xlabel(x, color=style.INK, size=style.TEXT_SIZE)
    axes.set_ylabel(y, color=style.INK, size=style.TEXT_SIZE)


_PARTS = {
    "measured": (_describe_measured, [_plot_epoch_time, _plot_time_to_target]),
    "projected": (_describe_projected, [_plot_projection]),
    "convergence": (_describe_convergence, [_plot_updates_to_target, _plot_learning_curves]),
}
