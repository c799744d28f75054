"""A text file as UTF-8 with plain line ends, whatever its compression and encoding."""

import gzip
import io
import re
import zlib
from pathlib import Path

from frnn.primitives.errors import InputError
from frnn.primitives.files import decode
from frnn.sources.tables import limits

CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0e-\x19]")
BLOCK_BYTES = 2**24


def read_text(path: Path) -> bytes:
    """The file's text, in which every line ends with a line feed."""
    return plain_text(path, read_bytes(path))


def read_bytes(path: Path) -> bytes:
    limits.check_limit(str(path), path.stat().st_size, limits.TEXT_BYTES, "bytes of text")
    return path.read_bytes()


def plain_text(path: Path, data: bytes) -> bytes:
    if data.startswith(b"\x1f\x8b"):
        data = _decompress(path, data)
    if not data.isascii() or b"\0" in data:  # a large table in ASCII is spared two copies
        data = decode(data).encode()
    if b"\0" in data or CONTROL_CHARACTER.search(data, 0, 4096):
        raise InputError(f"{path}: is binary or damaged; tables are read from CSV or Parquet")
    if b"\r" in data:
        data = data.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    data = data.removesuffix(b"\x1a")  # the end-of-file mark of DOS
    if not data or data.isspace():
        raise InputError(f"{path}: is empty")
    return data if data.endswith(b"\n") else data + b"\n"


def _decompress(path: Path, data: bytes) -> bytes:
    limit = min(limits.TEXT_BYTES, max(BLOCK_BYTES, limits.GZIP_EXPANSION * len(data)))
    text = io.BytesIO()
    try:
        with gzip.open(io.BytesIO(data)) as file:
            while block := file.read(BLOCK_BYTES):
                text.write(block)
                if text.tell() > limit:
                    raise InputError(
                        f"{path}: expands past the limit of {limit:,} bytes for a file of its size"
                    )
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path}: is a truncated or damaged gzip file: {error}") from error
    return text.getvalue()
