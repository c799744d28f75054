"""The formats of fusion databases: DisruptionPy, JDDB, FAIR-MAST and IMAS."""

from pathlib import Path

from frnn.sources.archives import disruption_py
from frnn.sources.archives.containers import open_root
from frnn.sources.archives.recognise import format_of, open_file, open_folder
from frnn.sources.source import ReadOptions, Source

__all__ = ["open_archive"]


def open_archive(path: Path, options: ReadOptions) -> Source | None:
    """The shots in a file, a Zarr store or a folder of either; None if it is in another format."""
    found = format_of(path)
    if found is None:
        return open_folder(path, options) if path.is_dir() else None
    if found is disruption_py.FORMAT:
        with open_root(path) as root:
            if disruption_py.is_table(root):
                return disruption_py.open_dataset(root, options)
    return open_file(found, path, options)
