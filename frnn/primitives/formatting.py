"""How numbers, names and log lines are written for people."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


def percent(share: float) -> str:
    """To a tenth of a point, so that 5.4% is not taken for a budget of 5% met."""
    points = 100 * share
    if 0 < points < 0.1:
        return f"{points:.1g}%"
    return f"{min(points, 99.9) if share < 1 else points:.1f}".removesuffix(".0") + "%"


def milliseconds(seconds: float) -> str:
    # Adding zero turns the -0.0 of an alarm on the disruption's own step into 0.0.
    return f"{round(1000 * seconds, 2) + 0.0:g} ms"


def shortened(name: str, length: int = 36) -> str:
    """On one line, and cut in the middle, since names of a family differ at either end."""
    name = " ".join(name.split())
    return name if len(name) <= length else f"{name[: length // 2]}…{name[-length // 2 :]}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Sequence[object], most: int = 4) -> str:
    """The first few, and how many more there are."""
    shown = ", ".join(map(str, names[:most]))
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


class _Plain(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "warning: " * (record.levelno >= logging.WARNING) + record.getMessage()


@contextmanager
def log_to_stderr(quiet: bool = False) -> Iterator[None]:
    """Send our log to standard error, unless the program has set up logging of its own."""
    logger = logging.getLogger("frnn")
    handler, level = logging.StreamHandler(sys.stderr), logger.level
    handler.setFormatter(_Plain())
    if not logger.hasHandlers():
        logger.addHandler(handler)
    logger.setLevel(logging.WARNING if quiet else level or logging.INFO)
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)
