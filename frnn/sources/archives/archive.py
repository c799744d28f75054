"""Shots in files that are opened one at a time."""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from frnn.primitives.errors import InputError
from frnn.primitives.shot import RawShot, ShotId
from frnn.sources.archives.containers import Group, open_root
from frnn.sources.source import ReadOptions


@dataclass(frozen=True)
class Format:
    """What each format's module provides. Every function takes the root group of one file."""

    name: str
    recognises: Callable[[Group], bool]
    shots: Callable[[Group, ReadOptions], list[ShotId]]
    read: Callable[[Group, ShotId, Container[str] | None, ReadOptions], RawShot]
    notes: Callable[[Group, ShotId, ReadOptions], list[str]]
    """Taken from the first shot that can be read, to speak for the rest."""


class Archive:
    per_shot = True

    def __init__(
        self, format: Format, files: Mapping[ShotId, Path], options: ReadOptions, notes: list[str]
    ) -> None:
        self._format, self._options = format, options
        self._files = {shot: str(path) for shot, path in files.items()}  # far quicker to pickle
        self.format = format.name
        self.shots: Sequence[ShotId] = sorted(files)
        self.notes: Sequence[str] = [*self._notes_of_first_shot(), *notes]

    def read(self, shot: ShotId, wanted: Container[str] | None = None) -> RawShot:
        if shot not in self._files:
            raise InputError(f"no {self.format} file holds {shot}")
        with open_root(Path(self._files[shot])) as root:
            if not self._format.recognises(root):
                raise InputError(f"{root.path}: is not laid out as {self.format}")
            return self._format.read(root, shot, wanted, self._options)

    def _notes_of_first_shot(self) -> list[str]:
        for shot in self.shots:
            try:
                with open_root(Path(self._files[shot])) as root:
                    if self._format.recognises(root):
                        return self._format.notes(root, shot, self._options)
            except InputError:  # reported when the shot's own turn comes
                continue
        return []


def number_in_name(path: Path) -> int:
    """The longest run of digits, as in `30421.zarr` or `d3d_175552_v2.nc`."""
    runs = re.findall(r"[0-9]{1,18}", path.stem or path.resolve().stem)
    if not runs:
        raise InputError(
            f"{path}: holds no shot number, so its name must, as in 30421{path.suffix}"
        )
    return int(max(runs, key=len))
