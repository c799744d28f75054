"""Formats numbers, names and log lines for people to read."""

import logging
import sys
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any


def percent(share: float) -> str:
    """Format a share to a tenth of a percent, so that 5.4% does not appear to meet a 5% limit."""
    points = 100 * share
    if 0 < points < 0.1:
        return f"{points:.1g}%"
    return f"{min(points, 99.9) if share < 1 else points:.1f}".removesuffix(".0") + "%"


def milliseconds(seconds: float) -> str:
    """Format to a hundredth of a millisecond, and a shorter time than one to four decimals."""
    decimals = 4 if abs(seconds) < 1e-3 else 2
    # Adding zero turns the -0.0 of an alarm on the disruption's own step into 0.0.
    return f"{round(1000 * seconds, decimals) + 0.0:g} ms"


def shortened(name: str, length: int = 36) -> str:
    """Fit a name on one line. It is cut in the middle, because related names differ at the ends."""
    name = " ".join(name.split())
    return name if len(name) <= length else f"{name[: length // 2]}…{name[-length // 2 :]}"


def bare(name: str) -> str:
    """A name's letters and digits in lower case, by which `C-Mod` and `cmod` compare equal."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return "".join(filter(str.isalnum, folded)) or folded


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Sequence[object], most: int = 4) -> str:
    """Join the first `most` names, and say how many more there are."""
    shown = ", ".join(map(str, names[:most]))
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def tally(counts: Mapping[str, int]) -> str:
    """Return, for example, "349 disruptive, 312 clean". Counts of zero are left out."""
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)


def with_interval(metrics: Mapping[str, Any], key: str, form: str = "{:.3f}") -> str:
    value, low, high = map(form.format, [metrics[key], *metrics[f"{key}_interval"]])
    return f"{value} ({low} to {high})"


def aligned(rows: list[list[str]], first: Callable[[str, int], str] = str.rjust) -> list[str]:
    """The lines of a table. `first` justifies its first column, and the rest are flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = ([first(row[0], widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows)
    return ["  ".join(row).rstrip() for row in cells]


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        return prefix + record.getMessage()


@contextmanager
def log_to_stderr(quiet: bool = False) -> Iterator[None]:
    """Send our log to standard error, unless the program has set up logging of its own."""
    logger = logging.getLogger("frnn")
    handler, level = logging.StreamHandler(sys.stderr), logger.level
    handler.setFormatter(_PlainFormatter())
    if not logger.hasHandlers():
        logger.addHandler(handler)
    logger.setLevel(logging.WARNING if quiet else level or logging.INFO)
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)
