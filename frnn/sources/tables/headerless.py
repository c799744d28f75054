"""Finding the layout of a file of numbers, which may have a header but seldom does."""

from frnn.sources.tables.layout import (
    DELIMITERS,
    NUMBER,
    Layout,
    Line,
    holds_units,
    split_line,
    usual_width,
    with_units,
)


def find_numeric_layout(texts: list[str]) -> Layout:
    """The rows begin at the first line that begins with a number.

    Without a header the columns are called 1, 2 and so on, and `header_line` is None.
    """
    readings = {mark: [split_line(text, mark) for text in texts] for mark in DELIMITERS}
    delimiter = max(readings, key=lambda mark: _merit(readings[mark]))
    lines = readings[delimiter]
    first_row = next((i for i, line in enumerate(lines) if _is_row(line)), len(lines))
    rows = [line for line in lines[first_row:] if not line.comment]
    width = max(1, usual_width(rows))
    while first_row and _is_mistyped(lines[first_row - 1], width):
        first_row -= 1
    filled = max((_filled(row) for row in rows if len(row.cells) == width), default=0) or width

    at = first_row - 1
    has_units = at > 0 and holds_units(lines[at]) and _names_columns(lines[at - 1], filled, width)
    at -= has_units
    if at < 0 or not _names_columns(lines[at], filled, width):
        return Layout(delimiter, [str(i + 1) for i in range(filled)], None, first_row, width)
    headers = lines[at].cells[: _filled(lines[at])]
    if has_units:
        headers = with_units(headers, lines[at + 1].cells)
    return Layout(delimiter, headers, at, first_row, width)


def _merit(lines: list[Line]) -> tuple[int, int]:
    """Rows that split into numbers alone, then numbers. A space in one suggests that it is two."""
    rows = [line for line in lines if _is_row(line) and not line.words and _filled(line) > 1]
    whole = sum(not any(" " in cell for cell in row.cells) for row in rows)
    return whole, sum(line.numbers for line in lines if not line.comment)


def _is_row(line: Line) -> bool:
    """A line of numbers and gaps counts too, so that a first row without its time is not lost."""
    if line.comment or not line.numbers:
        return False
    return not line.words or bool(NUMBER.match(line.cells[0]))


def _is_mistyped(line: Line, width: int) -> bool:
    """A digit in the first cell betrays a row, which must be refused and not taken for a title."""
    fits = not line.comment and line.numbers > 0 and len(line.cells) == width
    return fits and any(map(str.isdigit, line.cells[0]))


def _filled(line: Line) -> int:
    """Cells up to the last that is not blank."""
    return max((i + 1 for i, cell in enumerate(line.cells) if cell), default=0)


def _names_columns(line: Line, filled: int, width: int) -> bool:
    return bool(line.words) and filled <= _filled(line) <= width
