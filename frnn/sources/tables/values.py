"""A table's columns as NumPy arrays of measurements, with NaN for gaps."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from frnn.primitives.errors import InputError
from frnn.primitives.wording import counted
from frnn.sources.tables import limits
from frnn.sources.tables.cells import is_text, numbers_and_words
from frnn.sources.tables.table import Table, first


def is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)


def floats(column: pa.ChunkedArray) -> np.ndarray:
    """float32 stays so, to halve the memory of a large table."""
    kind = pa.float32() if column.type == pa.float32() else pa.float64()
    return column.cast(kind, safe=False).to_numpy()


def numbers(table: Table, header: str) -> np.ndarray:
    """(rows,) from a column that must hold numbers."""
    column = table[header]
    if is_text(column):
        raise _stray_word(table, header, numbers_and_words(column)[1])
    if not is_numeric(column.type):
        raise InputError(f"{table.name}: column {header!r} holds {column.type}, not numbers")
    return floats(column)


def signal(table: Table, header: str) -> np.ndarray | None:
    """(rows,) or (rows, channels); None for a column of something other than numbers."""
    column = table[header]
    kind = column.type
    if is_numeric(kind):
        return floats(column)
    if is_text(column):
        is_number, is_word = numbers_and_words(column)
        if np.count_nonzero(is_number) >= np.count_nonzero(is_word):
            raise _stray_word(table, header, is_word)
    lists = pa.ListType | pa.LargeListType | pa.FixedSizeListType
    if isinstance(kind, lists) and is_numeric(kind.value_type):
        return _profile(table, header)
    return None


def _stray_word(table: Table, header: str, is_word: np.ndarray) -> InputError:
    row = first(is_word)
    word = table[header][row].as_py()
    return table.error(row, f"column {header!r} holds {word!r:.60}, which is not a number")


def _profile(table: Table, header: str) -> np.ndarray | None:
    """A row with no list, or an empty one, is a gap in every channel."""
    column = table[header]
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    filled = lengths > 0
    if not filled.any():
        return None
    channels = int(lengths[first(filled)])
    ragged = filled & (lengths != channels)
    if ragged.any():
        raise table.error(
            first(ragged),
            f"profile {header!r} has {counted(lengths[first(ragged)], 'channel')}, "
            f"where {table.place(first(filled))} has {channels}",
        )
    place = f"{table.name}, profile {header!r}"
    limits.check_limit(place, len(column) * channels, limits.VALUES, "values")
    flat = floats(pc.list_flatten(column))
    profile = np.full((len(column), channels), np.nan, flat.dtype)
    profile[filled] = flat.reshape(-1, channels)
    return profile
