"""A sorted list of shots in two arrays, cheap to send to a worker however long it is."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from frnn.primitives.shot import ShotId

SHOT_DIGITS = 18
"""The most that int64 always holds."""


class ShotIndex(Sequence[ShotId]):
    def __init__(self, shots: Iterable[ShotId]) -> None:
        ordered = sorted(set(shots))
        self._machines = sorted({shot.machine for shot in ordered})
        codes = {machine: code for code, machine in enumerate(self._machines)}
        self._codes = np.array([codes[shot.machine] for shot in ordered], np.uint16)
        self._numbers = np.array([shot.number for shot in ordered], np.int64)

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return [self[i] for i in range(len(self))[at]]
        return ShotId(self._machines[self._codes[at]], int(self._numbers[at]))

    def __iter__(self) -> Iterator[ShotId]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, shot: Any) -> bool:
        return position(self, shot) is not None


def position(shots: Sequence[ShotId], shot: ShotId) -> int | None:
    """Where a shot stands among sorted ones, if it is there."""
    at = bisect_left(shots, shot)
    return at if at < len(shots) and shots[at] == shot else None
