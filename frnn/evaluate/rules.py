"""The alarm, which is a predictor's last stage, and the rules that it follows.

A rule is a causal transform of the score. Whatever the threshold, the alarm sounds at the first
transformed score above it. Curves, tuning and stored scores therefore need not know the rules.

To add a rule, give `RuleSettings` its keys, subclass `Rule` and list the class in `RULES`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field, model_validator

from frnn.primitives.errors import InputError, suggest
from frnn.primitives.formatting import milliseconds
from frnn.primitives.settings import Settings
from frnn.primitives.shot import Shot, Signal
from frnn.primitives.step import Array, Held, Stage, pushed

TIME_TOLERANCE = 1e-6
"""Seconds. Without it, rounding would make some warnings of exactly 30 ms late."""

UNARMED = float(np.finfo(np.float32).min)
"""The score of a time step at which no alarm can sound. No tuned threshold lies below it."""


class RuleSettings(Settings):
    """The keys of the `alarm` section that the rules read. By default no rule acts."""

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
    def _keys_go_together(self) -> Self:
        if self.hysteresis and not self.persistence:
            raise ValueError("hysteresis acts only while the alarm waits, so it needs persistence")
        if (self.arm_signal is None) != (self.arm_level is None):
            raise ValueError("arm_signal and arm_level must be given together")
        return self


@dataclass(frozen=True)
class Rule(ABC):
    """A transform of the float32 score, in two forms that must agree."""

    settings: RuleSettings
    layout: Sequence[Signal]

    example: ClassVar[dict[str, Any]]
    """A value for each key that the rule reads. The rule acts if one of them is off its default.

    The tests run every rule with these values, on 10 ms steps and a current `ip` near 800 kA.
    """

    def signals(self) -> list[str]:
        """The names of the signals that the rule reads from a shot."""
        return []

    def look_back(self, dt: float) -> int:
        """The number of earlier time steps that the rule remembers."""
        return 0

    @abstractmethod
    def apply(self, score: np.ndarray, shot: Shot, dt: float) -> np.ndarray:
        """The whole-shot form, from (steps,) to (steps,)."""

    @abstractmethod
    def stage(self, xp: ModuleType, dt: float) -> Stage:
        """The one-step form. It takes the score, the time and each signal's `Held` by name."""

    @abstractmethod
    def describe(self) -> str:
        """A sentence about the alarm, for the report and for an export's header."""


class ArmTime(Rule):
    example: ClassVar = {"arm_time": 0.13}

    @property
    def _earliest(self) -> float:
        assert self.settings.arm_time is not None
        return self.settings.arm_time - TIME_TOLERANCE

    def apply(self, score: np.ndarray, shot: Shot, dt: float) -> np.ndarray:
        return np.where(shot.time >= self._earliest, score, np.float32(UNARMED))

    def stage(self, xp: ModuleType, dt: float) -> Stage:
        # A caller's clock may be float32, which at 40 s is coarser than the tolerance.
        first_step = math.ceil(self._earliest / dt) * dt
        earliest = min(self._earliest, first_step - min(abs(first_step) * 2.0**-23, dt / 4))

        def advance(state: Any, score: Array, time: Array, _: Any) -> tuple[Any, Array]:
            return state, xp.where(time >= earliest, score, np.float32(UNARMED))

        return Stage((), advance)

    def describe(self) -> str:
        return f"It is armed only from {self.settings.arm_time:g} s onwards."


class ArmSignal(Rule):
    """A signal that has no value yet does not arm the alarm."""

    example: ClassVar = {"arm_signal": "ip", "arm_level": 7e5}

    def signals(self) -> list[str]:
        return [str(self.settings.arm_signal)]

    def apply(self, score: np.ndarray, shot: Shot, dt: float) -> np.ndarray:
        values = shot.values[:, arming_channel(self.signals()[0], self.layout)]
        armed = np.abs(values) >= np.float32(self.settings.arm_level)
        return np.where(armed, score, np.float32(UNARMED))

    def stage(self, xp: ModuleType, dt: float) -> Stage:
        def advance(state: Any, score: Array, _: Array, held: Mapping[str, Held]) -> Any:
            armed = abs(held[self.signals()[0]].values[0]) >= np.float32(self.settings.arm_level)
            return state, xp.where(armed, score, np.float32(UNARMED))

        return Stage((), advance)

    def describe(self) -> str:
        name = self.settings.arm_signal
        unit = next((signal.unit for signal in self.layout if signal.name == name), "")
        level = f"{self.settings.arm_level:g} {unit}".strip()
        return f"It is armed only while the magnitude of {name} is at least {level}."


class Persistence(Rule):
    """The score passed the threshold n steps ago, and has stayed above a lower one since.

    With s the score, which is UNARMED before the shot, the result at step t is
    min(s[t-n], min(s[t-n+1], ..., s[t]) + hysteresis).
    """

    example: ClassVar = {"persistence": 0.025, "hysteresis": 0.01}

    def look_back(self, dt: float) -> int:
        return math.ceil(max(self.settings.persistence - TIME_TOLERANCE, 0) / dt)

    def apply(self, score: np.ndarray, shot: Shot, dt: float) -> np.ndarray:
        steps = min(self.look_back(dt), len(score))
        if not steps:
            return score
        # Row k is the whole shot, delayed by `steps - k`. Long rows are the quickest to reduce.
        rows = sliding_window_view(np.pad(score, (steps, 0), constant_values=UNARMED), len(score))
        return np.minimum(rows[0], rows[1:].min(axis=0) + np.float32(self.settings.hysteresis))

    def stage(self, xp: ModuleType, dt: float) -> Stage:
        """A last input, if it is given, is the seconds to wait, up to the rule's own."""

        def advance(
            recent: Array, score: Array, _: Array, __: Any, seconds: Array = None
        ) -> tuple[Array, Array]:
            if not len(recent):
                return recent, score
            scores, oldest = xp.append(recent, score), 0
            if seconds is not None:
                steps = xp.ceil(xp.maximum(seconds - TIME_TOLERANCE, 0) / dt)
                oldest = len(recent) - steps.astype(np.int32)
            since = xp.where(np.arange(len(scores), dtype=np.int32) > oldest, scores, np.inf).min()
            since += np.float32(self.settings.hysteresis)
            return pushed(recent, score), xp.minimum(scores.take(oldest, mode="clip"), since)

        return Stage(np.full(self.look_back(dt), UNARMED, np.float32), advance)

    def describe(self) -> str:
        wait, dip = milliseconds(self.settings.persistence), self.settings.hysteresis
        level = f"a second threshold, {dip:g} lower" if dip else "the threshold"
        return f"It first waits {wait}, during which the score must stay above {level}."


RULES: list[type[Rule]] = [ArmTime, ArmSignal, Persistence]
"""In the order in which they transform the score."""


def active_rules(settings: RuleSettings, layout: Sequence[Signal]) -> list[Rule]:
    changed = settings.model_dump(exclude_defaults=True)
    return [rule(settings, layout) for rule in RULES if changed.keys() & rule.example.keys()]


@dataclass(frozen=True)
class Alarm:
    """Rules and a threshold. The model never sees them, so they can be replaced after training."""

    settings: RuleSettings
    threshold: float
    layout: Sequence[Signal]
    dt: float

    def apply(self, score: np.ndarray, shot: Shot) -> np.ndarray:
        """The score under the rules, from the model's own over the whole shot; (steps,) float32."""
        return apply_rule(score, shot, self.layout, self.dt, self.settings)

    def raised(self, score: np.ndarray) -> np.ndarray:
        """Whether the alarm is on at each time step, given the score under the rules."""
        return alarmed(score, self.threshold)

    def stage(self, xp: ModuleType, longest: float = 0) -> Stage:
        """`apply` and `raised` for one time step.

        It takes the model's score, the time, the held signals and whether the shot has begun. With
        `longest`, it also takes the step's threshold and its persistence, of up to so many seconds.
        """
        settings = self.settings.but(persistence=longest or self.settings.persistence)
        rules = active_rules(settings, self.layout)
        stages = [rule.stage(xp, self.dt) for rule in rules]

        def advance(
            state: Any, score: Array, time: Array, held: Any, begun: Array, *given: Array
        ) -> Any:
            threshold, persistence = given if longest else (self.threshold, None)
            score, after = xp.where(begun, score, np.float32(UNARMED)), []
            for rule, stage, before in zip(rules, stages, state["rules"], strict=True):
                wait = [persistence] if isinstance(rule, Persistence) else []
                own, score = stage.advance(before, score, time, held, *wait)
                after.append(own)
            raised = state["raised"] | (score.astype(np.float64) > threshold)
            return {"rules": after, "raised": raised}, (score, raised)

        return Stage({"rules": [stage.state for stage in stages], "raised": np.False_}, advance)


def apply_rule(
    score: np.ndarray, shot: Shot, layout: Sequence[Signal], dt: float, alarm: RuleSettings
) -> np.ndarray:
    """`Alarm.apply`, for scores that have no threshold yet."""
    score = np.array(score, np.float32)
    for rule in active_rules(alarm, layout):
        score = rule.apply(score, shot, dt)
    return score


def alarmed(score: np.ndarray, threshold: float) -> np.ndarray:
    """(steps,) bool: true from the first score strictly above the threshold onwards."""
    if np.isnan(threshold):
        raise InputError("the alarm threshold is NaN")
    if np.isnan(score).any():
        raise InputError("scores hold NaN, so it cannot be told whether the alarm sounds")
    # In float32, a threshold between two adjacent scores would round onto one of them.
    sounding = np.asarray(score, np.float64) > threshold
    if sounding.any():
        sounding[sounding.argmax() :] = True
    return sounding


def watched_signals(alarm: RuleSettings) -> list[str]:
    """The signals that the rules read. A shot needs no others for `apply_rule`."""
    return [name for rule in active_rules(alarm, ()) for name in rule.signals()]


def arming_channel(name: str, layout: Sequence[Signal]) -> int:
    """The column of `Shot.values` that holds a signal which a rule reads."""
    names = [signal.name for signal in layout]
    if name not in names:
        hint = suggest(name, names) or f"; they are {', '.join(names)}"
        raise InputError(f"alarm.arm_signal: '{name}' is not among the predictor's signals{hint}")
    index = names.index(name)
    if layout[index].channels != 1:
        raise InputError(f"alarm.arm_signal: '{name}' is a profile, and only a scalar can arm")
    return sum(signal.channels for signal in layout[:index])


def check_rule(alarm: RuleSettings, layout: Sequence[Signal]) -> None:
    """Refuse rules that these signals cannot serve, before any time is spent on training."""
    for name in watched_signals(alarm):
        arming_channel(name, layout)


def describe_rule(alarm: RuleSettings, layout: Sequence[Signal] = ()) -> str:
    """The alarm in a few sentences. `layout` gives the signals their units."""
    sentences = [rule.describe() for rule in active_rules(alarm, layout)]
    return " ".join(["The alarm sounds when the score passes the threshold.", *sentences])
