"""One list of shots and their disruption times: FRNN's, or a table with a header."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from frnn.primitives.errors import InputError
from frnn.primitives.formatting import counted, listed
from frnn.primitives.shot import Label
from frnn.sources.source import Columns, ReadOptions
from frnn.sources.tables.bookkeeping import (
    PER_SECOND,
    SUSPECT_TIME,
    machine_names,
    merge_columns,
    seconds,
    shot_numbers,
    stated_unit,
)
from frnn.sources.tables.layout import COMMENT, Layout, find_layout, find_numeric_layout
from frnn.sources.tables.load import load_table
from frnn.sources.tables.table import (
    MAX_SHOTS,
    Header,
    Table,
    bare,
    check_limit,
    find_column,
    first,
)
from frnn.sources.tables.values import is_text, numbers

SHOT_NAMES = ("shot", "shot_id", "shot_number", "shot_no", "pulse", "discharge")
TIME_NAMES = (
    "t_disrupt", "t_disruption", "t_dis", "t_d", "time_disrupt", "time_of_disruption",
    "disrupt_time", "disruption_time", "down_time",
)  # fmt: skip
FLAG_NAMES = ("disruptive", "disrupted", "is_disrupt", "is_disruptive", "is_disrupted")
FLAG_WORDS = {
    **dict.fromkeys(("yes", "y", "true", "1", "disruptive"), 1.0),
    **dict.fromkeys(("no", "n", "false", "0", "clean"), 0.0),
}
_UNIT_SUFFIX = re.compile(r"(?i)[_ ](s|ms|us)$")
_NAMED_DISRUPTIVE = re.compile(r"(?<!non)(?<!not)(?<!no)(?<!un)disrupt|unint")


class Row(NamedTuple):
    machine: str | None
    number: int
    label: Label
    place: str


class ShotList(NamedTuple):
    path: Path
    rows: list[Row]
    """Only the rows that give a label."""
    notes: list[str]


def read_list(path: Path, options: ReadOptions) -> ShotList:
    table, headed = _load(path, options)
    shot = _any_column(table.headers, (options.columns.shot, *SHOT_NAMES))
    if shot is None:
        raise InputError(
            f"{path}: has no column {options.columns.shot!r} among [{listed(table.headers):.200}]; "
            "set columns.shot, or begin the line with # if it is a title"
        )
    if not len(table.places):
        return ShotList(path, [], [])
    check_limit(str(path), len(table.places), MAX_SHOTS, "shots")
    shots = shot_numbers(table, shot)
    time, flags = _times(table, options), _flags(table)
    if time is None:
        _require_clean(path, table, flags, headed, options)
    clean, disruptive, notes = _classes(table, time, flags, headed, options)
    machines = _machines(table, options)
    rows = [
        Row(
            machines[row],
            int(shots[row]),
            Label(float(time[row])) if time is not None and disruptive[row] else Label(),
            f"{path}, {table.place(row)}",
        )
        for row in np.flatnonzero(clean | disruptive).tolist()
    ]
    return ShotList(path, rows, notes)


def _load(path: Path, options: ReadOptions) -> tuple[Table, bool]:
    """The table with named columns, and whether the names are its own."""
    table = load_table(path, options.decimal, lambda lines: _layout(lines, options.columns))
    if table.headers[0] != "1":
        named = replace(table, headers=[_with_unit(header) for header in table.headers])
        return merge_columns(named)[0], True
    if len(table.headers) > 2:
        raise InputError(
            f"{path}: has {len(table.headers)} columns and no header; a list has a shot and its "
            "disruption time on each line, or a header that names shot and t_disrupt"
        )
    return replace(table, headers=[options.columns.shot, "t_disrupt"][: len(table.headers)]), False


def _layout(lines: list[str], columns: Columns) -> Layout:
    named = find_layout(lines)
    headers = [_with_unit(header) for header in named.headers]
    if _any_column(headers, (*_time_names(columns), *FLAG_NAMES)):
        return named
    plain = find_numeric_layout(lines)
    if plain.first_row == len(lines) and named.headers:
        return named
    if plain.header_line is not None and re.match(COMMENT, lines[plain.header_line]):
        places = [str(i + 1) for i in range(len(plain.headers))]
        return replace(plain, headers=places, header_line=None)
    return plain


def _with_unit(header: str) -> str:
    """Rewrite a unit that is a suffix: `t_disrupt_ms` becomes `t_disrupt [ms]`."""
    return _UNIT_SUFFIX.sub(r" [\1]", header)


def _time_names(columns: Columns) -> tuple[str, ...]:
    """The names of a column of disruption times. The default label is a countdown, and not one."""
    return TIME_NAMES if columns.label == Columns().label else (columns.label, *TIME_NAMES)


def _any_column(headers: Sequence[str], names: Iterable[str]) -> str | None:
    return next(filter(None, (find_column(headers, _with_unit(name)) for name in names)), None)


def _times(table: Table, options: ReadOptions) -> np.ndarray | None:
    """The (rows,) disruption times in seconds. Negative ones, which mark clean shots, are kept."""
    header = _any_column(table.headers, _time_names(options.columns))
    if header is None:
        return None
    unit = stated_unit(table, header, None) or options.time_unit
    time = seconds(table, header, unit)
    given = time[np.isfinite(time) & (time > 0)]
    if len(given) > 1 and set(np.unique(time)) == {0, 1 / PER_SECOND[unit or "s"]}:
        raise InputError(f"{table.name}: holds only 0 and 1, where disruption times are expected")
    if unit is None and (given >= SUSPECT_TIME).any():
        row = first(np.isfinite(time) & (time >= SUSPECT_TIME))
        raise table.error(
            row,
            f"a disruption at {time[row]:g} s may be in milliseconds; head the column "
            "'t_disrupt [ms]' or 't_disrupt [s]', or set time_unit for lists and signals alike",
        )
    return time


def _flags(table: Table) -> np.ndarray:
    """(rows,) 1 for disruptive, 0 for clean, NaN where no column says."""
    header = _any_column(table.headers, FLAG_NAMES)
    if header is None:
        return np.full(len(table.places), np.nan)
    if is_text(table[header]):
        words = table[header].to_pylist()
        flags = np.array([FLAG_WORDS.get(w.casefold(), -1) if w else np.nan for w in words])
    else:
        flags = numbers(table, header)
    unclear = ~np.isin(flags, (0, 1)) & ~np.isnan(flags)
    if unclear.any():
        raise table.error(first(unclear), f"column {header!r} should be 1 or 0, or yes or no")
    return flags


def _require_clean(
    path: Path, table: Table, flags: np.ndarray, headed: bool, options: ReadOptions
) -> None:
    """A list without times can only be of clean shots, as FRNN's lists of one column are."""
    if (flags == 0).all() or (options.no_disruption_time and len(table.headers) == 1):
        return
    if len(table.headers) > 1:
        names = [Header.parse(header).name for header in table.headers]
        raise InputError(
            f"{path}: has no column of disruption times among [{listed(names, 8):.200}]; "
            "name it t_disrupt, or begin the line with # if it is a title"
        )
    if headed or _NAMED_DISRUPTIVE.search(bare(path.stem)):
        raise InputError(
            f"{path}: has no disruption times; add them, "
            "or set no_disruption_time=clean if none of these shots disrupted"
        )


def _classes(
    table: Table, time: np.ndarray | None, flags: np.ndarray, headed: bool, options: ReadOptions
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Which rows are clean and which disruptive. The rest stay unlabelled."""
    no_times = time is None
    time = np.full(len(flags), np.nan) if time is None else time
    timed = np.isfinite(time) & (time >= 0) & (flags != 0)
    marked = np.isfinite(time) & (time < 0) & (flags != 1)
    down_time = find_column(table.headers, "down_time")
    against = (flags == 0) & np.isfinite(time) & (time > 0)
    # JDDB's DownTime is also the end of a clean shot.
    if against.any() and _any_column(table.headers, _time_names(options.columns)) != down_time:
        raise table.error(first(against), "the shot is marked clean, and has a disruption time")
    clean = marked | (flags == 0)
    blank = ~np.isfinite(time) & np.isnan(flags)
    # In FRNN's lists, and in any that marks clean shots in another way, a blank is not clean.
    usual = "clean" if no_times or (headed and not clean.any()) else "unlabelled"
    meaning = options.no_disruption_time or usual

    notes = []
    if blank.any() and not no_times:
        notes.append(
            f"{table.name} gives no disruption time for {counted(int(blank.sum()), 'shot')}, "
            f"taken as {meaning}; no_disruption_time decides."
        )
    if untimed := int(np.count_nonzero((flags == 1) & ~timed)):
        notes.append(
            f"{table.name} marks {counted(untimed, 'shot')} disruptive without a time, "
            "taken as unlabelled."
        )
    if at_zero := int(np.count_nonzero(timed & (time == 0))):
        notes.append(f"{table.name} has {counted(at_zero, 'disruption')} at 0 s; clean is -1.")
    return clean | (blank & (meaning == "clean")), timed, notes


def _machines(table: Table, options: ReadOptions) -> Sequence[str | None]:
    header = find_column(table.headers, options.columns.machine)
    if header is None or table[header].null_count == len(table.places):
        return [None] * len(table.places)
    codes, names = machine_names(table, header, options.machine)
    return [names[code] for code in codes]
