"""Shots in NumPy arrays: the columns of a long table, or a set of columns for each shot."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from frnn.primitives.errors import InputError
from frnn.sources.combined import Combined
from frnn.sources.labels.lists import TIME_NAMES
from frnn.sources.source import ReadOptions, Source
from frnn.sources.tables import find_column, limits
from frnn.sources.tables.frame import to_arrow, typed_table
from frnn.sources.tables.headers import Header, bare
from frnn.sources.tables.long_table import LongTable
from frnn.sources.tables.timing import PER_SECOND

FORMAT = "arrays"


def open_arrays(data: Mapping[Any, Any] | np.ndarray, options: ReadOptions) -> Source:
    """The arrays are neither changed nor referred to again."""
    if not isinstance(data, Mapping) or not any(map(_is_table, data.values())):
        return open_columns(_columns(data, "the arrays"), options, "the arrays")
    parts = {}
    for key, shot in data.items():
        name = f"the arrays of shot {key}"
        machine, number = key if isinstance(key, tuple) and len(key) == 2 else (None, key)
        columns = _columns(shot, name) | {options.columns.shot: number}
        columns |= {options.columns.machine: machine} if machine else {}
        parts[name] = open_columns(columns, options, name)
    return Combined(FORMAT, parts)


def open_columns(
    columns: Mapping[str, Any],
    options: ReadOptions,
    name: str,
    format: str = FORMAT,
    coordinates: Mapping[str, np.ndarray] | None = None,
) -> LongTable:
    """From arrays of (rows,) or (rows, channels), and single values that hold for every row."""
    limits.check_limit(name, len(columns), limits.COLUMNS, "columns")
    arrays = {header: _array(name, header, column) for header, column in columns.items()}
    lengths = {header: len(array) for header, array in arrays.items() if array.ndim}
    time = find_column(lengths, options.columns.time)
    if time is None:
        raise InputError(f"{name}: has no array {options.columns.time!r}; set columns.time")
    for header, length in lengths.items():
        if length != lengths[time]:
            raise InputError(
                f"{name}: {header!r} has {length:,} rows, where {time!r} has {lengths[time]:,}"
            )
    arrays = _with_countdown(name, arrays, time, options)
    cells = [_to_arrow(array, lengths[time]) for array in arrays.values()]
    return LongTable(
        typed_table(name, format, list(arrays), cells, options.decimal), options, coordinates
    )


def is_disruption_time(header: str) -> bool:
    return bare(Header.parse(header).name) in map(bare, TIME_NAMES)


def _is_table(data: Any) -> bool:
    structured = isinstance(data, np.ndarray) and data.dtype.names is not None
    return structured or isinstance(data, Mapping | pd.DataFrame)


def _columns(data: Any, name: str) -> dict[str, Any]:
    if not _is_table(data):
        raise InputError(f"{name}: should have named columns, as a dict or a structured array does")
    if isinstance(data, np.ndarray):
        return {header: data[header] for header in data.dtype.names or ()}
    if isinstance(data, pd.DataFrame) and any(data.index.names):
        data = data.reset_index(allow_duplicates=True)
    return {str(header): column for header, column in data.items()}


def _array(name: str, header: str, column: Any) -> np.ndarray:
    try:
        if np.ma.is_masked(column):
            column = column.astype(np.float64).filled(np.nan)
        array = np.asarray(np.nan if column is None else column)
    except (ValueError, TypeError) as error:
        raise InputError(f"{name}: {header!r} is not an array of one shape: {error}") from error
    if array.ndim > 2 or (array.ndim == 2 and (array.dtype.kind not in "biuf" or not array.size)):
        raise InputError(
            f"{name}: {header!r} should be numbers of shape (rows,) or (rows, channels), "
            f"not {array.dtype} of {array.shape}"
        )
    return array[:, 0] if array.shape[1:] == (1,) else array


def _with_countdown(
    name: str, arrays: dict[str, np.ndarray], time: str, options: ReadOptions
) -> dict[str, np.ndarray]:
    """A disruption time is a label, never a signal. Negative or NaN, it marks a clean shot."""
    header = next(filter(is_disruption_time, arrays), None)
    if header is None:
        return arrays
    rest = {other: array for other, array in arrays.items() if not is_disruption_time(other)}
    if find_column(arrays, options.columns.label):
        return rest
    if any(arrays[h].dtype.kind not in "iuf" or arrays[h].ndim > 1 for h in (header, time)):
        raise InputError(f"{name}: {header!r} and {time!r} should be plain numbers")
    unit = Header.parse(time).unit.casefold() or options.time_unit or "s"
    own = Header.parse(header).unit.casefold() or unit
    if PER_SECOND.get(own) != PER_SECOND.get(unit):
        raise InputError(f"{name}: {header!r} is not in the unit of {time!r}")
    disruption = np.where(arrays[header] >= 0, arrays[header].astype(np.float64), np.nan)
    return rest | {options.columns.label: disruption - arrays[time]}


def _to_arrow(array: np.ndarray, rows: int) -> pa.ChunkedArray:
    if array.ndim == 2:
        flat = array.astype(np.float32 if array.dtype == np.float32 else np.float64).ravel()
        return pa.chunked_array([pa.FixedSizeListArray.from_arrays(flat, array.shape[1])])
    return to_arrow(pd.Series(array if array.ndim else array.repeat(rows)))
