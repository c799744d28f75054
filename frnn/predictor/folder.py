"""The files of a run, and the record that says which run a folder holds."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from frnn.config import Config
from frnn.predictor.predictor import Predictor, PredictorSpec
from frnn.preprocess.recipe import Recording
from frnn.preprocess.splits import Splits
from frnn.preprocess.store import Store
from frnn.primitives.errors import InputError
from frnn.primitives.files import atomic, claimed, read_versioned, remove_leftovers, write_text
from frnn.primitives.settings import Settings
from frnn.primitives.shot import Label, ScoredShot, ShotId
from frnn.primitives.tables import unescape, write_table
from frnn.primitives.threads import for_each, in_groups


def score_table(shots: Sequence[ScoredShot], **per_shot: Sequence[str]) -> pa.Table:
    """machine, shot, time and score, then any columns of text that hold one value a shot."""
    steps = [len(shot.time) for shot in shots]

    def repeated(texts: Sequence[str]) -> pa.Array:
        words, codes = np.unique(texts, return_inverse=True)
        return pa.DictionaryArray.from_arrays(np.repeat(codes.astype(np.int32), steps), words)

    return pa.table(
        {
            "machine": repeated([shot.id.machine for shot in shots]),
            "shot": np.repeat([shot.id.number for shot in shots], steps),
            "time": np.concatenate([shot.time for shot in shots]),
            "score": np.concatenate([shot.score for shot in shots]),
            **{name: repeated(texts) for name, texts in per_shot.items()},
        }
    )


VERSION = 3

T = TypeVar("T")

_ROWS_AT_ONCE = 2**20
_REPETITIVE = ["machine", "shot", "split"]


class Ancestry(Settings):
    """Of a fine-tuned run, so that it needs nothing more of the run that it started from."""

    weights: str
    """A digest of those that it started from."""
    seen: tuple[ShotId, ...]
    """Shots that they were trained or tuned on."""


class RunRecord(Settings):
    """run.json: written before the first epoch, and what a later job must agree with to resume."""

    version: int = VERSION
    config: Config
    data: str
    """A digest of the shots, their labels and their splits."""
    design: PredictorSpec
    ancestry: Ancestry | None = None


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / "run.json"
        self.config = path / "config.yaml"
        self.store = path / "store.h5"
        self.home = path / "home.json"
        self.splits = path / "splits.csv"
        self.history = path / "history.csv"
        self.timing = path / "timing.csv"
        self.tensorboard = path / "tensorboard"
        self.checkpoints = path / "checkpoints"
        self.predictor = path / "predictor.h5"
        self.scores = path / "scores.parquet"
        self.report = path / "report.html"
        self.metrics = path / "metrics.json"
        """Written last: a run is finished if and only if this describes its last epoch."""

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Hold the folder against other jobs."""
        if not self.record.exists():
            for file in vars(self).values():
                if file != self.path and file.exists():
                    raise InputError(
                        f"{self.path}: is not a run but holds a {file.name}, which training would "
                        "overwrite; choose another out"
                    )
        with claimed(self.path):
            remove_leftovers(self.checkpoints)
            yield

    @property
    def has_progress(self) -> bool:
        """Whether anything has been learnt here. Until then, any configuration may take over."""
        return self.metrics.exists() or any(self.checkpoints.glob("*"))

    def read_record(self) -> RunRecord:
        if not self.path.exists():
            raise InputError(f"{self.path}: is not a run: there is no such folder")
        if not self.record.is_file():
            raise InputError(f"{self.path}: is not a run: it has no {self.record.name}")
        return read_versioned(self.record, VERSION, RunRecord.model_validate)

    def read_metrics(self) -> dict[str, Any] | None:
        try:
            return json.loads(self.metrics.read_bytes())
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise InputError(f"{self.metrics}: is damaged: {error}") from error

    def write_metrics(self, metrics: Mapping[str, Any]) -> None:
        write_text(self.metrics, json.dumps(metrics, indent=2, allow_nan=False) + "\n")

    def read_predictor(self) -> Predictor:
        """Load the predictor. One of format 1 has no recordings, so it gets them from the run."""
        predictor = Predictor.load(self.predictor)
        if predictor.spec.recordings:
            return predictor
        record = self.read_record()  # It has them if the run has been opened for training since.
        recordings = record.design.recordings or self._recordings_of_format_2(record)
        spec = predictor.spec.but(recordings=recordings, inputs=record.design.inputs)
        return replace(predictor, spec=spec)

    def _recordings_of_format_2(self, record: RunRecord) -> tuple[Recording, ...]:
        """Such a run has its first source's recipe, and home.json may say whose that was."""
        recipe, machines = record.design.recipe, {shot.machine for shot in self.read_splits()}
        if self.home.exists():
            home = _read(self.home, lambda path: set(json.loads(path.read_bytes())))
        elif not record.config.data.others:
            home = machines
        elif self.store.exists():
            with Store(self.store) as store:
                home = {store.entries[0].id.machine}
        else:
            home = {recipe.machine}
        return Recording.from_format_1(
            recipe, {*machines, *record.design.normaliser.machines}, home
        )

    def write_splits(self, splits: Splits) -> None:
        """With the labels, so that a run can be judged again without its data."""
        rows = [
            (*entry.id, name, entry.label.disruption, entry.label.cause)
            for name, entries in splits.items()
            for entry in entries
            if entry.label
        ]
        columns = ["machine", "shot", "split", "disruption", "cause"]
        write_table(self.splits, pd.DataFrame(rows, columns=columns).astype({"disruption": float}))

    def read_splits(self) -> dict[ShotId, tuple[str, Label]]:
        def parse(path: Path) -> dict[ShotId, tuple[str, Label]]:
            rows = pd.read_csv(path, dtype=str, na_filter=False).to_dict("records")
            return {
                ShotId(unescape(row["machine"]), int(row["shot"])): (
                    row["split"],
                    Label(
                        float(row["disruption"]) if row["disruption"] else None,
                        unescape(row["cause"]),
                    ),
                )
                for row in rows
            }

        return _read(self.splits, parse)

    def read_seen(self) -> set[ShotId]:
        """The shots that this run, or any that it descends from, was trained or tuned on."""
        ancestry = self.read_record().ancestry
        own = {shot for shot, (split, _) in self.read_splits().items() if split != "test"}
        return own.union(ancestry.seen if ancestry else ())

    def write_scores(self, shots: Iterable[tuple[str, ScoredShot]]) -> None:
        """Each with its split, a few at a time. Once all are in, any earlier result is outdated."""
        groups = in_groups(shots, lambda pair: len(pair[1].time), _ROWS_AT_ONCE)
        with atomic(self.scores) as scratch, ExitStack() as stack:
            writer = None

            def write(group: list[tuple[str, ScoredShot]]) -> None:
                nonlocal writer
                names, members = zip(*group, strict=True)
                table = score_table(members, split=names)
                # Without Arrow's own schema, readers see plain text rather than categories.
                writer = writer or stack.enter_context(
                    pq.ParquetWriter(
                        scratch, table.schema, store_schema=False, use_dictionary=_REPETITIVE
                    )
                )
                writer.write_table(table)

            for_each(write, groups, threads=1)
            self.metrics.unlink(missing_ok=True)

    def read_scores(self, split: str) -> list[ScoredShot]:
        labels = self.read_splits()
        table = _read(
            self.scores, lambda path: pd.read_parquet(path, filters=[("split", "=", split)])
        )
        scored = []
        for (machine, number), rows in table.groupby(["machine", "shot"], sort=False):
            shot = ShotId(machine, int(number))
            scored.append(
                ScoredShot(shot, labels[shot][1], rows.time.to_numpy(), rows.score.to_numpy())
            )
        return scored


def _read(path: Path, reader: Callable[[Path], T]) -> T:
    try:
        return reader(path)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: cannot be read: {error}") from error


# Paths and reading options act through the data, which is compared by content.
_FREE = {
    "out",
    "data.source",
    "data.recipe",
    "data.others",
    "data.split.file",
    "data.columns",
    "data.decimal",
    "data.labels",
    "data.unreadable",
    "data.workers",
    "training.checkpoint_seconds",
    "training.device",
    "training.epochs",
    "training.loop",
    "training.memory_gb",
    "training.start_from",
}


def digest(splits: Splits) -> str:
    """Of the shots with their labels and splits."""
    content = hashlib.sha256()
    for name, entries in splits.items():
        for entry in entries:
            disruption = entry.label and entry.label.disruption
            content.update(repr((name, *entry.id, disruption, entry.digest)).encode())
    return content.hexdigest()


def changes(before: Config, now: Config) -> list[str]:
    """The differences that make another run, in words."""
    found = list(_differences(before.model_dump(mode="json"), now.model_dump(mode="json"), ""))
    if now.training.epochs < before.training.epochs:
        found.append(f"training.epochs was {before.training.epochs} and may only rise")
    return found


def _differences(before: Any, now: Any, key: str) -> Iterator[str]:
    if key in _FREE:
        return
    if isinstance(before, dict) and isinstance(now, dict):
        if list(before) != list(now):  # signals, whose order matters
            yield f"{key} were {', '.join(before)}, and are now {', '.join(now)}"
            return
        for name in before:
            yield from _differences(before[name], now[name], f"{key}.{name}".lstrip("."))
    elif before != now:
        before, now = ("empty" if value == "" else value for value in (before, now))
        yield f"{key} was {before}, and is now {now}"
