"""A table's columns as NumPy arrays of measurements, with NaN for gaps.

Arrow does the parsing, a column at a time, and rounds correctly.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from frnn.primitives.errors import InputError
from frnn.primitives.formatting import counted
from frnn.sources.tables.table import MAX_VALUES, Table, check_limit, first

GAPS = (
    "", "-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "?",
    "nan", "-nan", "+nan", "na", "n/a", "n.a.", "<na>", "nat", "null", "none", "missing", "\\n",
    "#n/a", "#na", "#div/0!", "#value!", "#num!", "#ref!", "#null!",
)  # fmt: skip
GROUP_MARKS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
OTHER_MARK = {".": ",", ",": "."}
TRIAL_ROWS = 100


def number_pattern(mark: str) -> str:
    """A number with this decimal mark, perhaps with grouped thousands or Fortran's exponent."""
    sign = "[-+\N{MINUS SIGN}]?"
    groups = "|".join(f"(?:[{group}][0-9]{{3}})+" for group in OTHER_MARK[mark] + GROUP_MARKS)
    whole = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{groups}))"
    digits = f"(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)"
    return f"^{sign}(?:{digits}(?:[eEdD]{sign}[0-9]+)?|[iI]nf|INF|[iI]nfinity)$"


def is_text(column: pa.ChunkedArray) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def parse_cells(table: Table, decimal: str | None) -> Table:
    """Make numbers of each text column that holds only numbers and gaps; trim the others."""
    texts = {i: column for i, column in enumerate(table.columns) if is_text(column)}
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        plain = dict(zip(texts, pool.map(_cast, texts.values()), strict=True))
    irregular = {i: _tidy(column) for i, column in texts.items() if plain[i] is None}
    mark = decimal or _decimal_mark(table, list(irregular.values()))
    columns = list(table.columns)
    for i, text in texts.items():
        if mark == "." and i not in irregular:
            columns[i] = plain[i]
        else:
            columns[i] = _parse(irregular[i] if i in irregular else _tidy(text), mark)
    return replace(table, columns=columns).without_blank_rows()


def numbers_and_words(text: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """Which cells are numbers, under the decimal mark that suits most, and which are words."""
    numbers = max((_matches(text, number_pattern(mark)) for mark in ".,"), key=np.count_nonzero)
    return numbers, text.is_valid().to_numpy() & ~numbers


def _matches(text: pa.ChunkedArray, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(text, pattern).fill_null(False).to_numpy()


def _tidy(text: pa.ChunkedArray) -> pa.ChunkedArray:
    text = pc.utf8_trim_whitespace(text)
    gap = pc.is_in(pc.ascii_lower(text), pa.array(GAPS, text.type))
    return pc.if_else(gap, None, text)


def _cast(text: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """The column as plainly written numbers, if that is what it holds."""
    for kind in (pa.int64(), pa.float64()):
        try:
            # Arrow fails only after trying every cell, so a few cells go first.
            text[:TRIAL_ROWS].cast(kind)
            return text.cast(kind)
        except pa.ArrowInvalid:
            continue
    return None


def _all_match(text: pa.ChunkedArray, pattern: str) -> bool:
    return all(
        pc.all(pc.match_substring_regex(cells, pattern), min_count=0).as_py()
        for cells in (text[:TRIAL_ROWS], text)
    )


def _parse(text: pa.ChunkedArray, mark: str) -> pa.ChunkedArray:
    if mark == "." and (numbers := _cast(text)) is not None:
        return numbers
    if _all_match(text, number_pattern(mark)):
        plain = pc.replace_substring_regex(text, f"[+{OTHER_MARK[mark]}{GROUP_MARKS}]", "")
        for written, meant in ((mark, "."), ("\N{MINUS SIGN}", "-"), ("d", "e"), ("D", "e")):
            plain = pc.replace_substring(plain, written, meant)
        return _cast(plain)
    if (numbers := _cast(text)) is not None:
        return numbers
    if _all_match(text, "(?i)^(true|false)$"):
        return pc.equal(pc.ascii_lower(text), "true")
    return text


def _decimal_mark(table: Table, irregular: list[pa.ChunkedArray]) -> str:
    """The decimal mark that some number proves, as 0,5 does. Alone, 1,234 could have either."""
    if not any(_matches(text, ",").any() and _mostly_numbers(text) for text in irregular):
        return "."
    needed, doubtful = set(), []
    for text in map(_tidy, filter(is_text, table.columns)):
        by_point, by_comma = (_matches(text, number_pattern(mark)) for mark in ".,")
        if np.count_nonzero(by_point | by_comma) * 2 < len(text) - text.null_count:
            continue
        fits_only = {".": by_point & ~by_comma, ",": by_comma & ~by_point}
        own = {mark for mark, cells in fits_only.items() if cells.any()}
        needed |= own
        either = by_point & by_comma & _matches(text, "[.,]")
        if either.any() and not own:
            doubtful.append((first(either), text[first(either)].as_py()))
    if len(needed) != 1 and doubtful:
        row, cell = min(doubtful)
        raise table.error(
            row,
            f"the mark in {cell!r} could be for decimals or for thousands; "
            "set decimal=',' or decimal='.' to name the decimal mark",
        )
    return "," if "," in needed else "."


def _mostly_numbers(text: pa.ChunkedArray) -> bool:
    is_number, is_word = numbers_and_words(text[: 100 * TRIAL_ROWS])
    return bool(is_number.sum() >= is_word.sum())


def is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)


def floats(column: pa.ChunkedArray) -> np.ndarray:
    """The column as float64, except that float32 is kept, to halve the memory of a large table."""
    kind = pa.float32() if column.type == pa.float32() else pa.float64()
    return column.cast(kind, safe=False).to_numpy()


def numbers(table: Table, header: str) -> np.ndarray:
    """The (rows,) values of a column that must hold numbers."""
    column = table[header]
    if is_text(column):
        raise _stray_word(table, header, numbers_and_words(column)[1])
    if not is_numeric(column.type):
        raise InputError(f"{table.name}: column {header!r} holds {column.type}, not numbers")
    return floats(column)


def signal(table: Table, header: str) -> np.ndarray | None:
    """The (rows,) or (rows, channels) values of a column, or None if it does not hold numbers."""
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
    check_limit(place, len(column) * channels, MAX_VALUES, "values")
    flat = floats(pc.list_flatten(column))
    profile = np.full((len(column), channels), np.nan, flat.dtype)
    profile[filled] = flat.reshape(-1, channels)
    return profile
