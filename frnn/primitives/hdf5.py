"""The HDF5 files that frnn writes, each marked with its kind and its format version."""

import io
import signal
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, TypeVar

import h5py
import numpy as np

from frnn.primitives.errors import InputError
from frnn.primitives.files import atomic, too_new

T = TypeVar("T")


@dataclass(frozen=True)
class Format:
    """Files appear whole and never change, so they need no HDF5 locks, which NFS often lacks."""

    kind: str
    version: int

    def describes(self, path: Path) -> bool:
        try:
            with h5py.File(path, locking=False) as file:
                return str(file.attrs.get("kind")) == self.kind
        except (OSError, KeyError, RuntimeError):
            return False

    def open(self, path: Path) -> h5py.File:
        if not self.describes(path):
            problem = f"is not a {self.kind}, or is damaged" if path.exists() else "does not exist"
            raise InputError(f"{path}: {problem}")
        file = h5py.File(path, locking=False)
        if (found := int(file.attrs["version"])) > self.version:
            file.close()
            raise too_new(path, found, self.version)
        return file

    @contextmanager
    def read(self, path: Path) -> Iterator[h5py.File]:
        with self.open(path) as file, damage_named(path):
            yield file

    @contextmanager
    def create(self, path: Path) -> Iterator["NewFile"]:
        """Write a file atomically. Only an earlier file of this format is ever replaced."""
        if path.is_file() and path.stat().st_size:
            if not self.describes(path):
                raise InputError(f"{path}: exists and is not a {self.kind}; it was left alone")
            self.open(path).close()
        with atomic(path) as scratch, _Disk(scratch) as disk:
            with ExitStack() as holding, NewFile(disk, holding) as file:
                file.attrs.update(kind=self.kind, version=self.version, written_by=_release())
                yield file
            disk.raise_if_failed()


class _Disk(io.FileIO):
    """A file whose writes never fail, because HDF5 crashes the process after one that does.

    The first error is kept for later. What is written from then on stays in memory, from where
    HDF5 can read it back.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path, "r+")
        self._error: OSError | None = None
        self._unwritten: list[tuple[int, bytes]] = []

    def write(self, data: Any) -> int:
        start, rest = self.tell(), memoryview(data)
        try:
            while rest and not self._error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._error = error.with_traceback(None)  # its frames refer to HDF5's buffer
        if self._error:
            self._unwritten.append((start, bytes(data)))
        return len(data)

    def readinto(self, buffer: Any) -> int:
        start, view = self.tell(), memoryview(buffer).cast("B")
        super().readinto(view)
        for at, data in self._unwritten:
            low, high = max(start, at), min(start + len(view), at + len(data))
            if low < high:
                view[low - start : high - start] = data[low - at : high - at]
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._error = self._error or error
            return 0

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error


@contextmanager
def _signals_held() -> Iterator[None]:
    """Hold back Ctrl-C and requests to stop, whose exceptions would fail a write to a `_Disk`."""
    handlers, arrived = {}, []
    if threading.current_thread() is threading.main_thread():  # which alone gets signals
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1:
            if callable(signal.getsignal(number)):
                handlers[number] = signal.signal(number, lambda sent, _: arrived.append(sent))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for sent in arrived:
            signal.raise_signal(sent)


class NewFile(h5py.File):
    """An HDF5 file that is being written. Errors of the disk and signals wait until it closes."""

    def __init__(self, disk: _Disk, holding: ExitStack) -> None:
        holding.enter_context(_signals_held())
        super().__init__(disk, "w", libver="v110")  # the first to checksum its own structure
        self._disk, self._holding = disk, holding

    def interruptible(self, items: Iterable[T]) -> Iterator[T]:
        """The items of a long loop, which a full disk or a signal may end between two of them."""
        remaining = iter(items)
        while True:
            self._disk.raise_if_failed()
            try:
                self._holding.close()
                item = next(remaining)
            except StopIteration:
                return
            finally:
                self._holding.enter_context(_signals_held())
            yield item


@contextmanager
def damage_named(path: Path) -> Iterator[None]:
    """Report a failed checksum or a missing part, within a block that reads, as a damaged file."""
    try:
        yield
    except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{path}: is damaged: {error}") from error


def write_arrays(group: h5py.Group, arrays: Mapping[str, Any]) -> None:
    for name, array in arrays.items():
        checksum = bool(np.ndim(array) and np.size(array))
        group.create_dataset(name, data=np.asarray(array), fletcher32=checksum)


def read_arrays(group: h5py.Group) -> dict[str, np.ndarray]:
    return {name: dataset[...] for name, dataset in group.items()}


def _release() -> str:
    try:
        return f"frnn {version('frnn')}"
    except PackageNotFoundError:  # run from a checkout
        return "frnn"
