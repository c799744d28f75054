"""Times in seconds, and the disruption time that a countdown implies."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from frnn.primitives.errors import InputError
from frnn.primitives.shot import Label, ShotId
from frnn.sources.tables.headers import Header
from frnn.sources.tables.table import Table
from frnn.sources.tables.values import numbers

PER_SECOND = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 1e3),
    **dict.fromkeys(("us", "\N{GREEK SMALL LETTER MU}s", "usec", "microseconds"), 1e6),
    "ns": 1e9,
}
SUSPECT_STEP = 0.5
SUSPECT_TIME = 100.0
"""Seconds. A shot whose median step or median time reaches these may be in milliseconds."""
UNIT_JUMP = 300.0
"""Shots that differ so many times over in both step and time are not in one unit."""
LABEL_ROUNDING = 1e-3
"""Seconds, beside float32's own rounding: text files often keep three decimals."""


def stated_unit(table: Table, header: str, declared: str | None) -> str | None:
    """The unit that a column's type or header gives, else the declared one."""
    if pa.types.is_duration(table[header].type):
        return "s"
    return header_unit(table.name, header, declared)


def header_unit(name: str, header: str, declared: str | None) -> str | None:
    unit = Header.parse(header).unit.casefold()
    if unit in PER_SECOND:
        if declared and PER_SECOND[declared] != PER_SECOND[unit]:
            raise InputError(f"{name}: column {header!r} contradicts time_unit={declared}")
        return unit
    if unit and not declared:
        raise InputError(
            f"{name}: column {header!r} is in no known unit of time; declare time_unit=s, ms or us"
        )
    return declared


def seconds(table: Table, header: str, unit: str | None) -> np.ndarray:
    """(rows,) float64. Division, unlike a product with 0.001, makes 9 ms exactly 0.009."""
    column = table[header]
    if pa.types.is_duration(column.type):
        return column.to_numpy() / np.timedelta64(1, "s")
    return numbers(table, header).astype(np.float64) / PER_SECOND[unit or "s"]


def check_unit(
    name: str, shots: Sequence[ShotId], times: Sequence[np.ndarray], unit: str | None
) -> list[str]:
    """Refuse times that are probably not in the unit taken; only `time_unit=s` overrules that.

    Medians are used throughout, so that one stray time raises no suspicion.
    """
    timed = [(shot, time) for shot, time in zip(shots, times, strict=True) if len(time) > 1]
    if not timed:
        return []
    with np.errstate(over="ignore"):
        step = np.array([np.sort(np.diff(time))[len(time) // 2 - 1] for _, time in timed])
    middle = np.array([np.sort(np.abs(time))[len(time) // 2] for _, time in timed])

    def describe(i: np.intp) -> str:
        shot, time = timed[i]
        return f"{shot} runs from {time[0]:g} to {time[-1]:g} s in steps of {step[i]:g} s"

    fine, coarse = step.argmin(), step.argmax()
    if step[coarse] / UNIT_JUMP > step[fine] and middle[coarse] / UNIT_JUMP > middle[fine]:
        jump = f"unit of time seems to change between shots: {describe(fine)}, "
        jump += f"but {describe(coarse)}"
        if unit and PER_SECOND[unit] == 1:
            return [f"Times are taken as seconds, as declared, though the {jump}."]
        raise InputError(
            f"{name}: the {jump}; convert the table to one unit, "
            "or set time_unit=s if all are seconds"
        )
    suspect = (step >= SUSPECT_STEP) | (middle >= SUSPECT_TIME)
    if unit is None and suspect.any():
        raise InputError(
            f"{name}: times may be in milliseconds in {suspect.sum():,} of {len(shots):,} shots: "
            f"{describe(suspect.argmax())}; set time_unit=ms (or us) if the whole table is, "
            "or time_unit=s if these are seconds"
        )
    return []


def label_from_countdown(time: np.ndarray, countdown: np.ndarray, where: str) -> Label:
    """A shot that never counts down is clean; otherwise every row must imply the same time."""
    counting = np.isfinite(countdown)
    if not counting.any():
        return Label()
    time, countdown = time[counting], countdown[counting]
    with np.errstate(over="ignore", invalid="ignore"):
        implied = time + countdown
        disruption = float(np.median(implied))
        float32_rounding = 4 * np.finfo(np.float32).eps * (np.abs(time) + np.abs(countdown))
        agree = np.abs(implied - disruption) <= LABEL_ROUNDING + float32_rounding
    if not agree.all():
        raise InputError(
            f"{where} implies disruption times from {implied.min():.7g} to {implied.max():.7g} s; "
            "it must count down to one time, in the unit of the times, and be empty in clean shots"
        )
    return Label(disruption)
