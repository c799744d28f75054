"""Which shot each row of a table belongs to, and the day it was run."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from frnn.primitives.errors import InputError
from frnn.primitives.shot import UNNAMED_MACHINE
from frnn.sources.tables.headers import bare
from frnn.sources.tables.table import Table, first
from frnn.sources.tables.values import numbers

DATE_FORMATS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d"),
    *("%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%d %b %Y", "%d-%b-%Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"),
)
TIME_OF_DAY = r"[T ]\d{1,2}:\d\d.*"


def shot_numbers(table: Table, header: str) -> np.ndarray:
    """(rows,) int64, refused where they have lost digits, since shots would merge unseen."""
    column = table[header]
    if pa.types.is_signed_integer(column.type) and not column.null_count:
        return column.to_numpy().astype(np.int64, copy=False)
    values = numbers(table, header)
    if np.isnan(values).any():
        raise table.error(first(np.isnan(values)), f"column {header!r} is empty")
    broken = values != np.floor(values)
    if broken.any():
        raise table.error(first(broken), f"shot {values[first(broken)]} is not a whole number")
    inexact = np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1)
    if inexact.any():
        raise table.error(
            first(inexact),
            f"shot {values[first(inexact)]:.0f} has more digits than {values.dtype} holds; "
            "save shot numbers as integers",
        )
    if pa.types.is_floating(column.type) and values.min() > 1e9 and not (values % 1e4).any():
        raise table.error(
            0,
            f"shot numbers such as {values[0]:.5E} seem to have been rounded, as spreadsheets do; "
            "save them with all their digits",
        )
    return values.astype(np.int64)


def machines(table: Table, header: str | None, default: str | None) -> tuple[np.ndarray, list[str]]:
    """Sorted names, one for each machine however spelt, and each row's index into them."""
    if header is None or table[header].null_count == len(table.places):
        return np.zeros(len(table.places), np.int32), [default or UNNAMED_MACHINE]
    text = _text(table, header)
    if text.null_count and not default:
        raise table.error(
            first(text.is_null().to_numpy()),
            f"column {header!r} is empty; fill it, or set machine=NAME for such rows",
        )
    codes, written = _encode(text.fill_null(default or ""))
    spelling = {bare(name): name for name in sorted(written, reverse=True)}
    names = sorted(spelling.values())
    position = {bare(name): i for i, name in enumerate(names)}
    return np.array([position[bare(name)] for name in written], np.int32)[codes], names


def days(table: Table, header: str) -> tuple[np.ndarray | None, list[str]]:
    """(rows,) datetime64[D]; or None and a note, as only a split by date needs them."""
    codes, written = _encode(_text(table, header).fill_null(""))
    text = pd.Series(written, dtype=object).str.replace(TIME_OF_DAY, "", regex=True)
    given = (text != "").to_numpy()
    readings = [_read_dates(text, format) for format in DATE_FORMATS]
    best = min(readings, key=lambda reading: np.count_nonzero(np.isnat(reading)))
    doubtful, cause = given & np.isnat(best), "is not a date like the others"
    if not doubtful.any():
        cause = "could have the day or the month first"
        for reading in readings:
            if not np.isnat(reading[given]).any():
                doubtful |= given & (reading != best)
    if not doubtful.any():
        return best[codes], []
    row = first(doubtful[codes])
    return None, [
        f"Passed over the dates: {written[codes[row]]!r:.60} on {table.place(row)} {cause}; "
        "write them as 2024-12-31."
    ]


def _read_dates(text: pd.Series, format: str) -> np.ndarray:
    """NaT where the format does not fit, or fits by chance, as 150811 does the year 1508."""
    dates = pd.to_datetime(text, format=format, errors="coerce")
    return dates.where(dates.dt.year.between(1950, 2200)).to_numpy().astype("datetime64[D]")


def _text(table: Table, header: str) -> pa.ChunkedArray:
    try:
        return table[header].cast(pa.large_string())
    except pa.ArrowException as error:
        kind = table[header].type
        raise InputError(f"{table.name}: column {header!r} holds {kind}, not text") from error


def _encode(text: pa.ChunkedArray) -> tuple[np.ndarray, list[str]]:
    distinct = text.unique()
    return pc.index_in(text, distinct).to_numpy(), distinct.to_pylist()
