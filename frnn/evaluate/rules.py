"""Alarm rules, as causal transforms of the score.

Whatever the threshold, the first effective score strictly above it is the step at which the rule
sounds. Curves, tuning and stored scores therefore need to know nothing of the rule.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from frnn.evaluate.alarms import TIME_TOLERANCE, UNARMED, AlarmSettings
from frnn.primitives.errors import InputError, suggest
from frnn.primitives.formatting import milliseconds
from frnn.primitives.shot import Shot, Signal


def apply_rule(
    score: np.ndarray, shot: Shot, layout: Sequence[Signal], dt: float, alarm: AlarmSettings
) -> np.ndarray:
    """(steps,) float32: the effective score, from the predictor's own over the whole shot.

    With s the score, UNARMED before the shot and wherever the alarm is not armed, and n the
    persistence in steps, it is min(s[t-n], min(s[t-n+1], ..., s[t]) + hysteresis) in float32:
    the score passed the threshold n steps ago, and has stayed above the lower one since.
    """
    score = np.where(armed(shot, layout, alarm), np.asarray(score, np.float32), np.float32(UNARMED))
    steps = min(persistence_steps(alarm, dt), len(score))
    if not steps:
        return score
    recent = sliding_window_view(np.pad(score, (steps, 0), constant_values=UNARMED), steps + 1)
    return np.minimum(recent[:, 0], recent[:, 1:].min(axis=1) + np.float32(alarm.hysteresis))


def armed(shot: Shot, layout: Sequence[Signal], alarm: AlarmSettings) -> np.ndarray:
    """(steps,) bool. An arming signal that has no value yet does not arm."""
    ready = np.ones(len(shot.time), bool)
    if alarm.arm_time is not None:
        ready &= shot.time >= alarm.arm_time - TIME_TOLERANCE
    if alarm.arm_signal is not None and alarm.arm_level is not None:
        values = shot.values[:, arming_channel(alarm.arm_signal, layout)]
        ready &= np.abs(values) >= np.float32(alarm.arm_level)
    return ready


def persistence_steps(alarm: AlarmSettings, dt: float) -> int:
    """Steps from the threshold's crossing to the alarm, rounded up."""
    return math.ceil(max(alarm.persistence - TIME_TOLERANCE, 0) / dt)


def arming_channel(name: str, layout: Sequence[Signal]) -> int:
    """The column of `Shot.values` that holds the arming signal."""
    names = [signal.name for signal in layout]
    if name not in names:
        hint = suggest(name, names) or f"; they are {', '.join(names)}"
        raise InputError(f"alarm.arm_signal: '{name}' is not among the predictor's signals{hint}")
    index = names.index(name)
    if layout[index].channels != 1:
        raise InputError(f"alarm.arm_signal: '{name}' is a profile, and only a scalar can arm")
    return sum(signal.channels for signal in layout[:index])


def check_rule(alarm: AlarmSettings, layout: Sequence[Signal]) -> None:
    """Refuse a rule that these signals cannot serve, before any time is spent on training."""
    if alarm.arm_signal is not None:
        arming_channel(alarm.arm_signal, layout)


def describe_rule(alarm: AlarmSettings, layout: Sequence[Signal] = ()) -> str:
    """The rule in a sentence or two; `layout` gives the arming signal its unit."""
    wait = milliseconds(alarm.persistence)
    if alarm.hysteresis:
        when = (
            f"{wait} after the score passes the threshold, if it has stayed above "
            f"a second one, {alarm.hysteresis:g} lower"
        )
    elif alarm.persistence:
        when = f"once the score has stayed above the threshold for {wait}"
    else:
        when = "at the first score above the threshold"
    conditions = []
    if alarm.arm_time is not None:
        conditions.append(f"from {alarm.arm_time:g} s onwards")
    if alarm.arm_signal is not None:
        unit = next((signal.unit for signal in layout if signal.name == alarm.arm_signal), "")
        level = f"{alarm.arm_level:g} {unit}".strip()
        conditions.append(f"while the magnitude of {alarm.arm_signal} is at least {level}")
    arming = f" It is armed only {', '.join(conditions)}." if conditions else ""
    return f"The alarm sounds {when}.{arming}"
