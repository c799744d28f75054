"""Figures of several named predictors side by side. The first is drawn boldest."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from frnn.evaluate import style
from frnn.evaluate.alarms import AlarmSettings
from frnn.evaluate.areas import WARNINGS, auc_by_warning
from frnn.evaluate.curves import roc
from frnn.evaluate.plots import frame_roc
from frnn.primitives.shot import ScoredShot
from frnn.primitives.wording import shortened

Predictors = Mapping[str, Sequence[ScoredShot]]

_COLOURS = (style.BLUE, style.ORANGE, style.PURPLE, style.INK, style.RED, style.GREEN)


def comparison_figure(predictors: Predictors, alarm: AlarmSettings, strict: bool = False) -> Figure:
    """Each predictor's ROC curve against the field's goal; `strict` refuses early alarms."""
    ylabel = "Disruptions caught" if strict else "Disruptions warned of"
    rows = len(predictors) + 1
    figure, axes = style.panel("Clean shots with a false alarm", ylabel, 4.4, legend_rows=rows)
    for index, (name, shots) in enumerate(predictors.items()):
        curve = roc(shots, alarm)
        area = f"strict_auc {curve.strict_auc:.3f}" if strict else f"auc {curve.auc:.3f}"
        label = f"{_verbatim(name)} ({area})"
        axes.plot(curve.fpr, curve.strict_tpr if strict else curve.tpr, label=label, **_line(index))
    frame_roc(axes)
    style.add_legend(axes, columns=1)
    return figure


def warning_area_figure(predictors: Predictors, warnings: Sequence[float] = WARNINGS) -> Figure:
    """Each predictor's `auc` against the warning required, in positive seconds."""
    figure, axes = style.panel("Warning required (ms)", "auc", 4.4, legend_rows=len(predictors))
    times = [1000 * warning for warning in warnings]
    for index, (name, shots) in enumerate(predictors.items()):
        areas = [row["auc"] for row in auc_by_warning(shots, warnings)]
        axes.plot(times, areas, marker="o", markersize=4, label=_verbatim(name), **_line(index))
        if len(predictors) == 1:
            _write_values(axes, times, areas)
    axes.set(xscale="log", ylim=(-0.015, 1.015))
    axes.margins(x=0.08)
    axes.set_xticks(times, [f"{time:g}" for time in times])
    axes.minorticks_off()
    style.add_legend(axes, columns=1)
    return figure


def _write_values(axes: Axes, times: Sequence[float], areas: Sequence[float]) -> None:
    for time, area in zip(times, areas, strict=True):
        axes.annotate(
            f"{area:.2f}",
            xy=(time, area),
            xytext=(0, -14 if area > 0.95 else 7),  # the legend stands just above the axes
            textcoords="offset points",
            horizontalalignment="center",
            color=style.INK,
            size=style.SMALL_TEXT_SIZE,
        )


def _line(index: int) -> dict[str, Any]:
    looks = list(product(("-", "--", ":"), _COLOURS))
    dashes, colour = looks[index % len(looks)]
    weight = {"linewidth": 1.3} if index else {"linewidth": 2.2, "zorder": 3}
    return {"color": colour, "linestyle": dashes, **weight}


def _verbatim(name: str) -> str:
    """Matplotlib leaves out of a legend whatever begins with an underscore."""
    return " " * name.startswith("_") + shortened(name)
