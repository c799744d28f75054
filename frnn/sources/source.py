"""What a reader offers, and what a user may tell it."""

from collections.abc import Container, Sequence
from typing import Literal, Protocol

from frnn.primitives.settings import InputPaths, Settings
from frnn.primitives.shot import RawShot, ShotId
from frnn.sources.quench import QuenchRule


class Columns(Settings):
    """Names of a table's bookkeeping columns, matched whatever their case. None is an input."""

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
    """Of times and labels in the source. Undeclared means seconds, checked for plausibility."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of a text file, where its content leaves that ambiguous."""
    columns: Columns = Columns()
    labels: InputPaths = ()
    """Lists of shots with their disruption times, for sources that hold no labels."""
    no_disruption_time: Literal["clean", "unlabelled"] | None = None
    """What a shot without one is, in a format that leaves this open."""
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
    """Sorted, each once."""
    notes: Sequence[str]
    """What the reader set right or passed over, with counts, as sentences for the summary."""

    def read(self, shot: ShotId, wanted: Container[str] | None = None) -> RawShot:
        """One shot, with the signals whose casefolded names are `wanted` (None: all).

        Raises InputError when this shot alone is unreadable.
        """
        ...
