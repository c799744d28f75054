"""Listing a folder, finding shot numbers in names, and checking the times in signals' files."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from frnn.primitives.errors import InputError
from frnn.primitives.shot import Series
from frnn.sources.source import SHOT_DIGITS
from frnn.sources.tables.bookkeeping import (
    PER_SECOND,
    SUSPECT_STEP,
    SUSPECT_TIME,
    UNIT_JUMP,
    merge_rows,
)
from frnn.sources.tables.matrix import Matrix
from frnn.sources.tables.table import first

_SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx", "__pycache__", "_success")
_DOCUMENTS = (
    ".md", ".rst", ".pdf", ".html", ".png", ".jpg", ".jpeg", ".svg", ".log",
    ".yaml", ".yml", ".json", ".toml", ".py", ".ipynb", ".m", ".sh", ".bak", ".crc",
)  # fmt: skip


class Listing(NamedTuple):
    folders: list[str]
    files: list[str]
    """Sorted names. A broken link counts as a file, so that reading it reports it."""


def listing(folder: Path) -> Listing:
    found = Listing([], [])
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                name = entry.name.casefold()
                hidden = name.startswith((".", "~$")) or name.endswith("~")
                if not hidden and name not in _SYSTEM_FILES:
                    (found.folders if entry.is_dir() else found.files).append(entry.name)
    except OSError as error:
        raise InputError(f"{folder}: cannot be read: {error.strerror}") from error
    return Listing(sorted(found.folders), sorted(found.files))


def data_files(names: list[str]) -> list[str]:
    """The names, without the notes, plots and scripts that people keep beside their data."""
    return [
        name
        for name in names
        if not name.casefold().endswith(_DOCUMENTS)
        and not name.casefold().startswith(("readme", "licen", "notes."))
    ]


# Not the 3 of d3d, nor a version.
_NUMBER = re.compile(rf"(?i)(?<![0-9])(?<![-_ .]v)[0-9]{{1,{SHOT_DIGITS}}}(?![0-9a-z])")
_DATE = re.compile(r"(?<![0-9])(?:19|20)[0-9]{2}-[01][0-9]-[0-3][0-9](?![0-9])")
_AFTER_WORD = re.compile(rf"(?i)(?:shot|pulse)[-_ =#]?([0-9]{{1,{SHOT_DIGITS}}})(?![0-9])")


def has_number(name: str) -> bool:
    return bool(_candidates(name))


def shot_numbers(folder: Path, names: Sequence[str]) -> dict[str, int]:
    """Each name's shot. Of several numbers in a name, it is the one that not all names share."""
    candidates = {name: _candidates(name) for name in names}
    common = set.intersection(*candidates.values()) if len(names) > 1 else set()
    numbers = {}
    for name, found in candidates.items():
        own = found - common or found
        if len(own) > 1:
            raise InputError(
                f"{folder / name}: the shot could be {' or '.join(map(str, sorted(own)))}; "
                f"mark it in the name, as in shot_{max(own)}"
            )
        numbers[name] = min(own)
    return numbers


def _candidates(name: str) -> set[int]:
    return set(map(int, _AFTER_WORD.findall(name) or _NUMBER.findall(_DATE.sub("", name))))


def read_times(path: Path, matrix: Matrix, unit: str | None, column: int = 0) -> np.ndarray:
    """The (rows,) times in a column, in seconds."""
    time = matrix.values[:, column] / PER_SECOND[unit or "s"]
    if not np.isfinite(time).all():
        line = matrix.lines[first(~np.isfinite(time))]
        raise InputError(f"{path}, line {line}: has no finite time")
    return time


def in_order(series: Series) -> Series:
    """Sort a series by time. Samples at one time are merged as a table's repeated rows are."""
    time, coordinates = series.time, series.coordinates
    if (time[1:] > time[:-1]).all():
        return series
    order = np.argsort(time, kind="stable")
    time, starts = np.unique(time[order], return_index=True)
    if coordinates is not None and coordinates.ndim == 2:
        coordinates = merge_rows(coordinates[order], starts)[0]
    return Series(time, merge_rows(series.values[order], starts)[0], series.unit, coordinates)


def check_times(times: Mapping[Path, np.ndarray], declared: str | None) -> None:
    """Refuse one shot's files if their times are probably not in the unit taken.

    One signal may well be slow, so only the finest step of the shot raises suspicion. Steps and
    times are taken from the middle of each signal, so that a stray time does not count.
    """
    times = {path: time for path, time in times.items() if len(time) > 2}
    if declared == "s" or not times:
        return
    middle = {path: abs(float(time[len(time) // 2])) for path, time in times.items()}
    step = {
        path: float(time[len(time) // 2]) - float(time[len(time) // 2 - 1])
        for path, time in times.items()
    }
    fine, late = min(step, key=step.__getitem__), max(middle, key=middle.__getitem__)

    def describe(path: Path) -> str:
        return f"from {times[path][0]:g} to {times[path][-1]:g} s in steps of {step[path]:g} s"

    if step[late] / UNIT_JUMP > step[fine] and middle[late] / UNIT_JUMP > middle[fine] > 0:
        raise InputError(
            f"{late}: the unit of time seems to change between files: this runs {describe(late)}, "
            f"but {fine} {describe(fine)}; convert them to one unit, "
            "or set time_unit=s if all are seconds"
        )
    suspect = late if middle[late] >= SUSPECT_TIME else fine if step[fine] >= SUSPECT_STEP else None
    if declared is None and suspect:
        raise InputError(
            f"{suspect}: times may be in milliseconds, as they run {describe(suspect)}; "
            "set time_unit=ms (or us) if all files are, or time_unit=s if these are seconds"
        )
