"""Reads lists of shots and their disruption times: FRNN's, or tables with a header."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from frnn.primitives.errors import InputError
from frnn.primitives.formatting import bare, counted, listed
from frnn.primitives.shot import UNNAMED_MACHINE, Label, ShotId
from frnn.sources.source import Columns, ReadOptions
from frnn.sources.tables import bookkeeping
from frnn.sources.tables.bookkeeping import PER_SECOND, SUSPECT_TIME, TIME_NAMES
from frnn.sources.tables.layout import COMMENT, Layout, find_layout, find_numeric_layout
from frnn.sources.tables.load import load_table
from frnn.sources.tables.table import MAX_SHOTS, Header, Table, check_limit, find_column, is_text
from frnn.sources.tree import catalogue

SHOT_NAMES = (
    "shot", "shot_id", "shot_number", "shot_no", "pulse", "discharge",
    "shots", "shot_num", "shot_nr", "shot_list", "pulse_no", "pulse_number",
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
    table, headed = load_list(path, options)
    if not (rows := rows_in(table, options)):
        return ShotList(path, [], [])
    labels, notes = labels_in(table, headed, options)
    given = zip(rows, labels, strict=True)
    return ShotList(path, [row._replace(label=label) for row, label in given if label], notes)


def rows_in(table: Table, options: ReadOptions) -> list[Row]:
    """The shot on each of a list's rows. Their labels are yet to be filled in."""
    path = table.name
    shot = _any_column(table.headers, shot_names(options.columns))
    if shot is None:
        raise InputError(
            f"{path}: has no column {options.columns.shot!r} among [{listed(table.headers):.200}]; "
            "set columns.shot, or begin the line with # if it is a title"
        )
    if not len(table.places):
        return []
    check_limit(path, len(table.places), MAX_SHOTS, "shots")
    shots = bookkeeping.shot_numbers(table, shot)
    machines: Sequence[str | None] = [None] * len(shots)
    if (header := table.find(options.columns.machine)) and table[header].null_count < len(shots):
        codes, names = bookkeeping.machine_names(table, options)
        machines = [names[code] for code in codes]
    return [
        Row(machines[row], int(number), Label(), f"{path}, {table.place(row)}")
        for row, number in enumerate(shots)
    ]


def labels_in(
    table: Table, headed: bool, options: ReadOptions, optional: bool = False
) -> tuple[list[Label | None], list[str]]:
    """Each row's label, and notes. If labels are `optional`, a blank never means clean."""
    time, flags = _times(table, options), flags_in(table, flag_names(options.columns))
    if optional:
        options = options.but(no_disruption_time="unlabelled")
    elif options.columns.flag and np.isnan(flags).all() and (other := _possible_flag(table)):
        cause = f"has no column {options.columns.flag!r}; should columns.flag be {other!r}?"
        raise InputError(f"{table.name}: {cause}")
    elif time is None:
        _require_clean(table, flags, headed, options)
    clean, disruptive, notes = _classes(table, time, flags, headed, options)
    labels = [Label() if is_clean else None for is_clean in clean]
    if time is not None:
        for row in np.flatnonzero(disruptive):
            labels[row] = Label(float(time[row]))
    return labels, notes


def load_list(path: Path, options: ReadOptions) -> tuple[Table, bool]:
    """The table with named columns, and whether the names are its own."""
    columns = options.columns
    marks = (*time_names(columns), *flag_names(columns), "exclude")
    table = load_table(path, options.decimal, lambda lines: _layout(lines, columns), marks)
    for header in table.failed_formulas:
        if table.headers[0] == "1" or _any_column([with_unit(header)], marks):
            table.refuse_failed_formulas(header)
    if table.headers[0] != "1":
        named = replace(table, headers=[with_unit(header) for header in table.headers])
        return bookkeeping.merge_columns(named)[0], True
    if len(table.headers) > 2:
        raise InputError(
            f"{path}: has {len(table.headers)} columns and no header; a list has a shot and its "
            "disruption time on each line, or a header that names shot and t_disrupt"
        )
    return replace(table, headers=[options.columns.shot, "t_disrupt"][: len(table.headers)]), False


def _layout(lines: list[str], columns: Columns) -> Layout:
    named = find_layout(lines)
    headers = [with_unit(header) for header in named.headers]
    if _any_column(headers, (*time_names(columns), *flag_names(columns))):
        return named
    plain = find_numeric_layout(lines)
    if plain.first_row == len(lines) and named.headers:
        return named
    if plain.header_line is not None and re.match(COMMENT, lines[plain.header_line]):
        places = [str(i + 1) for i in range(len(plain.headers))]
        return replace(plain, headers=places, header_line=None)
    return plain


def with_unit(header: str) -> str:
    """Rewrite a unit that is a suffix: `t_disrupt_ms` becomes `t_disrupt [ms]`."""
    return _UNIT_SUFFIX.sub(r" [\1]", header)


def plain_name(header: str) -> str:
    """A header without its case, punctuation and unit: `T_disrupt_ms` gives `tdisrupt`."""
    return bare(Header.parse(with_unit(header)).name)


def shot_names(columns: Columns) -> tuple[str, ...]:
    return (columns.shot, *SHOT_NAMES)


def time_names(columns: Columns) -> tuple[str, ...]:
    """The names of a column of disruption times. The default label is a countdown, and not one."""
    return TIME_NAMES if columns.label == Columns().label else (columns.label, *TIME_NAMES)


def flag_names(columns: Columns) -> tuple[str, ...]:
    return (columns.flag, *FLAG_NAMES) if columns.flag else FLAG_NAMES


def _any_column(headers: Sequence[str], names: Iterable[str]) -> str | None:
    return next(filter(None, (find_column(headers, with_unit(name)) for name in names)), None)


def _times(table: Table, options: ReadOptions) -> np.ndarray | None:
    """The (rows,) disruption times in seconds. Negative ones, which mark clean shots, are kept."""
    header = _any_column(table.headers, time_names(options.columns))
    if header is None:
        return None
    unit = bookkeeping.stated_unit(table, header, None) or options.time_unit
    time = bookkeeping.seconds(table, header, unit)
    given = time[np.isfinite(time) & (time > 0)]
    if len(given) > 1 and set(np.unique(time)) == {0, 1 / PER_SECOND[unit or "s"]}:
        raise InputError(f"{table.name}: holds only 0 and 1, where disruption times are expected")
    if unit is None and (given >= SUSPECT_TIME).any():
        table.refuse(
            np.isfinite(time) & (time >= SUSPECT_TIME),
            f"a disruption at {given[given >= SUSPECT_TIME][0]:g} s may be in milliseconds; head "
            "the column 't_disrupt [ms]' or 't_disrupt [s]', or set time_unit for lists and "
            "signals alike",
        )
    return time


def flags_in(table: Table, names: Iterable[str]) -> np.ndarray:
    """(rows,) 1 for yes and 0 for no in the column of any such name, and NaN where none says."""
    header = _any_column(table.headers, names)
    if header is None:
        return np.full(len(table.places), np.nan)
    if is_text(table[header]):
        words = table[header].to_pylist()
        flags = np.array([FLAG_WORDS.get(w.casefold(), -1) if w else np.nan for w in words])
    else:
        flags = table.numbers(header)
    unclear = ~np.isin(flags, (0, 1)) & ~np.isnan(flags)
    table.refuse(unclear, f"column {header!r} should be 1 or 0, or yes or no")
    return flags


def _possible_flag(table: Table) -> str | None:
    """The first column that says yes in some rows, no in others, and nothing else."""
    for header in table.headers:
        words = (str(cell).casefold() for cell in table[header].drop_null().to_pylist())
        if {FLAG_WORDS.get(word.removesuffix(".0")) for word in words} == {0, 1}:
            return header
    return None


def _require_clean(table: Table, flags: np.ndarray, headed: bool, options: ReadOptions) -> None:
    """A list without times can only be of clean shots, as FRNN's lists of one column are."""
    path = Path(table.name)
    if (flags == 0).all() or (options.no_disruption_time and len(table.headers) == 1):
        return
    if len(table.headers) > 1:
        raise InputError(
            f"{path}: has no column of disruption times among [{listed(table.names, 8):.200}]; "
            "name it t_disrupt, or begin the line with # if it is a title"
        )
    if headed or _NAMED_DISRUPTIVE.search(bare(path.stem)):
        raise InputError(
            f"{path}: has no disruption times; add them, "
            "or set no_disruption_time=clean if none of these shots disrupted"
        )


def refuse_timed_clean(table: Table, time: np.ndarray, flags: np.ndarray, columns: Columns) -> None:
    """Refuse a clean shot that has a disruption time, unless that is known to be the shot's end.

    It is the end in JDDB's DownTime, and beside a flag that `columns.flag` names.
    """
    end = table.find("down_time")
    if not (columns.flag or (end and end == _any_column(table.headers, time_names(columns)))):
        table.refuse(
            (flags == 0) & np.isfinite(time) & (time > 0),
            "the shot is marked clean, and has a disruption time; "
            "if that is when a clean shot ended, name the flag's column in columns.flag",
        )


def _classes(
    table: Table, time: np.ndarray | None, flags: np.ndarray, headed: bool, options: ReadOptions
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Which rows are clean and which disruptive. The rest stay unlabelled."""
    no_times = time is None
    time = np.full(len(flags), np.nan) if time is None else time
    timed = np.isfinite(time) & (time >= 0) & (flags != 0)
    marked = np.isfinite(time) & (time < 0) & (flags != 1)
    refuse_timed_clean(table, time, flags, options.columns)
    clean = marked | (flags == 0)
    blank = ~np.isfinite(time) & np.isnan(flags)
    # In FRNN's lists, and in any that marks clean shots in another way, a blank is not clean.
    usual = "clean" if no_times or (headed and not clean.any()) else "unlabelled"
    meaning = options.no_disruption_time or usual

    notes = []
    if timed.all() and np.isnan(flags).all() and (other := _possible_flag(table)):
        notes.append(
            f"{table.name} makes every shot disruptive; if its column {other!r} says which are, "
            "name that in columns.flag."
        )
    if blank.any() and not no_times:
        cause = f"gives no disruption time for {counted(int(blank.sum()), 'shot')}"
        notes.append(f"{table.name} {cause}, taken as {meaning}; no_disruption_time decides.")
    if untimed := int(np.count_nonzero((flags == 1) & ~timed)):
        cause = f"marks {counted(untimed, 'shot')} disruptive without a time"
        notes.append(f"{table.name} {cause}, taken as unlabelled.")
    if at_zero := int(np.count_nonzero(timed & (time == 0))):
        notes.append(f"{table.name} has {counted(at_zero, 'disruption')} at 0 s; clean is -1.")
    return clean | (blank & (meaning == "clean")), timed, notes


class MachineMatcher:
    """Decides which of a source's machines the rows of a label list belong to."""

    def __init__(self, shots: Sequence[ShotId]) -> None:
        self._numbers: dict[str, set[int]] = {}
        for shot in shots:
            self._numbers.setdefault(shot.machine, set()).add(shot.number)
        self._by_key = {catalogue().key(machine): machine for machine in self._numbers}

    def is_foreign(self, path: Path) -> bool:
        """Whether the list's name assigns it to a machine that the source lacks."""
        named = self._named_in(path)
        return named is not None and self._ours(named) is None

    def match(self, listed: ShotList) -> Iterator[tuple[ShotId, Row]]:
        """The rows that are of the source's machines, whether or not it has those shots."""
        written = {row.machine for row in listed.rows}
        if len(written) > 1 and list(self._numbers) == [UNNAMED_MACHINE]:
            cure = "say which the shots are from with machine=NAME"
            raise InputError(f"{listed.path}: lists several machines; {cure}")
        machines = {}
        for name in written:
            named = name or self._named_in(listed.path)
            machines[name] = self._ours(named) if named else self._sole_holder(listed)
        for row in listed.rows:
            if machine := machines[row.machine]:
                yield ShotId(machine, row.number), row

    def _ours(self, machine: str) -> str | None:
        if list(self._numbers) == [UNNAMED_MACHINE]:
            return UNNAMED_MACHINE
        return self._by_key.get(catalogue().key(machine))

    def _named_in(self, path: Path) -> str | None:
        """The machine of one of FRNN's lists, else the one in the list's name or its folder's."""
        known = catalogue()
        words = [*re.split(r"[_ .]", path.stem), *re.split(r"[-_ .]", path.stem)]
        for names in (words, [path.absolute().parent.name]):
            keys = set(map(known.key, names)) & {*self._by_key, *known.machines}
            if len(keys) == 1:
                return known.owner(path.stem) or keys.pop()
        return known.owner(path.stem)

    def _sole_holder(self, listed: ShotList) -> str | None:
        numbers = {row.number for row in listed.rows}
        holders = [machine for machine, held in self._numbers.items() if held & numbers]
        if len(holders) > 1:
            raise InputError(
                f"{listed.path}: could list shots of {' or '.join(holders)}; give it a machine "
                f"column, or put the machine in its name, as in {holders[0]}_{listed.path.name}"
            )
        return next(iter(holders or self._numbers), None)
