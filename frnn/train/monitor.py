"""Reporting on training: log lines, the progress bar, history tables and TensorBoard."""

import importlib.util
import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from frnn.config import TrainingSettings
from frnn.predictor.folder import RunFolder
from frnn.primitives.tables import write_table
from frnn.train.state import Checkpoint, Rows
from frnn.train.stopping import best_epoch

log = logging.getLogger(__name__)


PHASES = ("input", "compute", "synchronisation", "validation", "checkpoints", "compilation")

_EPOCH_LINE = (
    "epoch %(epoch)3d  loss %(train_loss).4f  validation: loss %(validation_loss).4f  "
    "auc %(validation_auc).3f  strict_auc %(validation_strict_auc).3f  %(seconds).1f s"
)


def announce_epoch(history: Rows, settings: TrainingSettings) -> None:
    row = history[-1]
    best = best_epoch(history, settings) == row["epoch"] and settings.monitor != "last"
    skipped = f"  {row['skipped_steps']} steps overflowed" if row["skipped_steps"] else ""
    log.info("%s%s%s", _EPOCH_LINE % row, "  best" * best, skipped)


def write_tables(state: Checkpoint, folder: RunFolder) -> None:
    write_table(folder.history, pd.DataFrame(state.history))
    write_table(folder.timing, _timings(state).round(4))


def time_taken(state: Checkpoint) -> str:
    """Where the time went, over all of the run's jobs."""
    table = _timings(state)
    seconds = table[list(PHASES)].sum()
    parts = [f"{name} {spent / seconds.sum():.0%}" for name, spent in seconds.items() if spent]
    text = f"{seconds.sum():.1f} s: {', '.join(parts)}"
    sampled = table.dropna(subset="gpu_utilisation")
    if len(sampled):
        lengths = sampled[list(PHASES)].sum(axis=1)
        text += f"; GPU utilisation {(sampled.gpu_utilisation * lengths).sum() / lengths.sum():.0%}"
    return text


def _timings(state: Checkpoint) -> pd.DataFrame:
    columns = ["epoch", "workers", *PHASES, "gpu_utilisation"]
    return pd.DataFrame(state.timings, columns=columns).fillna(dict.fromkeys(PHASES, 0.0))


@contextmanager
def step_bar(title: str, steps: int, shown: bool) -> Iterator[Callable[[float], None]]:
    """Yields what to tell the steps done. The bar vanishes, leaving the epoch's log line."""
    if not (shown and sys.stderr.isatty() and log.isEnabledFor(logging.INFO)):
        yield lambda _: None
        return
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(title, total=steps)
        yield lambda done: bar.update(task, completed=done)


_NAME = "events.out.tfevents.{}.frnn"


class Board:
    """Each job starts a file with the whole history, so that no epoch is lost or shown twice."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._shown = folder, 0
        self._writer: Any = None

    def show(self, history: Rows, timings: Rows) -> None:
        if not importlib.util.find_spec("tensorboard"):
            return
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter  # which needs no thread

        if not self._writer:
            self._folder.mkdir(exist_ok=True)
            for earlier in self._folder.glob(_NAME.format("*")):
                earlier.unlink()
            self._writer = RecordWriter((self._folder / _NAME.format(time.time_ns())).open("wb"))
            self._writer.write(Event(file_version="brain.Event:2").SerializeToString())
        timed = {row["epoch"]: row for row in timings}
        for row in history[self._shown :]:
            event = Event(wall_time=time.time(), step=int(row["epoch"]))
            for tag, value in _tagged(row, timed.get(row["epoch"], {})).items():
                event.summary.value.add(tag=tag, simple_value=value)
            self._writer.write(event.SerializeToString())
        self._writer.flush()
        self._shown = len(history)

    def close(self) -> None:
        if self._writer:
            self._writer.close()


def _tagged(row: dict[str, float], timing: dict[str, float]) -> dict[str, float]:
    tags = {f"time/{name}": value for name, value in timing.items() if name != "epoch"}
    for name in row.keys() - {"epoch", "seconds"}:
        group = "validation" if name.startswith("validation_") else "train"
        tags[f"{group}/{name.removeprefix(f'{group}_')}"] = row[name]
    return tags
