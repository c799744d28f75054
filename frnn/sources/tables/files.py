"""Reading a table from a file, its format decided by its first bytes and never by its suffix."""

from pathlib import Path

import pandas as pd

from frnn.primitives.errors import InputError
from frnn.sources.source import ReadOptions, Source
from frnn.sources.tables.bookkeeping import merge_columns
from frnn.sources.tables.delimited import Finder, read_delimited
from frnn.sources.tables.frame import read_frame, read_parquet
from frnn.sources.tables.layout import find_layout
from frnn.sources.tables.long_table import LongTable
from frnn.sources.tables.table import Table

NOT_TABLES = {
    b"\x89HDF": "an HDF5 or netCDF file",
    b"CDF\x01": "a netCDF file",
    b"CDF\x02": "a netCDF file",
    b"PK\x03\x04": "a spreadsheet or a zip archive",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"\x93NUMPY": "a NumPy array",
    b"ARROW1": "an Arrow file",
    b"\x80\x04\x95": "a pickle",
    b"\x80\x05\x95": "a pickle",
    b"\xfd7zXZ": "xz-compressed",
    b"\x28\xb5\x2f\xfd": "zstd-compressed",
    b"BZh9": "bzip2-compressed",
    b"version https://git-lfs": "a Git LFS pointer, not the data",
}


def open_frame(frame: pd.DataFrame, options: ReadOptions, name: str = "the data frame") -> Source:
    """The shots in a long table in memory, which is neither changed nor referred to again."""
    return LongTable(read_frame(frame, name, options.decimal), options)


def read_table(path: Path, decimal: str | None = None) -> pd.DataFrame:
    """Any table as people save it: columns of numbers as numbers, and the rest as text.

    The index is named "line" (text, from 1) or "row" (Parquet, from 0), so that a message can
    say `f"{frame.index.name} {label}"`. Headers keep their case and unit; see `find_column`.
    """
    table, _ = merge_columns(load_table(path, decimal))
    return table.to_frame()


def load_table(path: Path, decimal: str | None, find: Finder = find_layout) -> Table:
    """`find` decides the delimiter and the header, if the file is text."""
    try:
        start = _first_bytes(path)
        for signature, kind in NOT_TABLES.items():
            if start.startswith(signature):
                raise InputError(f"{path}: is {kind}; tables are read from CSV or Parquet")
        if start.startswith(b"PAR1"):
            return read_parquet(path, decimal)
        return read_delimited(path, decimal, find)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror or error}") from error


def _first_bytes(path: Path) -> bytes:
    if not path.exists():
        raise InputError(f"{path}: no such file")
    if not path.is_file():
        raise InputError(f"{path}: is {'a folder, ' if path.is_dir() else ''}not a regular file")
    with path.open("rb") as file:
        return file.read(64)
