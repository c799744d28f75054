"""Columns and rows that a table holds more than once."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from frnn.primitives.errors import InputError
from frnn.sources.tables.headers import Header
from frnn.sources.tables.table import Table, first
from frnn.sources.tables.values import floats, is_numeric


def merge_columns(table: Table) -> tuple[Table, list[str]]:
    """One column for each name, and notes of what was merged. Unnamed columns are dropped.

    Joining tables that spell a name differently leaves two columns, each with gaps where the
    other has values. Those are one signal; columns that disagree anywhere are refused.
    """
    merged: dict[str, tuple[str, pa.ChunkedArray]] = {}
    notes = []
    for position, (text, column) in enumerate(zip(table.headers, table.columns, strict=True)):
        header = Header.parse(text)
        if header.unnamed:
            if not text and position > 0 and column.null_count < len(column):
                notes.append(f"Passed over column {position + 1}, which has no name.")
        elif header.key in merged:
            earlier, values = merged[header.key]
            both = f"columns {earlier!r} and {text!r}"
            if Header.parse(earlier).unit != header.unit:
                raise InputError(f"{table.name}: {both} have one name and two units; rename one")
            merged[header.key] = earlier, _merge(table, both, values, column)
            notes.append(f"Read {both} as one: they never disagree.")
        else:
            merged[header.key] = text, column
    headers = [text for text, _ in merged.values()]
    return replace(table, headers=headers, columns=[c for _, c in merged.values()]), notes


def _merge(table: Table, both: str, a: pa.ChunkedArray, b: pa.ChunkedArray) -> pa.ChunkedArray:
    if a.equals(b):
        return a
    if not (is_numeric(a.type) and is_numeric(b.type)):
        raise InputError(f"{table.name}: {both} have one name and differ; rename or remove one")
    x, y = floats(a), floats(b)
    differ = (x != y) & ~np.isnan(x) & ~np.isnan(y)
    if differ.any():
        raise table.error(first(differ), f"{both} have one name and differ; rename or remove one")
    return pa.chunked_array([np.fmax(x, y)])


def merge_rows(values: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One row for each run of rows that begins at `starts`, and which runs disagreed.

    A value beats a gap, and differing values give the midpoint of the least and the greatest.
    Unlike the first, the last or the mean, that depends neither on the order of the rows nor on
    how often one is repeated.
    """
    low, high = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
    differ = low < high
    with np.errstate(invalid="ignore"):  # infinities of both signs make a gap
        low[differ] = low[differ] / 2 + high[differ] / 2
    return low, differ if differ.ndim == 1 else np.logical_or.reduce(differ, axis=1)
