"""A table from any format, which remembers where each row came from."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from frnn.primitives.errors import InputError


@dataclass(frozen=True)
class Table:
    name: str
    """The file, as messages call it."""
    format: str
    headers: list[str]
    """As written, less padding. They may repeat, and may be empty."""
    columns: list[pa.ChunkedArray]
    places: np.ndarray
    """(rows,) the line or row of the source that each row stands on."""
    place_word: Literal["line", "row"]

    def __getitem__(self, header: str) -> pa.ChunkedArray:
        return self.columns[self.headers.index(header)]

    def with_column(self, header: str, value: int) -> "Table":
        """The table with one more column, which holds the same value in every row."""
        column = pa.chunked_array([np.full(len(self.places), value)])
        return replace(self, headers=[*self.headers, header], columns=[*self.columns, column])

    def renamed(self, headers: list[str]) -> "Table":
        return replace(self, headers=headers)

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
