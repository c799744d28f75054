"""The figure of one shot: its score and alarm above its signals."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from frnn.evaluate import style
from frnn.evaluate.alarms import AlarmSettings, ShotOutcome, outcomes
from frnn.evaluate.rules import UNARMED
from frnn.primitives.formatting import shortened
from frnn.primitives.shot import ScoredShot, Shot, Signal

OUTLIER_JUMP = 10
"""A value in a trace's outer 5% is an outlier if it alone widens the scale this many times."""
MAX_ROWS = 16
"""The figure has this many rows for signals. A scalar takes one row, and a profile two."""

_TRACE_BINS = 240
_IMAGE_STEPS, _IMAGE_CHANNELS = 120, 32
_HELD_COLOUR, _HELD_ALPHA = "#8a93a0", 0.35
# Heights in inches. They are fixed, since a layout engine takes seconds over this many plots.
_LEGEND, _SCORE, _GAP, _TIME_AXIS = 0.65, 1.1, 0.21, 0.5
_SHORT_ROW, _TALL_ROW = 0.53, 0.85
# Titles are written verbatim, since a name with dollar signs is not a formula.
_TITLE_STYLE: dict[str, Any] = {"y": 1, "pad": 3, "parse_math": False, "usetex": False}


def shot_figure(
    shot: Shot, scored: ScoredShot, layout: Sequence[Signal], threshold: float, alarm: AlarmSettings
) -> Figure:
    """Score, threshold, alarm, warning window and disruption, over signals in physical units.

    Where the signals do not all fit, those are shown that moved most in the `max_warning` before
    the alarm, or before the peak score if there was no alarm.
    """
    (result,) = outcomes([scored], threshold, alarm)
    moment = scored.time[scored.score.argmax()] if result.alarm_time is None else result.alarm_time
    recent = slice(*shot.time.searchsorted([moment - alarm.max_warning, moment], side="right"))
    values = np.array(shot.values, np.float64, order="F")
    values[np.isinf(values)] = np.nan
    shown = list(replace(shot, values=values).by_signal(layout))
    rows = np.array([_rows(signal) for signal in layout], int)
    if not all_fit(layout):
        ranked = np.argsort([-_recent_change(own, recent) for _, own, _ in shown], kind="stable")
        chosen = np.sort(ranked[rows[ranked].cumsum() <= MAX_ROWS])
        shown, rows = [shown[index] for index in chosen], rows[chosen]

    row_height = np.interp(rows.sum(), [4, MAX_ROWS], [_TALL_ROW, _SHORT_ROW])
    figure, stack = _stack([_SCORE, *(rows * row_height - _GAP).tolist()])
    _draw_score(stack[0], scored, threshold)
    for axes, trace in zip(stack[1:], shown, strict=True):
        _draw_signal(axes, shot.time, *trace)
    start, end = scored.time[0], max(scored.time[-1], result.label.disruption or -np.inf)
    margin = 0.015 * (end - start) or alarm.max_warning
    for axes in stack:
        _mark_events(axes, result, alarm)
        axes.set_xlim(start - margin, end + margin)
    handles = stack[0].get_legend_handles_labels()[0]
    if any(held.any() for _, _, held in shown):
        handles.append(Patch(facecolor=_HELD_COLOUR, alpha=_HELD_ALPHA, label="held or missing"))
    figure.legend(
        handles=handles, loc="upper right", ncols=3, labelcolor=style.MUTED, **style.LEGEND_STYLE
    )
    return figure


def all_fit(signals: Sequence[Signal]) -> bool:
    return sum(map(_rows, signals)) <= MAX_ROWS


def _rows(signal: Signal) -> int:
    return 1 if signal.channels == 1 else 2


def _stack(heights: Sequence[float]) -> tuple[Figure, list[Axes]]:
    """Plots of the given heights in inches, top to bottom, over one time axis."""
    total = _LEGEND + sum(heights) + _GAP * (len(heights) - 1) + _TIME_AXIS
    figure = style.NotebookFigure(figsize=(style.WIDTH, total))
    top = total - _LEGEND
    for height in heights:
        axes = figure.add_axes((0.13, (top - height) / total, 0.85, height / total))
        style.tidy(axes)
        axes.xaxis.set_visible(False)
        axes.yaxis.set_major_formatter(lambda value, _: _number(value, digits=6))
        axes.tick_params(axis="y", labelsize=style.SMALL_TEXT_SIZE - 1, length=2, pad=2)
        top -= height + _GAP
    axes.xaxis.set_visible(True)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("Time (s)", color=style.INK, size=style.TEXT_SIZE)
    return figure, figure.axes


def _draw_score(axes: Axes, scored: ScoredShot, threshold: float) -> None:
    score = np.where(scored.score > UNARMED, scored.score, np.nan)
    steps = extreme_steps(score, _TRACE_BINS)
    time, score = scored.time[steps], score[steps]
    axes.plot(time, score, color=style.BLUE, linewidth=1.4)
    if np.isnan(score).any():
        foot = np.where(np.isnan(score), 0.02, np.nan)
        along = axes.get_xaxis_transform()
        axes.plot(time, foot, color=style.MUTED, linewidth=3, transform=along, label="not armed")
    axes.axhline(threshold, color=style.RED, linewidth=0.9, linestyle="--", label="threshold")
    axes.margins(y=0.1)
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5]))
    _caption(axes, "score")


def _draw_signal(
    axes: Axes, time: np.ndarray, signal: Signal, values: np.ndarray, held: np.ndarray
) -> None:
    name, unit = shortened(signal.name), " ".join(signal.unit.split())
    _caption(axes, f"{name} ({unit})" if unit else name)
    if np.isnan(values).all():
        axes.set_yticks([])
        _note(axes, "no data")
    elif signal.channels == 1:
        _draw_scalar(axes, time, values[:, 0])
    else:
        _draw_profile(axes, time, values)
    if held.any():
        starts = _bin_starts(len(held), _TRACE_BINS)
        share = np.add.reduceat(held, starts) / np.diff(starts, append=len(held))
        shade = to_rgba_array(_HELD_COLOUR, _HELD_ALPHA * share)[None]
        extent = (*_time_span(time), *axes.get_ylim())
        axes.imshow(shade, extent=extent, aspect="auto", interpolation="none", zorder=1)


def _draw_scalar(axes: Axes, time: np.ndarray, values: np.ndarray) -> None:
    low, high = plausible_range(values)
    margin = 0.1 * (high - low)
    steps = extreme_steps(values, _TRACE_BINS)
    time, values = time[steps], values[steps]
    drawn = values.clip(low - margin, high + margin)
    axes.plot(time, drawn, color=style.INK, linewidth=0.9)
    bottom, top = axes.set_ylim(low - margin, high + margin)
    # Only the outermost round values are marked, so that labels do not touch in a short plot.
    ticks = np.array(MaxNLocator(4, steps=[1, 2, 5], min_n_ticks=2).tick_values(bottom, top))
    inside = ticks[(ticks >= bottom) & (ticks <= top)]
    axes.set_yticks([*inside[:1], *inside[-1:]])
    outliers = (values < low) | (values > high)
    if outliers.any():
        axes.plot(time[outliers], drawn[outliers], "x", color=style.ORANGE, ms=4, clip_on=False)
        _note(axes, f"off scale, to {_number(max(values[outliers], key=abs))}")


def _draw_profile(axes: Axes, time: np.ndarray, values: np.ndarray) -> None:
    low, high = plausible_range(values)
    image = extreme_rows(extreme_rows(values, _IMAGE_STEPS).T, _IMAGE_CHANNELS)
    channels = values.shape[1]
    extent = (*_time_span(time), 0.5, channels + 0.5)
    drawn = axes.imshow(image.clip(low, high), extent=extent, origin="lower", aspect="auto")
    drawn.set(interpolation="none", cmap="magma", clim=(low, high))
    axes.set_yticks([1, channels], ["ch. 1", f"ch. {channels}"])
    _note(axes, f"dark {_number(low)}, light {_number(high)}")


def _mark_events(axes: Axes, result: ShotOutcome, alarm: AlarmSettings) -> None:
    if result.alarm_time is not None:
        axes.axvline(result.alarm_time, color=style.RED, linewidth=1.1, label="alarm")
    if (disruption := result.label.disruption) is not None:
        window = (disruption - alarm.max_warning, disruption - alarm.min_warning)
        axes.axvspan(*window, color=style.PALE_GREEN, zorder=-1, label="warning window")
        axes.axvline(disruption, color=style.INK, linewidth=1.1, linestyle=":", label="disruption")


def _caption(axes: Axes, text: str) -> None:
    axes.set_title(text, loc="left", color=style.INK, size=style.SMALL_TEXT_SIZE, **_TITLE_STYLE)


def _note(axes: Axes, text: str) -> None:
    size = style.SMALL_TEXT_SIZE - 1
    axes.set_title(text, loc="right", color=style.MUTED, size=size, **_TITLE_STYLE)


def extreme_steps(values: np.ndarray, bins: int) -> np.ndarray:
    """The time steps to draw: both ends, and the lowest and highest value in each bin."""
    if len(values) <= 2 * bins:
        return np.arange(len(values))
    width = -(-len(values) // bins)
    stretches = np.pad(values, (0, -len(values) % width), mode="edge").reshape(-1, width)
    gaps = np.isnan(stretches)
    starts = width * np.arange(len(stretches))
    lowest = starts + np.where(gaps, np.inf, stretches).argmin(axis=1)
    highest = starts + np.where(gaps, -np.inf, stretches).argmax(axis=1)
    return np.unique(np.concatenate([[0], lowest, highest, [len(values) - 1]]))


def extreme_rows(values: np.ndarray, bins: int) -> np.ndarray:
    """Shrink (rows, columns) to at most `bins` rows, keeping the most extreme value of each."""
    starts = _bin_starts(len(values), bins)
    lowest, highest = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
    known = ~np.isnan(values)
    total = np.add.reduceat(np.where(known, values, 0), starts)
    mean = total / np.maximum(np.add.reduceat(known, starts), 1)
    return np.where(highest - mean >= mean - lowest, highest, lowest)


def plausible_range(values: np.ndarray) -> tuple[float, float]:
    """The range of the values without outliers. It never has zero width; one value must be known.

    An outlier stands apart from the rest. A mode that grows a thousandfold in the last few
    per cent of a shot passes through the values between, and stays on scale.
    """
    known = np.sort(values[~np.isnan(values)])
    tail = len(known) // 20 + 1
    low = _last_before_jump(known[:tail][::-1], origin=known[-tail])
    high = _last_before_jump(known[-tail:], origin=known[tail - 1])
    margin = 0.0 if high > low else abs(low) / 10 or 1.0
    return low - margin, high + margin


def _recent_change(values: np.ndarray, recent: slice) -> float:
    """How far (steps, channels) moves over the `recent` steps, as a share of its whole range."""
    if np.isnan(values[recent]).all():
        return 0.0
    low, high = plausible_range(values)
    stretch = values[recent].clip(low, high)
    moved = np.fmax.reduce(stretch) - np.fmin.reduce(stretch)
    return float(np.nanmean(moved) / (high - low))


def _last_before_jump(outwards: np.ndarray, origin: float) -> float:
    reach = np.abs(outwards - origin)
    jumps = (reach[1:] > OUTLIER_JUMP * reach[:-1]) & (reach[:-1] > 0)
    return float(outwards[jumps.argmax() if jumps.any() else -1])


def _bin_starts(length: int, bins: int) -> np.ndarray:
    return np.linspace(0, length, min(length, bins), endpoint=False).astype(int)


def _time_span(time: np.ndarray) -> tuple[float, float]:
    """The times at which the first time step begins and the last one ends."""
    return time[0], time[-1] + (time[1] - time[0] if len(time) > 1 else 1e-3)


def _number(value: float, digits: int = 3) -> str:
    """Format a number briefly, as in 2500, 6e5 or 1.2e19."""
    if value == 0 or 1e-3 <= abs(value) < 1e4:
        return f"{float(f'{value:.{digits}g}') + 0.0:g}"
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}"
