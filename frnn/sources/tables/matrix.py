"""A file of numbers as one array. Plain files take a fast path, and others are read as tables."""

import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from frnn.primitives.errors import InputError
from frnn.sources.tables.delimited import read_bytes
from frnn.sources.tables.layout import find_numeric_layout
from frnn.sources.tables.load import load_table
from frnn.sources.tables.table import MAX_COLUMNS, Table
from frnn.sources.tables.values import is_text, numbers, signal

# A last line that stops partway through a number, after a line that ends as 1.23456e+06 does.
CUT_SHORT = re.compile(rb"\.\d{5,}e[-+]\d\d\r?\n[^\n]*[ \t,]-?\d(?:\.\d*(?:e[-+]?\d?)?)?\Z")


class Matrix(NamedTuple):
    values: np.ndarray
    """(rows, columns) float64, NaN for a gap. Named columns of remarks are left out."""
    headers: list[str]
    """This is empty if the file has no header."""
    lines: np.ndarray | range
    """The line that each row stands on."""


def read_matrix(path: Path, decimal: str | None) -> Matrix:
    try:
        data = read_bytes(path) if path.is_file() else b""
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error
    if not data.endswith(b"\n") and CUT_SHORT.search(data, max(0, data.rfind(b"\n") - 40)):
        raise InputError(f"{path}: ends partway through a number; is the file truncated?")
    values = None if decimal == "," else plain_numbers(data)
    if values is not None:
        return Matrix(values, [], range(1, len(values) + 1))

    table = load_table(path, decimal, find_numeric_layout)
    if not len(table.places):
        raise InputError(f"{path}: has no rows of numbers")
    headed = table.headers[0] != "1"
    alone = (
        replace(table, headers=[header], columns=[column])  # since headers may repeat
        for header, column in zip(table.headers, table.columns, strict=True)
    )
    read = [(one.headers[0], _column(one, headed and at > 1)) for at, one in enumerate(alone)]
    kept = [(header, column) for header, column in read if column is not None]
    values = np.stack([column for _, column in kept], axis=1, dtype=np.float64)
    return Matrix(values, [header for header, _ in kept if headed], table.places)


def _column(table: Table, may_be_remarks: bool) -> np.ndarray | None:
    (header,) = table.headers
    if may_be_remarks and is_text(table[header]) and signal(table, header) is None:
        return None
    return numbers(table, header)


def plain_numbers(data: bytes) -> np.ndarray | None:
    """Parse lines of plain numbers with one space, tab or comma between, or else give None.

    The result is (rows, columns). Arrow gets the bytes uncopied, as a column of strings in which
    every other one, a delimiter, is null. That avoids its CSV reader's copy and its cost for each
    column, and the numbers are still rounded correctly.
    """
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n")
    first_line = data[: data.find(b"\n") + 1]
    delimiter = next((mark for mark in b"\t ," if mark in first_line), ord(" "))
    width = first_line.count(delimiter) + 1
    if not data.endswith(b"\n") or width > MAX_COLUMNS:
        return None
    codes = np.frombuffer(data, np.uint8)
    line_ends = codes == ord("\n")
    ends = np.flatnonzero(line_ends | (codes == delimiter))
    rows = np.count_nonzero(line_ends)
    if len(ends) != rows * width or not line_ends[ends[width - 1 :: width]].all():
        return None

    offsets = np.empty(2 * len(ends) + 1, np.int64)
    offsets[0], offsets[1::2], offsets[2::2] = 0, ends, ends + 1
    every_other = bytes([0b01010101]) * (len(offsets) // 8 + 1)
    buffers = [pa.py_buffer(part) for part in (every_other, offsets, data)]
    cells = pa.Array.from_buffers(pa.large_string(), 2 * len(ends), buffers, len(ends))
    try:
        parsed = cells.cast(pa.float64())
    except (pa.ArrowInvalid, UnicodeDecodeError):  # Arrow quotes the cell, whatever its bytes
        return None
    return np.frombuffer(parsed.buffers()[1], np.float64, len(cells))[::2].reshape(rows, width)
