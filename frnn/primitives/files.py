"""Decoding text, and writing files so that a crash or a full disk never leaves half of one."""

import codecs
import errno
import json
import math
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from charset_normalizer import from_bytes

from frnn.primitives.errors import InputError

T = TypeVar("T")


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
        raise_if_disk_full(error, path)
        raise InputError(f"{path}: cannot be written: {error.strerror}") from error
    try:
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    except Exception as error:
        # Matplotlib, for one, fails anew while it cleans up after the failed write of a PDF.
        for cause in error, error.__context__:
            if isinstance(cause, OSError) and cause.filename in (None, str(scratch)):
                raise_if_disk_full(cause, path)
        raise
    finally:
        scratch.unlink(missing_ok=True)


def raise_if_disk_full(error: OSError, path: Path) -> None:
    """Name the file, as a failed write does not. A full disk is no `InputError`."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        raise OSError(error.errno, os.strerror(error.errno), str(path)) from error


def remove_leftovers(folder: Path, name: str = "*") -> None:
    """Remove the scratch files of killed processes. No other process may be writing the folder."""
    for scratch in folder.glob(f".{name}.{'[0-9a-f]' * 8}.partial"):
        scratch.unlink(missing_ok=True)


def cache_folder() -> Path:
    """Where frnn keeps what it can make again. It may not exist yet, or be writable."""
    if folder := os.environ.get("FRNN_CACHE_DIR"):
        return Path(folder).absolute()
    # Unlike Path.home(), this does not raise for a user with no home, as in some containers.
    home_cache = os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("XDG_CACHE_HOME") or home_cache).absolute() / "frnn"


def decode(data: bytes) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32. Any other is taken for Windows-1252.

    The candidates are kept few, because statistics fail on short tables: given the choice, the
    detector takes the UTF-8 of a Greek letter for two letters of Windows-1252.
    """
    unmarked = ["utf_16_le", "utf_16_be"] if b"\0" in data[:4] else ["utf_8"]
    candidates = ["utf_16", "utf_32", *unmarked]  # the first two need a byte-order mark
    match = from_bytes(data, cp_isolation=candidates, threshold=math.inf).best()
    text = str(match) if match else data.removeprefix(codecs.BOM_UTF8).decode("cp1252", "replace")
    return text.replace("\ufeff", "")  # files joined end to end have a mark at each join


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def read_versioned(path: Path, supported: int, parse: Callable[[Any], T]) -> T:
    """Parse a JSON object, after checking that its `version` is one that this release reads."""
    try:
        values = json.loads(path.read_bytes())
        version = int(values["version"])
        if version <= supported:
            return parse(values)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: is damaged: {error}") from error
    raise too_new(path, version, supported)


def too_new(path: Path, found: int, supported: int) -> InputError:
    """A file from a later release is refused rather than misread."""
    return InputError(
        f"{path}: has format version {found}, and this frnn reads up to {supported}; upgrade frnn"
    )
