"""Columns of text to columns of numbers, however the numbers and the gaps are spelt.

Arrow does the parsing, a column at a time, and rounds correctly.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from frnn.sources.table import Table, first

GAPS = (
    *("", "-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "?"),
    *("nan", "-nan", "+nan", "na", "n/a", "n.a.", "<na>", "nat", "null", "none", "missing", "\\n"),
    *("#n/a", "#na", "#div/0!", "#value!", "#num!", "#ref!", "#null!"),
)
GROUP_MARKS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
OTHER_MARK = {".": ",", ",": "."}
TRIAL_ROWS = 100


def number_pattern(mark: str) -> str:
    """A number with this decimal mark, perhaps with grouped thousands or Fortran's exponent."""
    sign = "[-+\N{MINUS SIGN}]?"
    whole = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{OTHER_MARK[mark]}{GROUP_MARKS}][0-9]{{3}})+)"
    digits = f"(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)"
    return f"^{sign}(?:{digits}(?:[eEdD]{sign}[0-9]+)?|[iI]nf|INF|[iI]nfinity)$"


def is_text(column: pa.ChunkedArray) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def parse_cells(table: Table, decimal: str | None) -> Table:
    """Make numbers of each text column that holds only numbers and gaps; trim the others."""
    texts = {i: column for i, column in enumerate(table.columns) if is_text(column)}
    plain = {i: _cast(column) for i, column in texts.items()} if decimal != "," else {}
    awkward = {i: _tidy(column) for i, column in texts.items() if plain.get(i) is None}
    mark = decimal or _decimal_mark(table, list(awkward.values()))
    columns = list(table.columns)
    for i, text in texts.items():
        if mark == "." and i not in awkward:
            columns[i] = plain[i]
        else:
            columns[i] = _parse(awkward[i] if i in awkward else _tidy(text), mark)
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


def _all(mask: pa.ChunkedArray) -> bool:
    return pc.all(mask, min_count=0).as_py()


def _parse(text: pa.ChunkedArray, mark: str) -> pa.ChunkedArray:
    if mark == "." and (numbers := _cast(text)) is not None:
        return numbers
    if _all(pc.match_substring_regex(text, number_pattern(mark))):
        plain = pc.replace_substring_regex(text, f"[+{OTHER_MARK[mark]}{GROUP_MARKS}]", "")
        for written, meant in ((mark, "."), ("\N{MINUS SIGN}", "-"), ("d", "e"), ("D", "e")):
            plain = pc.replace_substring(plain, written, meant)
        return _cast(plain)
    if (numbers := _cast(text)) is not None:
        return numbers
    lowered = pc.ascii_lower(text)
    if _all(pc.match_substring_regex(lowered, "^(true|false)$")):
        return pc.equal(lowered, "true")
    return text


def _decimal_mark(table: Table, texts: list[pa.ChunkedArray]) -> str:
    """A comma if some number needs it to be, as 0,5 does. 1,234 alone could be either."""
    doubtful = None
    for text in texts:
        with_comma = _matches(text, ",")
        if not with_comma.any():
            continue
        if np.count_nonzero(numbers_and_words(text)[1]) * 2 > len(text) - text.null_count:
            continue
        by_point, by_comma = (_matches(text, number_pattern(mark)) for mark in ".,")
        if np.count_nonzero(by_comma) > np.count_nonzero(by_point):
            return ","
        if (with_comma & by_point & by_comma).any():
            doubtful = text, first(with_comma & by_point & by_comma)
    if doubtful is None or _needs_point(table):
        return "."
    text, row = doubtful
    raise table.error(
        row,
        f"the comma in {text[row].as_py()!r} could mark decimals or thousands; "
        "set decimal=',' or decimal='.' to name the decimal mark",
    )


def _needs_point(table: Table) -> bool:
    texts = (_tidy(column) for column in table.columns if is_text(column))
    return any(
        (_matches(text, number_pattern(".")) & ~_matches(text, number_pattern(","))).any()
        for text in texts
    )
