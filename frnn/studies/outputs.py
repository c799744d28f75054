"""Forwards to primitives/outputs.py, until its last callers import that."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from frnn.evaluate.style import mark_simulated
from frnn.primitives import outputs
from frnn.primitives.outputs import FIGURE_SUFFIXES, Out

__all__ = ["FIGURE_SUFFIXES", "Out", "Outputs", "mark_simulated"]


class Outputs(outputs.Outputs):
    def write(self, paths: Sequence[Path], table: Any, draw: Any) -> None:
        self.write_figure(paths, draw)
