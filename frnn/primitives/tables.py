"""Writing tables, in which users' text stays text."""

import re
from pathlib import Path

import pandas as pd

from frnn.primitives.files import atomic

_FORMULA = re.compile(r"^(?=['=+\-@\t\r])")


def write_table(path: Path, table: pd.DataFrame) -> None:
    """Write Parquet or CSV by suffix. In CSV, text that a spreadsheet would run gets a quote."""
    with atomic(path) as scratch:
        if path.suffix == ".parquet":
            table.to_parquet(scratch, index=False)
        else:
            text = table.select_dtypes(exclude=["number", "bool"])
            escaped = {name: text[name].str.replace(_FORMULA, "'", regex=True) for name in text}
            table.assign(**escaped).to_csv(scratch, index=False)


def unescape(text: str) -> str:
    """Undo what `write_table` does to text in a CSV file."""
    return text.removeprefix("'")
