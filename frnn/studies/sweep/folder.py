"""The files of a sweep, and the record that says which sweep a folder holds.

That makes a held lock proof of a live worker, with no clock to compare and no timeout to tune.
`filelock` has no shared locks, and may fall back to a marker file, which a kill leaves behind.
"""

import fcntl
import re
import shutil
from pathlib import Path
from typing import BinaryIO

from frnn.config import Config
from frnn.predictor.folder import RunFolder
from frnn.primitives.errors import InputError
from frnn.primitives.files import read_versioned
from frnn.primitives.settings import Settings
from frnn.studies.crossval_folder import CrossvalFolder
from frnn.studies.sweep.settings import Search

VERSION = 1

_LOG = "log.txt"


class SweepRecord(Settings):
    """sweep.json: what a later job must agree with to join."""

    version: int = VERSION
    search: Search
    config: Config
    """The base, with the recipe that was followed spelt out."""
    data: str
    """A digest of the shots, their labels and their splits."""
    validation: str
    """A digest of which shots validate and their labels, whatever their signals."""
    start: str | None
    """A digest of the predictor that the trials fine-tune."""
    files: str
    """A digest of the recipe and its files' sizes and dates. It only saves preprocessing again."""
    simulated: bool


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / "sweep.json"
        self.journal = path / "journal.log"
        self.store = path / "store.h5"
        self.splits = RunFolder(path).splits
        self.trials = path / "trials"
        self.table = path / "trials.csv"
        self.best = path / "best.yaml"
        self.figures = {name: path / f"{name}.png" for name in ("history", "parameters", "curves")}

    def trial(self, number: int) -> RunFolder:
        return RunFolder(self.trials / str(number))

    def log(self, number: int) -> Path:
        return self.trial(number).path / _LOG

    def lock(self, name: str) -> Path:
        return self.path / ".locks" / name

    def read_record(self) -> SweepRecord | None:
        """None for a folder that a sweep may take."""
        others = (RunFolder(self.path).record, CrossvalFolder(self.path).record)
        # In this order, since another job may be beginning the sweep, and writes the record first.
        foreign = next(filter(Path.exists, (*others, *self._contents)), None)
        if self.record.exists():
            return read_versioned(self.record, VERSION, SweepRecord.model_validate)
        if foreign:
            raise InputError(
                f"{self.path}: is not a sweep but holds a {foreign.name}; choose another out"
            )
        return None

    def clear(self) -> None:
        """All but the record, which keeps the folder a sweep's."""
        for path in self._contents:
            _remove(path)

    def slim(self, number: int) -> None:
        """A finished trial keeps what says how it went, and neither weights nor shots."""
        run = self.trial(number)
        for path in set(run.path.glob("*")) - {run.config, run.history, self.log(number)}:
            _remove(path)

    @property
    def _contents(self) -> tuple[Path, ...]:
        results = (self.table, self.best, *self.figures.values())
        return (self.journal, self.store, self.splits, self.trials, *results)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


_LOCAL_ONLY = {"nolock", "local_lock=all", "local_lock=flock", "localflock"}


def lock(path: Path, shared: bool = False) -> BinaryIO:
    """Waits for the lock, and holds it until the file is closed."""
    return _take(path, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)


def try_lock(path: Path) -> BinaryIO | None:
    """None if somebody holds it."""
    try:
        return _take(path, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return None


def local_locking(folder: Path, mounts: Path = Path("/proc/mounts")) -> str | None:
    """The NFS or Lustre mount option, if any, that hides this folder's locks from other hosts."""
    options, depth, folder = set[str](), 0, folder.resolve()
    for line in mounts.read_text(errors="replace").splitlines() if mounts.exists() else ():
        _, escaped, _, listed, *_ = line.split(" ")
        point = Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), escaped))
        if folder.is_relative_to(point) and len(point.parts) >= depth:
            options, depth = set(listed.split(",")), len(point.parts)
    return min(options & _LOCAL_ONLY, default=None)


def _take(path: Path, operation: int) -> BinaryIO:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b")  # NFS wants it open both ways, for both kinds of lock
        try:
            fcntl.flock(file, operation)
        except BaseException:
            file.close()
            raise
    except BlockingIOError:
        raise
    except OSError as error:
        raise InputError(f"{path}: a sweep must be able to lock this: {error.strerror}") from error
    return file
