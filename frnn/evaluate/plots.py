"""Figures of a set of shots, of several predictors on the same shots, and of training."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter

from frnn.evaluate import style
from frnn.evaluate.alarms import AlarmSettings, outcomes
from frnn.evaluate.curves import GOAL_FPR, GOAL_TPR, auc_by_warning, roc, time_scale
from frnn.evaluate.intervals import Groups
from frnn.evaluate.metrics import calibration, operating_point
from frnn.primitives.formatting import milliseconds, percent, shortened
from frnn.primitives.shot import ScoredShot

History = Sequence[Mapping[str, float]]
Predictors = Mapping[str, Sequence[ScoredShot]]

_FPR_LABEL = "False-alarm rate (share of clean shots)"
_TPR_LABEL = "True-positive rate (share of disruptions)"
_COLOURS = (style.BLUE, style.ORANGE, style.PURPLE, style.INK, style.RED, style.GREEN)


def roc_figure(
    shots: Sequence[ScoredShot], threshold: float, alarm: AlarmSettings
) -> style.NotebookFigure:
    """Both ROC curves, the operating point with its 95% intervals, and the field's goal."""
    curve, metrics = roc(shots, alarm), operating_point(shots, threshold, alarm)
    figure, axes = style.panel(_FPR_LABEL, _TPR_LABEL, height=4.4)
    label = f"warned (auc {curve.auc:.3f})"
    axes.plot(curve.fpr, curve.tpr, color=style.BLUE, linewidth=2.2, label=label)
    label = f"caught (strict_auc {curve.strict_auc:.3f})"
    axes.plot(curve.fpr, curve.strict_tpr, color=style.ORANGE, linewidth=1.4, label=label)

    _mark_operating_point(axes, metrics)
    return figure


def mean_roc_figure(groups: Groups, metrics: Mapping[str, Any], alarm: AlarmSettings) -> Figure:
    """Each run's ROC curves faintly, and their means at each false-alarm rate.

    The area under a mean curve is the mean of the areas. `metrics` are those pooled over the runs.
    """
    curves, fpr = [roc(shots, alarm) for shots in groups], np.linspace(0, 1, 1001)
    figure, axes = style.panel(_FPR_LABEL, _TPR_LABEL, height=4.4)
    for rate, label, colour, width in (
        ("tpr", f"warned (auc {metrics['auc']:.3f})", style.BLUE, 2.2),
        ("strict_tpr", f"caught (strict_auc {metrics['strict_auc']:.3f})", style.ORANGE, 1.4),
    ):
        for curve in curves:
            axes.plot(curve.fpr, getattr(curve, rate), color=colour, linewidth=0.6, alpha=0.3)
        mean = np.mean([np.interp(fpr, one.fpr, getattr(one, rate)) for one in curves], axis=0)
        axes.plot(fpr, mean, color=colour, linewidth=width, label=label)
    _mark_operating_point(axes, metrics)
    return figure


def warning_figure(shots: Sequence[ScoredShot], threshold: float, alarm: AlarmSettings) -> Figure:
    """The share of all disruptions whose alarm came at least so far ahead."""
    disruptive = [r for r in outcomes(shots, threshold, alarm) if r.label.disruptive]
    ahead = np.sort([1000 * r.warning_time for r in disruptive if r.warning_time is not None])
    opens, closes = 1000 * alarm.min_warning, 1000 * alarm.max_warning
    shortest = min(time_scale(shot.time for shot in shots), (opens or closes) / 3)
    longest = 2 * ahead.max(initial=closes)
    times = np.concatenate([[shortest], ahead[ahead > shortest], [longest]])
    share = (len(ahead) - ahead.searchsorted(times)) / max(len(disruptive), 1)

    figure, axes = style.panel("Warning time (ms)", "Disruptions", height=4.4)
    label = "alarm at least this far ahead"
    axes.step(times, share, where="pre", color=style.BLUE, linewidth=2.2, label=label)
    label = f"warning window, {opens:g} ms to {closes:g} ms"
    axes.axvspan(max(opens, shortest), closes, color=style.PALE_GREEN, zorder=0, label=label)
    axes.set(xscale="log", xlim=(shortest, longest), ylim=(-0.015, 1.015))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    style.add_legend(axes, columns=1)
    return figure


def reliability_figure(shots: Sequence[ScoredShot], horizon: float) -> Figure:
    """How often a disruption followed within `horizon` seconds, against the probability given."""
    return calibration_figure(calibration(shots, horizon), horizon)


def calibration_figure(found: Mapping[str, Any], horizon: float) -> Figure:
    """Draw the `reliability_figure` from a `calibration` that has been computed already."""
    ylabel = f"Steps within {milliseconds(horizon)} of a disruption"
    figure, axes = style.panel("Predicted probability", ylabel, height=4.4)
    predicted = [row["predicted"] for row in found["reliability"]]
    observed = [row["observed"] for row in found["reliability"]]
    error = found["expected_calibration_error"]
    label = f"Brier score {found['brier']:.3f}, calibration error {error:.3f}"
    axes.plot(predicted, observed, "o-", markersize=4, color=style.BLUE, linewidth=2.2, label=label)
    _unit_square(axes)
    style.add_legend(axes)
    return figure


def comparison_figure(predictors: Predictors, alarm: AlarmSettings) -> Figure:
    """Each predictor's ROC curve, against the field's goal."""
    figure, axes = style.panel(_FPR_LABEL, _TPR_LABEL, 4.4, legend_rows=len(predictors) + 1)
    for index, (name, shots) in enumerate(predictors.items()):
        curve = roc(shots, alarm)
        label = f"{_legend_name(name)} (auc {curve.auc:.3f})"
        axes.plot(curve.fpr, curve.tpr, label=label, **_line_style(index))
    _mark_goal(axes)
    style.add_legend(axes, columns=1)
    return figure


def warning_area_figure(predictors: Predictors) -> Figure:
    """Each predictor's `auc` against the warning time that is required."""
    figure, axes = style.panel("Warning required (ms)", "auc", 4.4, legend_rows=len(predictors))
    for index, (name, shots) in enumerate(predictors.items()):
        rows = auc_by_warning(shots)
        times, areas = [1000 * row["min_warning"] for row in rows], [row["auc"] for row in rows]
        label = _legend_name(name)
        axes.plot(times, areas, marker="o", markersize=4, label=label, **_line_style(index))
        if len(predictors) == 1:
            for time, area in zip(times, areas, strict=True):
                shift = (0, -14 if area > 0.95 else 7)  # the legend stands just above the axes
                text = axes.annotate(f"{area:.2f}", (time, area), shift, textcoords="offset points")
                text.set(horizontalalignment="center", color=style.INK, size=style.SMALL_TEXT_SIZE)
    axes.set(xscale="log", ylim=(-0.015, 1.015))
    axes.margins(x=0.08)
    axes.set_xticks(times, [f"{time:g}" for time in times])
    axes.minorticks_off()
    style.add_legend(axes, columns=1)
    return figure


def loss_figure(history: History, best_epoch: int | None) -> Figure:
    curves = {"train_loss": "training", "validation_loss": "validation"}
    return _learning_figure(history, best_epoch, "Loss", curves)


def area_figure(history: History, best_epoch: int | None) -> Figure:
    curves = {"validation_auc": "auc", "validation_strict_auc": "strict_auc"}
    return _learning_figure(history, best_epoch, "Area on validation shots", curves)


def _learning_figure(
    history: History, best_epoch: int | None, ylabel: str, curves: Mapping[str, str]
) -> Figure:
    """Plot columns of the history by epoch. `curves` gives each column its label."""
    figure, axes = style.panel("Epoch", ylabel, height=3.0)
    epochs = [row["epoch"] for row in history]
    marker = "." if len(epochs) <= 40 else ""
    for (column, label), colour in zip(curves.items(), _COLOURS, strict=False):
        values = [row[column] for row in history]
        axes.plot(epochs, values, marker=marker, color=colour, label=label)
    if best_epoch is not None:
        label = f"kept: epoch {best_epoch}"
        axes.axvline(best_epoch, color=style.INK, linewidth=0.9, linestyle="--", label=label)
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5], integer=True, min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5]))
    axes.yaxis.set_major_formatter("{x:g}")
    style.add_legend(axes, columns=3)
    return figure


def _mark_operating_point(axes: Axes, metrics: Mapping[str, Any]) -> None:
    """Finish ROC axes with the rates at the threshold, their intervals, the goal and the legend."""
    fpr, tpr = metrics["fpr"], metrics["tpr"]
    axes.plot(metrics["fpr_interval"], [tpr, tpr], color=style.INK, linewidth=0.9)
    axes.plot([fpr, fpr], metrics["tpr_interval"], color=style.INK, linewidth=0.9)
    axes.plot(fpr, tpr, "o", color=style.INK, markeredgecolor="white", label="operating point")
    _mark_goal(axes)
    style.add_legend(axes)


def _mark_goal(axes: Axes) -> None:
    """Mark the field's goal and the line of chance on ROC axes."""
    label = f"goal: {percent(GOAL_TPR)} at {percent(GOAL_FPR)}"
    goal = Rectangle((0, GOAL_TPR), GOAL_FPR, 1 - GOAL_TPR, label=label)
    axes.add_patch(goal).set(facecolor=style.PALE_GREEN, edgecolor=style.GREEN)
    _unit_square(axes)


def _unit_square(axes: Axes) -> None:
    axes.plot([0, 1], [0, 1], color=style.RULE, linewidth=0.8, linestyle=":", zorder=1)
    axes.set(xlim=(-0.015, 1.015), ylim=(-0.015, 1.015))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _line_style(index: int) -> dict[str, Any]:
    """The first predictor's line is the boldest. Once the colours run out, lines are dashed."""
    styles = list(product(("-", "--", ":"), _COLOURS))
    dashes, colour = styles[index % len(styles)]
    weight = {"linewidth": 1.3} if index else {"linewidth": 2.2, "zorder": 3}
    return {"color": colour, "linestyle": dashes, **weight}


def _legend_name(name: str) -> str:
    """Matplotlib leaves out of a legend whatever begins with an underscore."""
    return f" {shortened(name)}" if name.startswith("_") else shortened(name)
