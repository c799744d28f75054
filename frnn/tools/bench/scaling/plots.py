"""The results as one figure, with a row of two plots for each part that was run."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, PercentFormatter, StrMethodFormatter

from frnn.evaluate import style
from frnn.primitives.formatting import counted
from frnn.tools.bench.scaling.projection import epoch_time
from frnn.tools.bench.scaling.text import Result, interconnect, workload

_COLOURS = {
    "as configured": style.BLUE,
    "no warm-up": style.ORANGE,
    "no cap": style.PURPLE,
    "neither": style.RED,
}
_ROW_HEIGHT, _MOST_TICKS = 3.5, 8


def draw(result: Result) -> Figure:
    known = {
        "measured": (_epoch, _time_to_target),
        "projected": (_projection,),
        "convergence": (_steps, _curves),
    }
    parts = [plots for name, plots in known.items() if name in result]
    size = 2 * style.WIDTH, _ROW_HEIGHT * len(parts) + 0.3
    figure = style.NotebookFigure(figsize=size, layout="constrained")
    figure.suptitle(workload(result), color=style.INK, size=style.TEXT_SIZE + 1)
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


def _epoch(axes: Axes, result: Result) -> None:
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
    _counts(axes, ranks)
    _label(axes, f"{_measured(result)}: an epoch", "ranks", "seconds")


def _time_to_target(axes: Axes, result: Result) -> None:
    rows = result["measured"]["rows"]
    ranks, seconds = [row["ranks"] for row in rows], [row["seconds_to_target"] for row in rows]
    _reached(axes, ranks, seconds, style.BLUE, None)
    axes.set_ylim(0, 1.2 * max(filter(None, seconds), default=1))
    _counts(axes, ranks)
    _label(axes, f"{_measured(result)}: to auc {result['target']:g}", "ranks", "seconds")


def _projection(axes: Axes, result: Result) -> None:
    projected = result["projected"]
    workers = [row["workers"] for row in projected["rows"]]
    for key, colour, name in (
        ("efficiency", style.BLUE, "projected, with shots for every lane"),
        ("efficiency_on_these_shots", style.ORANGE, "projected, on these shots alone"),
    ):
        axes.plot(workers, [row[key] for row in projected["rows"]], "--", color=colour, label=name)
    if (most := max(projected["most_workers_with_a_shot_a_lane"], 1)) < workers[-1]:
        axes.axvspan(most, workers[-1], color=style.GRID, zorder=0, label="more lanes than shots")
    axes.set_ylim(0, 1.05)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _counts(axes, [*workers[:-2:2], workers[-1]])
    step = f"{1e3 * projected['step_s']:.3g} ms ({projected['step_origin']})"
    title = f"Projection, not a measurement\nfrom steps of {step}, at {interconnect(projected)}"
    _label(axes, title, "workers", "projected efficiency")


def _steps(axes: Axes, result: Result) -> None:
    rows = result["convergence"]["rows"]
    for place, (name, colour) in enumerate(_COLOURS.items()):
        if own := [row for row in rows if row["schedule"] == name]:
            workers = [row["workers"] * 1.06**place for row in own]  # so that none hides another
            _reached(axes, workers, [row["steps_to_target"] for row in own], colour, name)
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
    _counts(axes, counts)
    _label(axes, f"Emulated: to auc {result['target']:g}", "workers", "steps")


def _curves(axes: Axes, result: Result) -> None:
    rows = result["convergence"]["rows"]
    for row in rows:
        if row["workers"] == rows[-1]["workers"]:
            epochs, areas = ([look[key] for look in row["curve"]] for key in ("epochs", "auc"))
            axes.plot(epochs, areas, color=_COLOURS[row["schedule"]], label=row["schedule"])
    axes.axhline(result["target"], ls=":", color=style.MUTED)
    _label(axes, f"Emulated: {counted(rows[-1]['workers'], 'worker')}", "epochs", "validation auc")


def _reached(
    axes: Axes, x: Sequence[float], y: Sequence[float | None], colour: str, name: str | None
) -> None:
    """A count that never reached the target is a cross at the top, and not a gap."""
    axes.plot(x, np.array(y, float), "o-", color=colour, ms=5, lw=1, label=name)
    if missed := [at for at, value in zip(x, y, strict=True) if value is None]:
        top = axes.get_xaxis_transform()
        axes.plot(missed, [0.97] * len(missed), "x", color=colour, transform=top)
        if not axes.texts:
            note = "crosses: not reached"
            axes.text(0.02, 0.03, note, color=style.MUTED, transform=axes.transAxes)


def _measured(result: Result) -> str:
    return "Measured" + " on busy cores" * result["measured"]["disturbed"]


def _counts(axes: Axes, counts: Sequence[int]) -> None:
    axes.set_xscale("log", base=2)
    ticks = counts[:: -(-len(counts) // _MOST_TICKS)]
    axes.set_xticks(ticks, [f"{count:,}" for count in ticks])
    axes.xaxis.set_minor_locator(NullLocator())


def _label(axes: Axes, title: str, x: str, y: str) -> None:
    axes.set_title(title, loc="left", pad=24, color=style.INK, size=style.TEXT_SIZE, weight="bold")
    axes.set_xlabel(x, color=style.INK, size=style.TEXT_SIZE)
    axes.set_ylabel(y, color=style.INK, size=style.TEXT_SIZE)
