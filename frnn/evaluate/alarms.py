"""When an alarm sounds, and whether it came in time."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from frnn.primitives.errors import InputError
from frnn.primitives.settings import Settings
from frnn.primitives.shot import Label, ScoredShot, ShotId

TIME_TOLERANCE = 1e-6
"""Seconds. Without it, rounding would make some warnings of exactly 30 ms late."""

UNARMED = float(np.finfo(np.float32).min)
"""The score of a step at which no alarm can sound. No tuned threshold lies below it."""


class AlarmSettings(Settings):
    """When an alarm sounds, which alarms are useful, and how the threshold is chosen."""

    min_warning: float = Field(default=0.030, ge=0)
    """Seconds that mitigation needs; an alarm with less warning is late."""
    max_warning: float = 1.024
    """Seconds; an alarm with this much warning or more is early."""
    tune: Literal["false_alarms", "detection", "balance", "guaranteed", "f2", "cost"] = (
        "false_alarms"
    )
    false_alarms: float = Field(default=0.05, ge=0, lt=1)
    """The largest share of clean shots that may alarm, under `false_alarms` and `guaranteed`."""
    detection: float = Field(default=0.95, gt=0, le=1)
    """The smallest share of disruptions to warn of, under `tune: detection`."""
    confidence: float = Field(default=0.95, gt=0, lt=1)
    """How sure it must be that new shots keep to `false_alarms`, under `tune: guaranteed`."""
    miss_cost: float = Field(default=10, gt=0)
    """The false alarms that one disruption not warned of is worth, under `tune: cost`."""
    persistence: float = Field(default=0, ge=0)
    """Seconds for which the score must stay high before the alarm sounds."""
    hysteresis: float = Field(default=0, ge=0, le=1e30)
    """How far below the threshold the score may dip meanwhile, in the score's own units."""
    arm_time: float | None = None
    """Seconds on the shot's clock before which the alarm is not armed."""
    arm_signal: str | None = None
    """The alarm is armed only while this signal's magnitude is at least `arm_level`."""
    arm_level: float | None = Field(default=None, gt=0)
    """In the signal's physical unit."""

    @model_validator(mode="after")
    def _window_is_open(self) -> Self:
        if self.min_warning >= self.max_warning:
            raise ValueError(
                f"min_warning ({self.min_warning:g} s) must be less than "
                f"max_warning ({self.max_warning:g} s)"
            )
        return self

    @model_validator(mode="after")
    def _keys_go_together(self) -> Self:
        if self.hysteresis and not self.persistence:
            raise ValueError("hysteresis acts only while the alarm waits, so it needs persistence")
        if (self.arm_signal is None) != (self.arm_level is None):
            raise ValueError("arm_signal and arm_level must be given together")
        if self.tune == "guaranteed" and not self.false_alarms:
            raise ValueError("no number of shots can guarantee false_alarms of 0")
        return self


class Outcome(StrEnum):
    """The first four befall disruptive shots, the last two clean ones."""

    CAUGHT = "caught"
    EARLY = "early"
    LATE = "late"
    MISSED = "missed"
    FALSE_ALARM = "false_alarm"
    QUIET = "quiet"

    @property
    def disruptive(self) -> bool:
        return self not in (Outcome.FALSE_ALARM, Outcome.QUIET)

    @property
    def warned(self) -> bool:
        """The alarm came at least `min_warning` ahead, which is what `tpr` counts."""
        return self in (Outcome.CAUGHT, Outcome.EARLY)


@dataclass(frozen=True)
class ShotOutcome:
    """What one threshold made of one shot."""

    id: ShotId
    label: Label
    outcome: Outcome
    alarm_time: float | None
    """Seconds, or None when no alarm sounded."""
    warning_time: float | None
    """Seconds from the alarm to the disruption, or None when either did not happen."""


def alarmed(score: np.ndarray, threshold: float) -> np.ndarray:
    """(steps,) bool: true from the first score strictly above the threshold onwards."""
    if np.isnan(threshold):
        raise InputError("the alarm threshold is NaN")
    if np.isnan(score).any():
        raise InputError("scores hold NaN, so it cannot be told whether the alarm sounds")
    # In float32, a threshold between two adjacent scores would round onto one of them.
    return np.logical_or.accumulate(np.asarray(score, np.float64) > threshold)


def outcomes(
    shots: Sequence[ScoredShot], threshold: float, alarm: AlarmSettings
) -> list[ShotOutcome]:
    """The outcome of each shot, in the order given."""
    return [_outcome(shot, threshold, alarm) for shot in shots]


def checked_label(shot: ScoredShot) -> Label:
    """The label of a shot that is fit to be judged."""
    if shot.label is None:
        raise InputError(f"{shot.id}: has no label, so its alarms cannot be judged")
    if not len(shot.score):
        raise InputError(f"{shot.id}: has no scores, so its alarms cannot be judged")
    finite = np.isfinite(shot.score)
    if not finite.all():
        step = finite.argmin()
        raise InputError(
            f"{shot.id}: the score at {shot.time[step]:g} s is {shot.score[step]}, "
            "and only finite scores can be judged"
        )
    return shot.label


def steps_ahead(time: np.ndarray, disruption: float, warning: float) -> int:
    """How many opening steps lie at least `warning` seconds before the disruption."""
    return int(time.searchsorted(disruption - warning + TIME_TOLERANCE, side="right"))


def _outcome(shot: ScoredShot, threshold: float, alarm: AlarmSettings) -> ShotOutcome:
    label = checked_label(shot)
    sounding = alarmed(shot.score, threshold)
    if not sounding[-1]:
        silent = Outcome.MISSED if label.disruptive else Outcome.QUIET
        return ShotOutcome(shot.id, label, silent, None, None)
    step = sounding.argmax()
    time = float(shot.time[step])
    if label.disruption is None:
        return ShotOutcome(shot.id, label, Outcome.FALSE_ALARM, time, None)
    if step < steps_ahead(shot.time, label.disruption, alarm.max_warning):
        outcome = Outcome.EARLY
    elif step < steps_ahead(shot.time, label.disruption, alarm.min_warning):
        outcome = Outcome.CAUGHT
    else:
        outcome = Outcome.LATE
    return ShotOutcome(shot.id, label, outcome, time, float(label.disruption) - time)
