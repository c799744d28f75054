"""Cross-validation: an ordinary run for each fold and seed, all on one store."""

import logging
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import groupby, product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from frnn.config import Config
from frnn.hardware.world import World
from frnn.predictor.folder import changes, digest
from frnn.preprocess.layers import expand
from frnn.preprocess.pipeline import open_as_store
from frnn.preprocess.recipe import ResolvedRecipe
from frnn.preprocess.splits import split_shots
from frnn.preprocess.store import Entry
from frnn.primitives.errors import InputError, suggest
from frnn.primitives.files import write_text
from frnn.primitives.settings import with_absolute_paths
from frnn.primitives.shot import ShotId
from frnn.primitives.tables import write_table
from frnn.sources import read_table
from frnn.studies.crossval_folder import CrossvalFolder, CrossvalRecord, summarise
from frnn.train.job import run_job

log = logging.getLogger(__name__)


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


_USUAL_FOLDS = 5


def cross_validate(config: Config, folds: int | None, seeds: int, world: World) -> dict[str, Any]:
    """Train or resume every run in `config.out`, and give their summary. All ranks call this."""
    _check(config, seeds)
    folder = CrossvalFolder(config.out)
    with folder.claim() if world.is_root else nullcontext():
        shared, numbers = world.on_root(lambda: _prepare(config, folds, folder))
        cases = [(fold, config.seed + k) for k, fold in product(range(seeds), numbers)]
        for count, (fold, seed) in enumerate(cases, start=1):
            log.info("run %d of %d: fold %d, seed %d", count, len(cases), fold, seed)
            split = shared.data.split.model_copy(update={"fold": fold})
            own = {"out": folder.run(fold, seed).path, "seed": seed}
            run_job(_with_data(shared, split=split).model_copy(update=own), world)
        return world.on_root(lambda: _conclude(folder, cases, config))


def _check(config: Config, seeds: int) -> None:
    split = config.data.split
    if not 1 <= seeds <= 2**31 - config.seed:
        raise InputError(f"seeds should be at least 1, and the last under 2**31, not {seeds}")
    if split.fold is not None:
        raise InputError("crossval tests on every fold in turn; remove data.split.fold")
    if split.test_machine or (split.by == "date" and not split.file):
        key = "test_machine" if split.test_machine else "by=date"
        raise InputError(f"data.split.{key} names one test set, so it has no folds; use train")


def _prepare(config: Config, folds: int | None, folder: CrossvalFolder) -> tuple[Config, list[int]]:
    """What the runs share, and the folds. The folder changes only once the job is known to fit."""
    config, recipe = with_absolute_paths(config), expand(config.data)
    home, given = CrossvalFolder(config.out), config.data.split.file
    if not given and folder.folds.exists() and not folder.made_its_folds:
        raise InputError(f"{folder.folds}: would be overwritten; name it in data.split.file")
    with tempfile.TemporaryDirectory(prefix=".candidate", dir=folder.path) as scratch:
        draft = CrossvalFolder(Path(scratch))
        with open_as_store(recipe, draft.store, config.data.others) as store:
            entries = [entry for entry in store.entries if entry.label]
            made = store.path == draft.store
            config = _reading(config, store.recipe, home.store if made else store.path)
        numbers = _choose_folds(entries, config, folds, draft.folds)
        data = _digest(entries, config, given or draft.folds, numbers)
        record = CrossvalRecord(config=config, folds=len(numbers), data=data)
        if folder.has_begun:
            _require_same(folder, record)
        write_text(folder.record, record.model_dump_json())
        folder.summary.unlink(missing_ok=True)
        for file in filter(Path.exists, (draft.store, draft.folds)):
            file.replace(folder.path / file.name)
    split = config.data.split.model_copy(update={"file": given or home.folds})
    return _with_data(config, split=split), numbers


def _choose_folds(entries: list[Entry], config: Config, folds: int | None, path: Path) -> list[int]:
    """Those of the user's file, or else new ones, which are written to `path`."""
    split = config.data.split
    if split.file:
        numbers = folds_in(split.file)
        if folds not in (None, len(numbers)):
            raise InputError(f"{split.file}: names {len(numbers)} folds, not {folds}")
        return numbers
    folds = _USUAL_FOLDS if folds is None else folds
    seed = config.seed if split.seed is None else split.seed
    write_table(path, grouped_folds([entry.id for entry in entries], folds, split.block, seed))
    return list(range(folds))


def _digest(entries: list[Entry], config: Config, file: Path, numbers: list[int]) -> str:
    """Splitting every fold now also finds one that lacks a class, before any is trained."""
    tested = {}
    for fold in numbers:
        split = config.data.split.model_copy(update={"file": file, "fold": fold})
        try:
            tested[str(fold)] = split_shots(entries, split, config.seed)["test"]
        except InputError as error:
            raise InputError(f"fold {fold}: {error}") from error
    return digest(tested)


def _require_same(folder: CrossvalFolder, now: CrossvalRecord) -> None:
    before = folder.read_record()
    differences = changes(before.config, now.config)
    if before.folds != now.folds:
        differences.append(f"it has {before.folds} folds, not {now.folds}")
    if not differences and before.data != now.data:
        differences = ["the shots, their labels or their folds have changed"]
    if differences:
        raise InputError(
            f"{folder.path}: holds another cross-validation: {'; '.join(differences[:5])}. "
            "Choose another out, or remove the folder"
        )


def _conclude(
    folder: CrossvalFolder, cases: list[tuple[int, int]], config: Config
) -> dict[str, Any]:
    summary = summarise({case: folder.run(*case) for case in cases}, config.alarm)
    folder.write_summary(summary)
    return summary


def _reading(config: Config, recipe: ResolvedRecipe, store: Path) -> Config:
    """With the store in place of the sources that it was made from."""
    return _with_data(config, **dict(recipe) | {"source": store, "others": ()})


def _with_data(config: Config, **keys: Any) -> Config:
    return config.model_copy(update={"data": config.data.model_copy(update=keys)})
