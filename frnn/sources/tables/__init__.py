"""Tables as people save them, and the long layout: one row for each shot and time."""

from frnn.sources.tables.files import open_frame, read_table
from frnn.sources.tables.table import find_column

__all__ = ["find_column", "open_frame", "read_table"]
