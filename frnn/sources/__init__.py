"""Readers of shots, one for each format. `recognise.py` picks the reader by a source's content."""

from frnn.sources.recognise import labelled, open_memory, open_source
from frnn.sources.source import Columns, ReadOptions, Source
from frnn.sources.tables.load import read_table
from frnn.sources.tables.long_table import open_frame
from frnn.sources.tables.table import find_column

__all__ = [
    "Columns",
    "ReadOptions",
    "Source",
    "find_column",
    "labelled",
    "open_frame",
    "open_memory",
    "open_source",
    "read_table",
]
