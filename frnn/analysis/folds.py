"""Dividing shots into folds, blind to their labels and signals."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
import pandas as pd

from frnn.primitives.errors import InputError, suggest
from frnn.primitives.shot import ShotId
from frnn.sources import read_table

_FEWEST_BLOCKS, _FEWEST_BLOCKS_A_FOLD = 20, 4


def grouped_folds(shots: Sequence[ShotId], folds: int, block: int, seed: int) -> pd.DataFrame:
    """machine, shot and fold. Each machine's blocks of neighbours are shuffled and dealt out."""
    if not 2 <= folds <= len(shots):
        raise InputError(
            f"folds should be from 2 to the {len(shots):,} labelled shots, not {folds}"
        )
    rng = np.random.default_rng(seed)
    blocks = []
    for _, members in groupby(sorted(shots), key=lambda shot: shot.machine):
        own = list(members)
        size = max(1, min(block, len(own) // max(_FEWEST_BLOCKS, _FEWEST_BLOCKS_A_FOLD * folds)))
        starts = rng.permutation(np.arange(0, len(own), size))
        blocks += [own[start : start + size] for start in starts]
    rows = [(*shot, turn % folds) for turn, members in enumerate(blocks) for shot in members]
    return pd.DataFrame(sorted(rows), columns=["machine", "shot", "fold"])


def folds_in(path: Path) -> list[int]:
    """The folds that a user's table names, in rising order."""
    table = read_table(path).rename(columns=lambda name: str(name).strip().casefold())
    if "fold" not in table:
        raise InputError(f"{path}: has no column 'fold'{suggest('fold', table.columns)}")
    numbers = pd.to_numeric(table["fold"], errors="coerce")
    if len(bad := table["fold"][~(numbers % 1 == 0)]):
        place = f"{path}, {table.index.name or 'row'} {bad.index[0]}"
        raise InputError(f"{place}: fold should be a whole number, not '{bad.iloc[0]}'")
    if numbers.nunique() < 2:
        raise InputError(f"{path}: should name at least two folds")
    return sorted(set(map(int, numbers)))
