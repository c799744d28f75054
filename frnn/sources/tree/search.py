"""Finding the machines, signals and shot lists of a tree, from whichever level is given."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from frnn.primitives.shot import UNNAMED_MACHINE
from frnn.sources.listing import data_files, listing
from frnn.sources.shot_index import SHOT_DIGITS
from frnn.sources.tree.catalogue import catalogue

SIGNAL_DATA, SHOT_LISTS = "signal_data", "shot_lists"
_SHOT_FILE = re.compile(rf"(0|[1-9][0-9]{{0,{SHOT_DIGITS - 1}}})\.txt")
_DEEPEST = 8


def machine_folders(path: Path, machine: str | None) -> dict[str, Path]:
    """By the machine's name. `path` is the root, `signal_data` or a machine's own folder."""
    known = catalogue()
    if (path / SIGNAL_DATA).is_dir():
        path = path / SIGNAL_DATA
    place = _named(path)
    if place.parent.name == SIGNAL_DATA or known.key(place.name) in known.machines:
        return {place.name: path}
    inner = [name for name in listing(path).folders if name != SHOT_LISTS]
    if place.name == SIGNAL_DATA or all(known.key(name) in known.machines for name in inner):
        return {name: path / name for name in inner}
    return {machine or UNNAMED_MACHINE: path}


def signal_folders(machine: Path) -> Iterator[tuple[str, list[int]]]:
    """Each path under a machine's folder that holds shots, with their numbers."""
    waiting: list[tuple[tuple[str, ...], tuple[Path, ...]]] = [((), ())]
    for parts, above in waiting:
        folder = machine.joinpath(*parts)
        real = folder.resolve()
        if real in above or len(parts) > _DEEPEST:  # links can lead in a circle
            continue
        folders, files = listing(folder)
        numbers = [int(found[1]) for found in map(_SHOT_FILE.fullmatch, files) if found]
        if numbers and parts:
            yield "/".join(parts), numbers
        inner = [name for name in folders if name != SHOT_LISTS and (parts or not name.isdigit())]
        waiting += [((*parts, name), (*above, real)) for name in inner]


def shot_lists(machine: Path) -> list[Path]:
    """The files in `shot_lists` beside the machines' folder, and in its own folders."""
    machines = _named(machine).parent
    for folder in (machines.parent / SHOT_LISTS, machines / SHOT_LISTS, machine / SHOT_LISTS):
        if folder.is_dir():
            places = [folder, *(folder / name for name in listing(folder).folders)]
            return [place / name for place in places for name in data_files(listing(place).files)]
    return []


def _named(path: Path) -> Path:
    """Absolute, but with links kept: `signal_data` is often one, to a disk without the lists."""
    return Path(os.path.normpath(path.absolute()))
