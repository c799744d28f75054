"""Writing files so that a crash or a full disk never leaves half of one."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from frnn.primitives.errors import InputError


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only once the block has written it whole."""
    if path.is_dir():
        raise InputError(f"{path}: is a folder, where a file is to be written")
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch.touch()
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from error
    try:
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def remove_leftovers(folder: Path) -> None:
    """What `atomic` leaves if its process is killed. Only for a folder that no one else writes."""
    for scratch in folder.glob(f".*.{'[0-9a-f]' * 8}.partial"):
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def check_version(path: Path, found: int, supported: int) -> None:
    """Refuse a file from a later release rather than misread it."""
    if found > supported:
        raise InputError(
            f"{path}: has format version {found}, and this frnn reads up to {supported}; "
            "upgrade frnn"
        )
