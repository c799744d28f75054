"""Finding the delimiter and the header of a text table from its first lines."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from frnn.sources.tables.bookkeeping import PER_SECOND
from frnn.sources.tables.table import GAPS, number_pattern

WHITESPACE = " "
DELIMITERS = ("\t", ";", ",", "|", WHITESPACE)
COMMENT = r'^[ \t]*"?(?:#+|%+|//)'
SPREADSHEET_ERROR = r'^[ \t]*"?#(?:N/A|NA\b|DIV/0!|VALUE!|NUM!|REF!|NULL!)'
NUMBER = re.compile(f"{number_pattern('.')}|{number_pattern(',')}")
# Between spaces, a cell is quoted or is one word, and a unit in brackets belongs to it.
SPACED_CELL = re.compile(r'"([^"]*)"|(\S+(?: ?[\[(][^\[\]()]{0,40}[\])])?)')


@dataclass(frozen=True)
class Layout:
    delimiter: str
    headers: list[str]
    """The names up to the last that is not blank. It is empty if the table has no header."""
    header_line: int | None
    first_row: int
    """This and `header_line` are indices into the lines that were examined."""
    width: int
    """The cells in a row. With trailing delimiters there are more than there are headers."""


class Line(NamedTuple):
    cells: list[str]
    comment: bool
    numbers: int
    words: int


def find_layout(lines: list[str]) -> Layout:
    """Choose the delimiter by which the header best matches the rows and most cells are numbers."""
    readings = [_reading(lines, delimiter) for delimiter in DELIMITERS]
    return max(readings, key=lambda reading: reading[0])[1]


def _reading(texts: list[str], delimiter: str) -> tuple[tuple[int, ...], Layout]:
    lines = [split_line(text, delimiter) for text in texts]
    rows = [line for line in lines if not line.comment]
    numbers = sum(row.numbers for row in rows)
    at = _header_line(lines, usual_width([row for row in rows if row.numbers] or rows))
    if at is None:
        return (False, False, False, numbers), Layout(delimiter, [], 0, 0, 0)

    headers, first_row = lines[at].cells, at + 1
    if first_row < len(lines) and holds_units(lines[first_row]):
        headers, first_row = with_units(headers, lines[first_row].cells), first_row + 1
    headers = headers[: _filled(headers)]
    body = [line for line in lines[first_row:] if not line.comment]
    width = usual_width(body, preferred=len(headers))
    several = len(headers) > 1
    may_trail = delimiter != WHITESPACE and width > len(headers)
    fits = several and (width == len(headers) or may_trail or not body)
    # Commas and spaces occur within numbers and dates too, so they count for less.
    distinctive = fits and numbers > 0 and delimiter not in (",", WHITESPACE)
    quality = (fits, distinctive, several, numbers)
    return quality, Layout(delimiter, headers, at, first_row, max(width, len(headers)))


def split_line(text: str, delimiter: str) -> Line:
    mark = None if re.match(SPREADSHEET_ERROR, text) else re.match(COMMENT, text)
    if mark:
        text = ('"' if '"' in mark[0] else "") + text[mark.end() :]
    if delimiter == WHITESPACE:
        cells = [quoted or word for quoted, word in SPACED_CELL.findall(text)]
    else:
        try:
            cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            cells = [text]
    cells = [cell.strip() for cell in cells]
    numbers = sum(bool(NUMBER.match(cell)) for cell in cells)
    filled = sum(cell.lower() not in GAPS for cell in cells)
    return Line(cells, bool(mark), numbers, filled - numbers)


def usual_width(rows: list[Line], preferred: int = 0) -> int:
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width == preferred), default=0)


def _header_line(lines: list[Line], width: int) -> int | None:
    """The index of the line that has most words, counted up to a row's width.

    Of equals the last is taken, since titles stand above the header. A line with a digit in its
    first cell is not taken, as it is probably a row with a mistyped number.
    """
    rows = [i for i, line in enumerate(lines) if not line.comment]
    if not rows:
        return None
    words = {i: min(lines[i].words, width) for i in rows}
    best = max(rows, key=words.__getitem__)
    for i in rows[rows.index(best) + 1 :]:
        if (lines[i].numbers and len(lines[i].cells) >= width) or holds_units(lines[i]):
            break
        if words[i] == words[best] and not re.search(r"\d", lines[i].cells[0]):
            best = i
    data = [i for i in rows if lines[i].numbers and len(lines[i].cells) == width]
    if best not in data or any(words[i] < words[best] for i in data[:5]):
        return best
    # That was a row of data. NumPy writes the header as a comment.
    above = [i for i in range(data[0]) if lines[i].comment and len(lines[i].cells) == width]
    return next((i for i in reversed(above) if not holds_units(lines[i])), None)


def holds_units(line: Line) -> bool:
    return not line.numbers and any(cell.strip("[]()") in PER_SECOND for cell in line.cells)


def with_units(headers: list[str], cells: list[str]) -> list[str]:
    units = [cell.strip("[]()-") and cell.strip("[]()") for cell in cells[: len(headers)]]
    pairs = zip_longest(headers, units)
    return [f"{name} [{unit}]" if name and unit else name for name, unit in pairs]


def find_numeric_layout(texts: list[str]) -> Layout:
    """The layout of a file whose rows start at the first line that begins with a number.

    Without a header the columns are called 1, 2 and so on, and `header_line` is None.
    """
    readings = {mark: [split_line(text, mark) for text in texts] for mark in DELIMITERS}
    delimiter = max(readings, key=lambda mark: _quality(readings[mark]))
    lines = readings[delimiter]
    first_row = next((i for i, line in enumerate(lines) if _is_row(line)), len(lines))
    rows = [line for line in lines[first_row:] if not line.comment]
    width = max(1, usual_width(rows))
    while first_row and _is_mistyped(lines[first_row - 1], width):
        first_row -= 1
    filled = max((_filled(row.cells) for row in rows if len(row.cells) == width), default=0)
    filled = filled or width

    at = first_row - 1
    has_units = at > 0 and holds_units(lines[at]) and _names_columns(lines[at - 1], filled, width)
    at -= has_units
    if at < 0 or not _names_columns(lines[at], filled, width):
        return Layout(delimiter, [str(i + 1) for i in range(filled)], None, first_row, width)
    headers = lines[at].cells[: _filled(lines[at].cells)]
    if has_units:
        headers = with_units(headers, lines[at + 1].cells)
    return Layout(delimiter, headers, at, first_row, width)


def _quality(lines: list[Line]) -> tuple[int, int]:
    """Count the rows that split into numbers without spaces in them, and then all numbers."""
    rows = [line for line in lines if _is_row(line) and not line.words and _filled(line.cells) > 1]
    whole = sum(not any(" " in cell for cell in row.cells) for row in rows)
    return whole, sum(line.numbers for line in lines if not line.comment)


def _is_row(line: Line) -> bool:
    """A line of numbers and gaps counts too, so that a first row without its time is not lost."""
    if line.comment or not line.numbers:
        return False
    return not line.words or bool(NUMBER.match(line.cells[0]))


def _is_mistyped(line: Line, width: int) -> bool:
    """A line with a digit in its first cell is a bad row, and must not be taken for a title."""
    fits = not line.comment and line.numbers > 0 and len(line.cells) == width
    return fits and any(map(str.isdigit, line.cells[0]))


def _filled(cells: list[str]) -> int:
    """How many cells there are up to the last that is not blank."""
    return max((i + 1 for i, cell in enumerate(cells) if cell), default=0)


def _names_columns(line: Line, filled: int, width: int) -> bool:
    return bool(line.words) and filled <= _filled(line.cells) <= width
