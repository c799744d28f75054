"""Before the first trial: preprocess and split the shots once, and begin or join the sweep."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from frnn.config import Config
from frnn.predictor.folder import RunFolder, changes, digest
from frnn.preprocess.layers import expand
from frnn.preprocess.pipeline import open_as_store
from frnn.preprocess.splits import Splits, SplitSettings, split_shots
from frnn.preprocess.store import Store
from frnn.preprocess.summary import describe_shots, summarise_store
from frnn.primitives.errors import InputError
from frnn.primitives.files import remove_leftovers, write_text
from frnn.primitives.settings import with_absolute_paths
from frnn.studies.sweep.checks import sweeps_recipe
from frnn.studies.sweep.folder import SweepFolder, SweepRecord, local_locking, lock, try_lock
from frnn.studies.sweep.journal import Journal
from frnn.studies.sweep.settings import Point, Search, Sweep
from frnn.studies.sweep.validation_set import files_digest, labels_digest, reading, with_data

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SweepSpec:
    """What every worker needs to train any trial."""

    sweep: Sweep
    folder: SweepFolder
    record: SweepRecord
    store: Path
    """The user's own, if that follows the base's recipe; else the sweep's."""

    def trial_config(self, point: Point, out: Path) -> Config:
        """The split comes from the sweep's file, so that no seed or recipe can move a shot."""
        config = with_absolute_paths(self.sweep.config_at(point)).but(out=out)
        if not sweeps_recipe(self.sweep):
            config = reading(config, self.record.config.data, self.store)
        return with_data(config, split=SplitSettings(file=self.folder.splits))


@contextmanager
def joined(sweep: Sweep) -> Iterator[SweepSpec]:
    """While the block lasts, the folder cannot become another sweep's."""
    folder = SweepFolder(sweep.out.resolve())
    folder.read_record()  # to leave not even a lock in a folder that is not ours
    with lock(folder.lock("folder")):
        spec = _set_up(sweep, folder)
        member = lock(folder.lock("members"), shared=True)
    if option := local_locking(folder.path):
        log.warning("%s is mounted with %s: work on it from one host at a time", sweep.out, option)
    with member:
        yield spec


def _set_up(sweep: Sweep, folder: SweepFolder) -> SweepSpec:
    """Nothing in the folder changes until the job has proved to be the same sweep, or a new one."""
    earlier, base = folder.read_record(), with_absolute_paths(sweep.base_config())
    recipe, files, draft = expand(base.data), files_digest(base), folder.path / ".candidate.h5"
    remove_leftovers(folder.path)
    draft.unlink(missing_ok=True)
    kept = earlier and earlier.files == files and folder.store.exists()
    try:
        with Store(folder.store) if kept else open_as_store(recipe, draft, base.data.others) as got:
            splits = split_shots(got.entries, base.data.split, base.seed)
            config = with_data(base, **dict(got.recipe.but(source=recipe.source)))
            record = _record(sweep.search, config, splits, files, got.provenance.simulated)
            log.info("data: %s", describe_shots(summarise_store(got)))
            store = got.path
        if earlier and (differences := _differences(earlier, record)):
            _require_unbegun(folder, earlier, differences)
            if kept:
                store = store.replace(draft)
            folder.clear()
        write_text(folder.record, record.model_dump_json())
        if store == draft:  # an earlier one has the same shots, and may be open on other hosts
            store = folder.store if folder.store.exists() else draft.replace(folder.store)
    finally:
        draft.unlink(missing_ok=True)
    if not folder.splits.exists():
        RunFolder(folder.path).write_splits(splits)
    log.info("split: %s", ", ".join(f"{len(some):,} {name}" for name, some in splits.items()))
    return SweepSpec(sweep, folder, record, store)


def _record(
    search: Search, config: Config, splits: Splits, files: str, simulated: bool
) -> SweepRecord:
    start = config.training.start_from and RunFolder(config.training.start_from).predictor
    return SweepRecord(
        search=search,
        config=config,
        data=digest(splits),
        validation=labels_digest(splits),
        start=hashlib.sha256(start.read_bytes()).hexdigest() if start and start.exists() else None,
        files=files,
        simulated=simulated,
    )


def _differences(before: SweepRecord, now: SweepRecord) -> list[str]:
    was, space = before.search.space, now.search.space
    found = [f"the space of {key} differs" for key in was | space if was.get(key) != space.get(key)]
    for key, value in now.search:
        if key != "space" and value != (old := getattr(before.search, key)):
            found.append(f"{key} was {old}, and is now {value}")
    epochs, training = before.config.training.epochs, now.config.training
    if training.epochs != epochs:  # which a run may raise, but finished trials cannot follow
        found.append(f"training.epochs was {epochs}, and is now {training.epochs}")
    found += changes(before.config, now.config.but(training=training.but(epochs=epochs)))
    if not found and before.data != now.data:
        found.append("the shots, their labels or their splits have changed")
    if before.start != now.start:
        found.append("its trials started from other weights")
    return found


def _require_unbegun(folder: SweepFolder, earlier: SweepRecord, differences: list[str]) -> None:
    """A sweep that came to nothing, and that nobody works on, makes way for its correction."""
    if alone := try_lock(folder.lock("members")):
        alone.close()
    if not alone or Journal(folder, earlier.search).trained_point() is not None:
        raise InputError(
            f"{folder.path}: holds another sweep: {'; '.join(differences[:5])}. "
            "Choose another out, or remove the folder"
        )
