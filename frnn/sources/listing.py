"""What a folder holds, without the files that operating systems and editors leave in it."""

import os
from pathlib import Path
from typing import NamedTuple

from frnn.primitives.errors import InputError

_LITTER = ("thumbs.db", "desktop.ini", "__macosx", "__pycache__", "_success")
_DOCUMENTS = (
    *(".md", ".rst", ".pdf", ".html", ".png", ".jpg", ".jpeg", ".svg", ".log"),
    *(".yaml", ".yml", ".json", ".toml", ".py", ".ipynb", ".m", ".sh", ".bak", ".crc"),
)


class Listing(NamedTuple):
    folders: list[str]
    files: list[str]
    """Sorted names. A broken link counts as a file, so that reading it reports it."""


def listing(folder: Path) -> Listing:
    found = Listing([], [])
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                name = entry.name.casefold()
                if not (name.startswith((".", "~$")) or name.endswith("~") or name in _LITTER):
                    (found.folders if entry.is_dir() else found.files).append(entry.name)
    except OSError as error:
        raise InputError(f"{folder}: cannot be read: {error.strerror}") from error
    return Listing(sorted(found.folders), sorted(found.files))


def data_files(names: list[str]) -> list[str]:
    """Without the notes, plots and scripts that people keep beside their data."""
    return [
        name
        for name in names
        if not name.casefold().endswith(_DOCUMENTS)
        and not name.casefold().startswith(("readme", "licen", "notes."))
    ]
