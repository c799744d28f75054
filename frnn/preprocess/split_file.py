"""Splits that the user gives: a table of shots with a `split` or a `fold` column."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from frnn.primitives.errors import InputError, suggest
from frnn.primitives.shot import ShotId
from frnn.sources import read_table
from frnn.sources.tables.headers import bare

log = logging.getLogger(__name__)

SPLITS = ("train", "validation", "test")


def read_split_file(path: Path, fold: int | None, shots: Sequence[ShotId]) -> dict[ShotId, str]:
    """The split of each shot that the file names. With `fold`, that is test and the rest train."""
    table = read_table(path).rename(columns=lambda name: str(name).strip().casefold())
    column = "split" if fold is None else "fold"
    if column == "split" and "split" not in table and "fold" in table:
        raise InputError(f"{path}: holds folds; name the one to test on with data.split.fold")
    for name in ("shot", column):
        if name not in table:
            raise InputError(f"{path}: has no column '{name}'{suggest(name, table.columns)}")

    namesakes = defaultdict(list)
    for shot in shots:
        namesakes[shot.number].append(shot)
    given: dict[ShotId, str] = {}
    unmatched = 0
    for line, row in zip(table.index, table.to_dict("records"), strict=True):
        place = f"{path}, {table.index.name or 'row'} {line}"
        matches = namesakes[_whole(row["shot"], "shot", place)]
        if "machine" in row:
            matches = [shot for shot in matches if bare(shot.machine) == bare(str(row["machine"]))]
        if len(matches) > 1:
            raise InputError(f"{place}: several machines have that shot; add a machine column")
        unmatched += not matches
        split = _split(row[column], fold, place)
        for shot in matches:
            if given.setdefault(shot, split) != split:
                raise InputError(f"{place}: {shot} is in both {given[shot]} and {split}")
    if not given:
        raise InputError(f"{path}: names none of the labelled shots, such as {shots[0]}")
    if fold is not None and "test" not in given.values():
        raise InputError(f"{path}: has no shot in fold {fold}")
    if unmatched:
        log.warning("%s: %d of its rows name no labelled shot", path, unmatched)
    return given


def _split(cell: object, fold: int | None, place: str) -> str:
    if fold is not None:
        return "test" if _whole(cell, "fold", place) == fold else "train"
    name = str(cell).strip().casefold()
    if name not in SPLITS:
        raise InputError(f"{place}: the split should be train, validation or test, not '{cell}'")
    return name


def _whole(cell: object, column: str, place: str) -> int:
    try:
        return int(str(cell).removesuffix(".0"))
    except ValueError:
        raise InputError(f"{place}: {column} should be a whole number, not '{cell}'") from None
