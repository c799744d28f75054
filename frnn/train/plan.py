"""Before the first epoch, on one rank: find the data, split it, and open or resume the run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from frnn.config.schema import Config
from frnn.preprocess.normalise import fit_normaliser
from frnn.preprocess.pipeline import open_shots, ready_store
from frnn.preprocess.recipe import Recipe, ResolvedRecipe
from frnn.preprocess.recipe_files import expand
from frnn.preprocess.splits import Splits, split_shots
from frnn.preprocess.store import Store
from frnn.preprocess.summary import describe_exclusions, describe_shots, summarise_store
from frnn.primitives.errors import InputError
from frnn.primitives.files import write_text
from frnn.run.folder import Record, RunFolder
from frnn.run.identity import changes, digest
from frnn.run.predictor import Design

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """What every rank needs to train."""

    config: Config
    """Resolved: it spells out the recipe that was followed."""
    design: Design
    store: Path
    splits: Splits

    def open_store(self) -> Store:
        return Store(self.store, self.design.recipe.kept)


def make_plan(config: Config, folder: RunFolder) -> Plan:
    """Nothing in the folder changes until the job has proved to be the same run, or a new one."""
    earlier = folder.read_record() if folder.record.exists() else None
    recipe = expand(config.data)
    with _as_store(recipe, folder) as path, Store(path, _inputs(path, recipe, config)) as store:
        _announce(store)
        recipe = store.recipe.model_copy(update={"source": recipe.source})
        config = _resolved(config, recipe)
        splits = split_shots(store.entries, config.data.split, config.seed)
        if earlier:
            _require_same_run(earlier, config, splits, folder)
        design = earlier.design if earlier else _design(config, recipe, store, splits)
        record = Record(config=config, data=digest(splits), design=design)
        write_text(folder.record, record.model_dump_json(indent=1))
        write_text(folder.config, config.as_yaml())
        folder.write_splits(splits)
        kept = path if path == recipe.source else path.replace(folder.store)
    log.info("split: %s", ", ".join(f"{len(shots):,} {name}" for name, shots in splits.items()))
    return Plan(config, design, kept, splits)


@contextmanager
def _as_store(recipe: Recipe, folder: RunFolder) -> Iterator[Path]:
    """The source itself if it is a store that already follows the recipe, else a new store."""
    if ready := ready_store(recipe):
        yield ready
        return
    if recipe.source == folder.store.resolve():
        raise InputError(f"{folder.store}: was made by another recipe, so this is another run")
    candidate = folder.path.absolute() / ".candidate.h5"
    try:
        with open_shots(recipe) as prepared:
            prepared.save(candidate)
        yield candidate
    finally:
        candidate.unlink(missing_ok=True)


def _inputs(path: Path, recipe: Recipe, config: Config) -> list[str]:
    with Store(path, recipe.kept) as store:
        layout = store.recipe.layout
    names = [signal.name for signal in layout if config.data.profiles or signal.channels == 1]
    if not names:
        raise InputError(f"{recipe.source}: has only profiles, and data.profiles is false")
    return names


def _announce(store: Store) -> None:
    summary = summarise_store(store)
    log.info("data: %s", describe_shots(summary))
    for note in summary["notes"]:
        log.info("note: %s", note)
    if summary["excluded"]:
        log.info("left out: %s", describe_exclusions(summary["excluded"]))


def _resolved(config: Config, recipe: ResolvedRecipe) -> Config:
    split = config.data.split
    split = split.model_copy(update={"file": split.file and split.file.absolute()})
    data = config.data.model_copy(update=dict(recipe) | {"split": split})
    return config.model_copy(update={"data": data, "out": config.out.absolute()})


def _require_same_run(earlier: Record, config: Config, splits: Splits, folder: RunFolder) -> None:
    differences = changes(earlier.config, config)
    if not differences and earlier.data != digest(splits):
        differences = ["the shots, their labels or their splits have changed"]
    if differences:
        raise InputError(
            f"{folder.path}: holds another run: {'; '.join(differences[:5])}. "
            "Choose another out, or remove the folder"
        )


def _design(config: Config, recipe: ResolvedRecipe, store: Store, splits: Splits) -> Design:
    training_shots = map(store.read, splits["train"])
    return Design(
        recipe=recipe,
        normaliser=fit_normaliser(config.data.normaliser, recipe.layout, training_shots),
        model=config.model,
        target=config.target,
        alarm=config.alarm,
        simulated=store.provenance.simulated,
    )
