"""Writing a command's table and figure by suffix, over nothing but its own earlier files."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from frnn.primitives.errors import InputError
from frnn.primitives.files import atomic, write_text
from frnn.primitives.tables import write_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Out = str | PathLike[str] | Sequence[str | PathLike[str]]
FIGURE_SUFFIXES = (".pdf", ".svg", ".png")

_MARKUP = re.compile(r"([\\`*_\[\]<>|&~$!])")


@dataclass(frozen=True)
class Outputs:
    """One kind of result. Its files bear its name, or if they are CSV, begin with its columns."""

    command: str
    columns: tuple[str, ...]
    suffixes: tuple[str, ...]

    def check(self, out: Out) -> list[Path]:
        """Before any work is done."""
        paths = [Path(out)] if isinstance(out, str | PathLike) else list(map(Path, out))
        for path in paths:
            if path.suffix not in self.suffixes:
                raise InputError(f"{path}: should end in one of {', '.join(self.suffixes)}")
            if path.exists() and not (path.is_file() and self._is_ours(path)):
                raise InputError(
                    f"{path}: exists and was not written by `{self.command}`; it was left alone"
                )
        return paths

    def write(
        self, paths: Sequence[Path], table: pd.DataFrame, draw: Callable[[], "Figure"]
    ) -> None:
        """The CSV files and the figures among `paths`."""
        for path in paths:
            if path.suffix == ".csv":
                write_table(path, table)
            elif path.suffix in FIGURE_SUFFIXES:
                with atomic(path) as scratch:
                    metadata = {"Creator": self._mark}
                    draw().savefig(scratch, format=path.suffix[1:], dpi=200, metadata=metadata)

    def write_marked(self, path: Path, text: str) -> None:
        """Markdown or HTML, which share their form of comment."""
        write_text(path, f"{text.rstrip()}\n\n<!-- {self._mark} -->\n")

    @property
    def _mark(self) -> str:
        return f"written by {self.command}"

    def _is_ours(self, path: Path) -> bool:
        if path.suffix == ".csv":
            with path.open("rb") as file:
                return file.read(2**12).startswith(",".join(self.columns).encode())
        content = path.read_bytes()
        if path.suffix in FIGURE_SUFFIXES:
            return self._mark.encode() in content
        return content.rstrip().endswith(f"<!-- {self._mark} -->".encode())


def markdown(table: pd.DataFrame) -> str:
    """Of a table of text, whose first column holds users' names."""
    names = [_MARKUP.sub(r"\\\1", " ".join(name.split())) for name in table.iloc[:, 0]]
    rows = table.assign(**{table.columns[0]: names}).itertuples(index=False)
    lines = [table.columns, ["---"] * len(table.columns), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def flattened(figures: Mapping[str, Any], names: Sequence[str], suffix: str = "") -> dict[str, Any]:
    """Figures and their intervals as a table's columns: NAME, NAME_low and NAME_high."""
    row: dict[str, Any] = {}
    for name in names:
        column, (low, high) = name + suffix, figures[f"{name}_interval"]
        row |= {column: figures[name], f"{column}_low": low, f"{column}_high": high}
    return row


def mark_simulated(figure: "Figure", simulated: bool) -> "Figure":
    """A figure that leaves the report must still say where its shots came from."""
    if simulated:
        figure.text(0.995, 0.003, "simulated", ha="right", va="bottom", color="grey", size=8)
    return figure
