"""A run's scores.parquet: a row for each time step, with each shot's rows together."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from frnn.primitives.shot import ScoredShot, ShotId
from frnn.primitives.threads import for_each, in_groups, in_threads

SCORE_COLUMNS = ["machine", "shot", "time", "score", "split"]
OUT_OF_FOLD = "out_of_fold"
"""A further column of a cross-fitted run: the score by the members that left the shot out."""
_RAW = "raw_"
"""Under alarm rules, each column of scores has a twin with this prefix: the score before them."""

_ROWS_AT_ONCE = 2**20
_ENCODING = {
    "store_schema": False,  # Without Arrow's own schema, readers see plain text, not categories.
    "use_dictionary": ["machine", "shot", "split"],
    "write_statistics": ["shot", "split"],  # By these, readers skip the rows that they do not want.
    "write_batch_size": 2**16,
}


def score_table(shots: Sequence[ScoredShot], **per_shot: Sequence[str]) -> pa.Table:
    """A table of machine, shot, time and score, then of any texts that have one value a shot."""
    steps = [len(shot.time) for shot in shots]

    def repeated(texts: Sequence[str]) -> pa.Array:
        words, codes = np.unique(texts, return_inverse=True)
        indices = np.repeat(codes.astype(np.int32), steps)
        return pa.DictionaryArray.from_arrays(indices, words, safe=False)

    columns = {
        "machine": repeated([shot.id.machine for shot in shots]),
        "shot": np.repeat([shot.id.number for shot in shots], steps),
        "time": np.concatenate([shot.time for shot in shots]),
        "score": np.concatenate([shot.score for shot in shots]),
    }
    return pa.table(columns | {name: repeated(texts) for name, texts in per_shot.items()})


def write_score_file(
    path: Path,
    shots: Iterable[tuple[str, ScoredShot]],
    out_of_fold: Mapping[ShotId, ScoredShot],
    has_rules: bool,
) -> None:
    """Write pairs of split and shot, a few at a time.

    Arrow encodes a file on one core, so other threads make the tables, and the calling one is
    free to score the next shots.
    """
    writer = None

    def as_table(group: list[tuple[str, ScoredShot]]) -> pa.Table:
        splits, members = zip(*group, strict=True)
        table, by_column = score_table(members, split=splits), {"score": list(members)}
        if out_of_fold:
            by_column[OUT_OF_FOLD] = [out_of_fold.get(one.id) or _unscored(one) for one in members]
            scores = [shot.score for shot in by_column[OUT_OF_FOLD]]
            table = table.append_column(OUT_OF_FOLD, [np.concatenate(scores)])
        for name, own in by_column.items():
            if has_rules and (raw := [shot.raw for shot in own if shot.raw is not None]):
                table = table.append_column(_RAW + name, [np.concatenate(raw)])
        # A column that may hold nulls takes a third longer to encode, even if it holds none.
        schema = pa.schema(column.with_nullable(False) for column in table.schema)
        return pa.Table.from_arrays(table.columns, schema=schema)

    def write(table: pa.Table) -> None:
        nonlocal writer
        writer = writer or stack.enter_context(pq.ParquetWriter(path, table.schema, **_ENCODING))
        writer.write_table(table)

    with ExitStack() as stack:
        groups = in_groups(shots, lambda pair: len(pair[1].time), _ROWS_AT_ONCE)
        for_each(write, in_threads(as_table, groups, threads=2), threads=1)


def _unscored(shot: ScoredShot) -> ScoredShot:
    nothing = shot.score * np.nan
    return replace(shot, score=nothing, raw=None if shot.raw is None else nothing)


def read_score_file(path: Path, split: str, column: str, has_rules: bool) -> list[ScoredShot]:
    """Read one column of scores of one split's shots, which have no labels yet."""
    raw_column = _RAW + column if has_rules else column
    wanted = {"machine", "shot", "time", column, raw_column} & set(pq.read_schema(path).names)
    # As a dictionary, `split` would keep Arrow from skipping the other splits' row groups.
    rows = [("split", "=", split)]
    arrow = pq.read_table(path, columns=list(wanted), filters=rows, read_dictionary=["machine"])
    table = arrow.to_pandas(split_blocks=True, self_destruct=True)  # which halves the memory
    machines, numbers = table["machine"].array, table["shot"].to_numpy()
    time, score = table["time"].to_numpy(), table[column].to_numpy()
    begins = np.ones(len(table), bool)
    begins[1:] = (machines.codes[1:] != machines.codes[:-1]) | (numbers[1:] != numbers[:-1])
    shots = []
    for start, end in pairwise([*np.flatnonzero(begins), len(table)]):
        shot = ShotId(machines[start], int(numbers[start]))
        raw = table[raw_column].to_numpy()[start:end] if raw_column in table else None
        shots.append(ScoredShot(shot, None, time[start:end], score[start:end], raw=raw))
    return shots
