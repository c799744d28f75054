"""Readers: shots in whatever format they were saved, recognised by content."""

from frnn.sources.formats import open_frame, open_source, read_table
from frnn.sources.headers import find_column
from frnn.sources.source import Columns, ReadOptions, Source

__all__ = [
    "Columns",
    "ReadOptions",
    "Source",
    "find_column",
    "open_frame",
    "open_source",
    "read_table",
]
