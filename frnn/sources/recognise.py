"""Which reader a source needs, decided by its content and never by its name."""

from pathlib import Path
from typing import Any

from frnn.sources.source import ReadOptions, Source
from frnn.sources.tables import open_frame, open_table


def open_source(path: Path, options: ReadOptions) -> Source:
    """The shots in a file or folder."""
    return open_table(path, options)


def open_memory(data: Any, options: ReadOptions) -> Source:
    """The shots in a Python object."""
    return open_frame(data, options)
