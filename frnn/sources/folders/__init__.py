"""A lab's own files: a folder of tables, or a folder for each shot with a file for each signal."""

from pathlib import Path

from frnn.primitives.errors import InputError
from frnn.sources.folders.shot_folders import open_shot_folders
from frnn.sources.folders.table_folder import open_lone_table, open_table_folder
from frnn.sources.source import ReadOptions, Source

__all__ = ["open_folder", "open_lone_table"]


def open_folder(path: Path, options: ReadOptions) -> Source:
    source = open_shot_folders(path, options) or open_table_folder(path, options)
    if source is None:
        raise InputError(
            f"{path}: is a folder without shots in a known layout: tables, "
            "a numbered folder for each shot, an FRNN signal tree or an archive"
        )
    return source
