"""A folder for each shot, holding a file for each signal: its time, then its value or channels."""

import re
from collections.abc import Container, Mapping, Sequence
from pathlib import Path

import numpy as np

from frnn.primitives.errors import InputError
from frnn.primitives.shot import UNLABELLED, UNNAMED_MACHINE, RawShot, Series, ShotId
from frnn.primitives.wording import counted, listed
from frnn.sources.folders.naming import has_number, shot_numbers
from frnn.sources.listing import data_files, listing
from frnn.sources.shot_index import ShotIndex, position
from frnn.sources.signal_files import check_times, in_order, seconds
from frnn.sources.source import ReadOptions
from frnn.sources.tables.headers import Header, bare, find_column
from frnn.sources.tables.long_table import NEVER_SIGNALS
from frnn.sources.tables.matrix import read_matrix
from frnn.sources.tables.timing import PER_SECOND, header_unit

_SUFFIXES = re.compile(r"(?i)(\.(txt|dat|csv|tsv|asc|out|parquet))?(\.gz)?$")
_COORDINATE = re.compile(r"[-+]?[0-9]*\.?[0-9]+(?:[eE][-+]?[0-9]+)?")


class ShotFolders:
    format = "folder for each shot"
    per_shot = True

    def __init__(self, root: Path, names: Mapping[int, str], options: ReadOptions) -> None:
        self._root = root.absolute()
        self._time_unit, self._decimal = options.time_unit, options.decimal
        self._columns = options.columns
        machine = options.machine or UNNAMED_MACHINE
        self.shots: Sequence[ShotId] = ShotIndex(ShotId(machine, number) for number in names)
        self._names = np.array([names[shot.number] for shot in self.shots])
        self.notes: Sequence[str] = [f"{UNLABELLED}; set labels to a list of them."]

    def read(self, shot: ShotId, wanted: Container[str] | None = None) -> RawShot:
        at = position(self.shots, shot)
        if at is None:
            raise InputError(f"{self._root}: does not hold {shot}")
        series, unstated = {}, {}
        for signal, path in self._files(self._root / self._names[at], shot, wanted).items():
            series[signal.name], stated = self._read_file(path, signal.unit)
            if not stated:
                unstated[path] = series[signal.name].time
        check_times(unstated, self._time_unit)
        return RawShot(shot, None, series)

    def _files(
        self, folder: Path, shot: ShotId, wanted: Container[str] | None
    ) -> dict[Header, Path]:
        """`ip.txt`, `30421_ip.dat` and `ip [kA].csv` all hold ip."""
        number = re.compile(rf"^0*{shot.number}[-_ .]+|[-_ .]+0*{shot.number}$")
        files: dict[str, tuple[Header, Path]] = {}
        for name in data_files(listing(folder).files):
            signal = Header.parse(number.sub("", _SUFFIXES.sub("", name, count=1)))
            is_label = bare(signal.name) in (*NEVER_SIGNALS, bare(self._columns.label))
            if is_label or (wanted is not None and signal.key not in wanted):
                continue
            if signal.key in files:
                both = f"{files[signal.key][1].name} and {name}"
                raise InputError(f"{folder}: {both} both hold {signal.name!r}; remove one")
            files[signal.key] = signal, folder / name
        return dict(files[key] for key in sorted(files))

    def _read_file(self, path: Path, unit: str) -> tuple[Series, bool]:
        """The signal, and whether its header states the unit of time."""
        matrix = read_matrix(path, self._decimal)
        texts = matrix.headers or ["?"] * matrix.values.shape[1]
        headers = [Header.parse(text) for text in texts]
        columns = [i for i, h in enumerate(headers) if i or not (h.unnamed or h.key == "index")]
        if len(columns) < 2:
            raise InputError(f"{path}: has one column, where a time and a value are expected")
        named = find_column(texts, self._columns.time)
        at = texts.index(named) if named else columns[0]
        columns.remove(at)

        stated = header_unit(str(path), texts[at], self._time_unit)
        time = seconds(path, matrix, stated, at)
        values = matrix.values[:, columns if len(columns) > 1 else columns[0]].copy()
        names = [headers[i].name.replace(",", ".") for i in columns]
        placed = len(columns) > 1 and all(map(_COORDINATE.fullmatch, names))
        coordinates = np.array(names, np.float64) if placed else None
        series = Series(time, values, headers[columns[0]].unit or unit, coordinates)
        return in_order(series), headers[at].unit.casefold() in PER_SECOND


def open_shot_folders(root: Path, options: ReadOptions) -> ShotFolders | None:
    """None without numbered folders, or if they are a few strays among numbered files."""
    folders, files = listing(root)
    numbered = list(filter(has_number, folders))
    if not numbered or len(numbered) < sum(map(has_number, data_files(files))) // 2:
        return None
    names: dict[int, str] = {}
    for name, number in shot_numbers(root, numbered).items():
        if names.setdefault(number, name) != name:
            raise InputError(f"{root}: {names[number]} and {name} are both shot {number}")
    source = ShotFolders(root, names, options)
    if others := [name for name in folders if not has_number(name)]:
        note = (
            f"Passed over {counted(len(others), 'folder')} without a shot number: {listed(others)}."
        )
        source.notes = [*source.notes, note]
    return source
