"""Before the first epoch, on one rank: find the data, split it, and open or resume the run."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from frnn.config.schema import Config
from frnn.evaluate import check_rule, clean_shots_needed
from frnn.models.blueprint import Weights
from frnn.preprocess.normalise import fit_normaliser
from frnn.preprocess.pipeline import open_joined, ready_store
from frnn.preprocess.recipe import Recipe, ResolvedRecipe
from frnn.preprocess.recipe_files import expand
from frnn.preprocess.splits import Splits, split_shots
from frnn.preprocess.store import Store
from frnn.preprocess.summary import describe_exclusions, describe_shots, summarise_store
from frnn.primitives.errors import InputError
from frnn.primitives.files import write_text
from frnn.primitives.settings import with_absolute_paths
from frnn.run.design import Design
from frnn.run.folder import Record, RunFolder
from frnn.run.identity import changes, digest
from frnn.train.fine_tune import inherit, load_start

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """What every rank needs to train."""

    config: Config
    """Resolved: it spells out the recipe that was followed."""
    design: Design
    store: Path
    splits: Splits
    start: Weights | None
    """Of the run that this one fine-tunes."""

    def open_store(self) -> Store:
        return Store(self.store, self.design.recipe.kept)


def make_plan(config: Config, folder: RunFolder) -> Plan:
    """Nothing in the folder changes until the job has proved to be the same run, or a new one."""
    earlier = folder.read_record() if folder.record.exists() else None
    recipe = expand(config.data)
    with (
        _as_store(recipe, config.data.others, folder) as path,
        Store(path, _inputs(path, recipe, config)) as store,
    ):
        _announce(store)
        recipe = store.recipe.model_copy(update={"source": recipe.source})
        config = _resolved(config, recipe)
        splits = split_shots(store.entries, config.data.split, config.seed)
        log.info("split: %s", ", ".join(f"{len(some):,} {name}" for name, some in splits.items()))
        _check(config, recipe, splits)
        parent = config.training.start_from
        start = load_start(parent, splits) if parent else None
        weights = start.weights if start else None
        data = digest(splits, weights)
        if earlier:
            _require_same_run(earlier, config, data, folder)
        design = earlier.design if earlier else _design(config, recipe, store, splits)
        if parent and start and not earlier:
            design = inherit(design, start.design, parent)
        write_text(folder.record, Record(config=config, data=data, design=design).model_dump_json())
        write_text(folder.config, config.as_yaml())
        folder.write_splits(splits)
        kept = path if path == recipe.source else path.replace(folder.store)
    return Plan(config, design, kept, splits, weights)


@contextmanager
def _as_store(recipe: Recipe, others: Sequence[Path], folder: RunFolder) -> Iterator[Path]:
    """The source itself if it is a store that already follows the recipe, else a new store."""
    if not others and (ready := ready_store(recipe)):
        yield ready
        return
    if recipe.source == folder.store.resolve():
        raise InputError(f"{folder.store}: was made by another recipe, so this is another run")
    candidate = folder.path.absolute() / ".candidate.h5"
    try:
        with open_joined(recipe, others) as prepared:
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
    """With the recipe spelt out, and paths that hold from any working folder."""
    data = config.data.model_copy(update=dict(recipe))
    return with_absolute_paths(config.model_copy(update={"data": data}))


def _check(config: Config, recipe: ResolvedRecipe, splits: Splits) -> None:
    """What the data cannot serve, before the folder is tied to this configuration."""
    longest = max(shot.steps for shot in splits["train"])
    if (
        config.target.ranking_weight
        and longest > config.training.length
        and not config.model.is_baseline
    ):
        raise InputError(
            "target.ranking_weight is a loss on whole shots, so a patch must hold them: "
            f"raise training.length to {longest:,}"
        )
    check_rule(config.alarm, recipe.layout)
    clean = sum(not (shot.label and shot.label.disruptive) for shot in splits["validation"])
    if clean < (needed := clean_shots_needed(config.alarm)):
        raise InputError(
            f"alarm.tune={config.alarm.tune} needs {needed:,} clean validation shots and there are "
            f"{clean:,}; raise data.split.validation or alarm.false_alarms"
        )


def _require_same_run(earlier: Record, config: Config, data: str, folder: RunFolder) -> None:
    differences = changes(earlier.config, config)
    if not differences and earlier.data != data:
        differences = ["the shots, their labels or splits, or the starting weights have changed"]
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
        causes=_causes(splits) if config.target.cause_weight else (),
        alarm=config.alarm,
        simulated=store.provenance.simulated,
    )


def _causes(splits: Splits) -> tuple[str, ...]:
    labels = (entry.label for entry in splits["train"])
    causes = sorted({label.cause for label in labels if label and label.disruptive} - {""})
    if len(causes) < 2:
        raise InputError("target.cause_weight needs training shots labelled with several causes")
    return tuple(causes)
