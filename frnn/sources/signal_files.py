"""What the readers of one file for each signal share: ordering samples and doubting their unit."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from frnn.primitives.errors import InputError
from frnn.primitives.shot import Series
from frnn.sources.tables.matrix import Matrix
from frnn.sources.tables.repeats import merge_rows
from frnn.sources.tables.table import first
from frnn.sources.tables.timing import PER_SECOND, SUSPECT_STEP, SUSPECT_TIME, UNIT_JUMP


def seconds(path: Path, matrix: Matrix, unit: str | None, column: int = 0) -> np.ndarray:
    """(rows,) the times in a column."""
    time = matrix.values[:, column] / PER_SECOND[unit or "s"]
    if not np.isfinite(time).all():
        line = matrix.lines[first(~np.isfinite(time))]
        raise InputError(f"{path}, line {line}: has no finite time")
    return time


def in_order(series: Series) -> Series:
    """Sorted by time. Samples at one time are merged by the rule for a table's repeated rows."""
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

    One signal may well be slow, so only the finest step of the shot raises suspicion. Steps
    and times are taken halfway through, where a stray time does not reach.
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
