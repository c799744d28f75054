"""Log lines for people."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class _Plain(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "warning: " * (record.levelno >= logging.WARNING) + record.getMessage()


@contextmanager
def narrate(quiet: bool = False) -> Iterator[None]:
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
