"""A table from any format, which remembers where each row came from."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from frnn.primitives.errors import InputError

# Sizes far above real use, past which a table is refused before it can exhaust memory.
MAX_TEXT_BYTES = 4 * 2**30
MAX_LINE_BYTES = 2**20
MAX_GZIP_EXPANSION = 200
"""Tables of measurements shrink some three to ten times."""
MAX_COLUMNS = 10_000
MAX_SHOTS = 1_000_000
MAX_VALUES = 2_000_000_000


def check_limit(name: str, found: int, limit: int, what: str) -> None:
    if found > limit:
        raise InputError(f"{name}: has {found:,} {what}, and the limit is {limit:,}")


@dataclass(frozen=True)
class Table:
    name: str
    """The file, as messages call it."""
    format: str
    headers: list[str]
    """They are as written but for padding, so they may repeat and may be empty."""
    columns: list[pa.ChunkedArray]
    places: np.ndarray
    """(rows,) the line or row of the source that each row stands on."""
    place_word: Literal["line", "row"]

    def __getitem__(self, header: str) -> pa.ChunkedArray:
        return self._by_header[header]

    @cached_property
    def _by_header(self) -> dict[str, pa.ChunkedArray]:
        """Where columns share a header, the first is kept."""
        return dict(zip(reversed(self.headers), reversed(self.columns), strict=True))

    def with_column(self, header: str, value: int) -> "Table":
        """The table with one more column, which holds the same value in every row."""
        column = pa.chunked_array([np.full(len(self.places), value)])
        return replace(self, headers=[*self.headers, header], columns=[*self.columns, column])

    def place(self, row: int) -> str:
        return f"{self.place_word} {self.places[row]}"

    def error(self, row: int, cause: str) -> InputError:
        return InputError(f"{self.name}, {self.place(row)}: {cause}")

    def without_blank_rows(self) -> "Table":
        if any(column.null_count == 0 for column in self.columns):
            return self
        filled = np.zeros(len(self.places), bool)
        for column in self.columns:
            filled |= column.is_valid().to_numpy()
        columns = [column.filter(filled) for column in self.columns]
        return replace(self, columns=columns, places=self.places[filled])

    def to_frame(self) -> pd.DataFrame:
        frame = pa.table(self.columns, names=self.headers).to_pandas()
        frame.index = pd.Index(self.places, name=self.place_word)
        return frame


def first(mask: np.ndarray) -> int:
    """The first row where `mask` holds, for a message about it."""
    return int(np.argmax(mask))


WITH_UNIT = re.compile(r"(.{1,200}?)\[([^\[\]]{0,50})\]|(.{1,200}?)\((.{0,50})\)")
CHANNEL = re.compile(r"[^ ]+[\[(]\d+[\])]")
UNNAMED = re.compile(r"|unnamed: \d+(\.\d+)?|__index_level_\d+__")


class Header(NamedTuple):
    name: str
    unit: str = ""

    @classmethod
    def parse(cls, text: str) -> "Header":
        """`ip [kA]` and `ip (kA)` have a unit; `te[3]` is the name of a channel."""
        text = " ".join(text.split())
        match = WITH_UNIT.fullmatch(text)
        if match and not CHANNEL.fullmatch(text):
            name, unit = (part.strip() for part in match.groups() if part is not None)
            return cls(name, unit)
        return cls(text)

    @property
    def key(self) -> str:
        return self.name.casefold()

    @property
    def unnamed(self) -> bool:
        """Whether the name is blank, or is what pandas calls an index that had no name."""
        return bool(UNNAMED.fullmatch(self.key))


def bare(name: str) -> str:
    """A name's letters and digits in lower case, by which `C-Mod` and `cmod` compare equal."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return "".join(filter(str.isalnum, folded)) or folded


def find_column(headers: Iterable[str], name: str) -> str | None:
    """The header that means `name`, whatever its case, unit and, failing that, punctuation."""
    wanted = Header.parse(name).key
    by_key = {Header.parse(header).key: header for header in headers}
    alike = (header for key, header in by_key.items() if bare(key) == bare(wanted))
    return by_key.get(wanted) or next(alike, None)
