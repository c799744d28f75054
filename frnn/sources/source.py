"""What a reader offers, and what a user may tell it."""

from bisect import bisect_left
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, Protocol

import numpy as np

from frnn.primitives.settings import InputPaths, Settings
from frnn.primitives.shot import RawShot, ShotId
from frnn.sources.quench import QuenchRule


class Columns(Settings):
    """Names of a table's bookkeeping columns, in any case. They are never signals."""

    shot: str = "shot"
    time: str = "time"
    label: str = "time_until_disrupt"
    machine: str = "machine"
    date: str = "date"


class ReadOptions(Settings):
    """The part of a recipe that readers need."""

    machine: str | None = None
    """Names the machine where the source does not."""
    time_unit: Literal["s", "ms", "us"] | None = None
    """The unit of the source's times and labels. None means seconds, checked for plausibility."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of a text file, where its content leaves that ambiguous."""
    columns: Columns = Columns()
    labels: InputPaths = ()
    """Lists of shots with their disruption times, for sources that hold no labels."""
    no_disruption_time: Literal["clean", "unlabelled"] | None = None
    """What a shot without a disruption time is, in a format that leaves this open."""
    quench: QuenchRule | None = None
    """Label shots from their plasma current."""
    unreadable: Literal["refuse", "skip"] = "refuse"
    """What becomes of a file that cannot be read, among others that can."""


class Source(Protocol):
    """Shots in some format, read one at a time and never written to.

    One that reads each shot from disk sets `per_shot = True`, and is then sent to worker
    processes: it holds paths rather than open files or data.
    """

    format: str
    """A few words for people, such as "CSV table"."""
    shots: Sequence[ShotId]
    """They are sorted, and each occurs once."""
    notes: Sequence[str]
    """What the reader set right or passed over, with counts, as sentences for the summary."""

    def read(self, shot: ShotId, wanted: Container[str] | None = None) -> RawShot:
        """One shot, with the signals whose casefolded names are `wanted` (None: all).

        Raises InputError when this shot alone is unreadable.
        """
        ...


class MemorySource:
    def __init__(self, shots: Iterable[RawShot]) -> None:
        self._shots = {shot.id: shot for shot in shots}
        self.format = "arrays"
        self.shots: Sequence[ShotId] = sorted(self._shots)
        self.notes: Sequence[str] = ()

    def read(self, shot: ShotId, wanted: Container[str] | None = None) -> RawShot:
        raw = self._shots[shot]
        chosen = [name for name in raw.series if wanted is None or name.casefold() in wanted]
        return replace(raw, series={name: raw.series[name] for name in chosen})


SHOT_DIGITS = 18
"""int64 holds any number of so many digits."""


class ShotIndex(Sequence[ShotId]):
    """Sorted shots in arrays, which are far quicker than a list to send to worker processes."""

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
    """The index of a shot among sorted ones, or None if it is not there."""
    at = bisect_left(shots, shot)
    return at if at < len(shots) and shots[at] == shot else None
