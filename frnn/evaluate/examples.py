"""Choosing the shots to show, by a rule that leaves no room for flattery."""

from collections.abc import Sequence
from typing import NamedTuple

from frnn.evaluate.alarms import AlarmSettings, Outcome, ShotOutcome, outcomes
from frnn.primitives.shot import ScoredShot


class Example(NamedTuple):
    scored: ScoredShot
    result: ShotOutcome


def typical_shots(
    shots: Sequence[ScoredShot], threshold: float, alarm: AlarmSettings
) -> list[Example]:
    """The median shot of each outcome that occurs: by warning time, or else by peak score."""
    every = sorted(map(Example, shots, outcomes(shots, threshold, alarm)), key=_rank)
    groups = ([one for one in every if one.result.outcome is outcome] for outcome in Outcome)
    return [group[(len(group) - 1) // 2] for group in groups if group]


def _rank(example: Example) -> tuple[float, str, int]:
    warning = example.result.warning_time
    return (float(example.scored.score.max()) if warning is None else warning, *example.scored.id)
