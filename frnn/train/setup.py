"""Before the first epoch, on one rank: find the data, split it, and open or resume the run."""

import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from frnn.config import Config
from frnn.evaluate import check_rule, clean_shots_needed
from frnn.models.model import Weights
from frnn.predictor.folder import VERSION, Ancestry, RunFolder, RunRecord, changes, digest
from frnn.predictor.input_checks import describe_inputs
from frnn.predictor.predictor import Predictor, PredictorSpec
from frnn.preprocess.layers import expand
from frnn.preprocess.normalise import fit_normaliser
from frnn.preprocess.pipeline import open_as_store
from frnn.preprocess.recipe import ResolvedRecipe
from frnn.preprocess.splits import Splits, split_shots
from frnn.preprocess.store import Store
from frnn.preprocess.summary import describe_left_out, describe_shots, summarise_store
from frnn.primitives.errors import InputError
from frnn.primitives.files import write_text
from frnn.primitives.settings import with_absolute_paths
from frnn.primitives.shot import ShotId, among

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    path: Path
    predictor: Predictor
    seen: set[ShotId]

    @classmethod
    def load(cls, path: Path) -> "Start":
        folder = RunFolder(path)
        seen = folder.read_seen()
        return cls(path, folder.read_predictor(), seen)

    @property
    def ancestry(self) -> Ancestry:
        content = b"".join(weight.tobytes() for _, weight in sorted(self.predictor.weights.items()))
        return Ancestry(weights=hashlib.sha256(content).hexdigest(), seen=tuple(sorted(self.seen)))

    def inherit(self, design: PredictorSpec, splits: Splits) -> PredictorSpec:
        """Machines that the earlier run knew keep their statistics, which its weights expect."""
        earlier = self.predictor.spec
        if design.model.is_baseline:
            raise InputError("training.start_from is for networks; a baseline is fitted afresh")
        shared = bool(design.normaliser.machines.keys() & earlier.normaliser.machines.keys())
        ours, theirs = _shape(design, shared), _shape(earlier, shared)
        if key := next((key for key in ours if ours[key] != theirs[key]), None):
            cause = f"its {key} is {theirs[key]}, not {ours[key]}"
            raise InputError(f"{self.path}: cannot be started from: {cause}")
        if earlier.simulated == design.simulated:  # else equal numbers are mere chance
            self._check_overlap(splits)
        machines = design.normaliser.machines | earlier.normaliser.machines
        inherited = [
            recording.but(machines=absent)
            for recording in earlier.recordings
            if (absent := tuple(m for m in recording.machines if m not in design.machines))
        ]
        return design.but(
            normaliser=earlier.normaliser.but(machines=machines),
            recordings=(*design.recordings, *inherited),
            inputs=earlier.inputs | design.inputs,
        )

    def _check_overlap(self, splits: Splits) -> None:
        folder = RunFolder(self.path)
        cure = f"keep its splits with data.split.file={folder.splits}"
        if seen := among((entry.id for entry in splits.get("test", ())), self.seen):
            raise InputError(
                f"{self.path}: has learnt from {len(seen):,} of this run's test shots, "
                f"such as {seen[0]}; {cure}"
            )
        tuned = {shot for shot, (split, _) in folder.read_splits().items() if split == "validation"}
        if seen := among((entry.id for entry in splits["validation"]), self.seen - tuned):
            raise InputError(
                f"{self.path}: was trained on {len(seen):,} of this run's validation shots, "
                f"which would flatter its threshold; {cure}"
            )


def _shape(design: PredictorSpec, same_machine: bool) -> dict[str, object]:
    """What the weights rest on, and for a machine that keeps its statistics, what those do."""
    signals = {name: design.recipe.signals[name] for name in design.recipe.kept}
    keys = ("derive", "channels", *(("unit", "scale", "absolute") if same_machine else ()))
    return {
        **{f"model.{key}": value for key, value in design.model if key != "dropout"},
        "data.signals": list(signals),
        **{f"{name}.{key}": getattr(how, key) for name, how in signals.items() for key in keys},
        "data.dt": design.recipe.dt,
        "data.normaliser": design.normaliser.settings,
        "number of horizons": len(design.objective.horizons),
        "list of causes": design.causes,
    }


@dataclass(frozen=True)
class JobSpec:
    """What every rank needs to train."""

    config: Config
    """Resolved: it spells out the recipe that was followed."""
    design: PredictorSpec
    store: Path
    splits: Splits
    start: Weights | None
    """Of the run that this one fine-tunes, unless that is gone."""

    def open_store(self) -> Store:
        """This host's copy of it, if there is one."""
        staged = self.config.data.staged
        if not staged or self.store != self.config.data.source:
            return Store(self.store, self.design.recipe.kept)
        with Store(staged) as copy:
            held = set(copy.entries)
        if not all(held.issuperset(shots) for shots in self.splits.values()):
            raise InputError(f"data.staged: {staged} is not a copy of {self.store}")
        return Store(staged, self.design.recipe.kept)


def set_up_job(
    config: Config, folder: RunFolder, check: Callable[[PredictorSpec, Splits], None] | None = None
) -> JobSpec:
    """Nothing in the folder changes until the job has proved to be the same run, or a new one."""
    earlier = folder.read_record() if folder.record.exists() else None
    with _open_data(config, folder) as store:
        recipe = store.recipe.but(source=expand(config.data).source)
        config = with_absolute_paths(config.but(data=config.data.but(**dict(recipe))))
        splits = split_shots(store.entries, config.data.split, config.seed)
        _announce(store, splits)
        _check(config, recipe, splits)
        if earlier and folder.has_progress:
            parent = _require_same_run(earlier, config, splits, folder)
            record = earlier.but(config=config, version=VERSION)
            if not record.design.recordings:  # Format 2 kept none.
                record = record.but(design=record.design.but(**_about_sources(store, splits)))
            start = parent.predictor.weights if parent else None
        else:
            record, start = _begin(config, _design(config, recipe, store, splits), splits)
        if check:
            check(record.design, splits)
        write_text(folder.record, record.model_dump_json())
        write_text(folder.config, config.as_yaml())
        folder.write_splits(splits)
        path = store.path
        if path != recipe.source:
            path = path.replace(folder.store)
            if config.data.staged:
                log.warning("data.staged is not used, since the recipe changes the store's shots")
        elif not folder.has_progress and path != folder.store.resolve():
            folder.store.unlink(missing_ok=True)  # of a start that came to nothing
    return JobSpec(config, record.design, path, splits, start)


@contextmanager
def _open_data(config: Config, folder: RunFolder) -> Iterator[Store]:
    """The model's inputs, in the user's store or in a new one that is not yet the run's."""
    recipe, candidate = expand(config.data), folder.path.absolute() / ".candidate.h5"
    own = recipe.source == folder.store.resolve()  # which holds any other sources already
    try:
        candidate.unlink(missing_ok=True)
        with open_as_store(recipe, candidate, () if own else config.data.others) as whole:
            layout = whole.recipe.layout
        if own and whole.path == candidate:
            raise InputError(f"{folder.store}: was made by another recipe, so this is another run")
        names = [signal.name for signal in layout if config.data.profiles or signal.channels == 1]
        if not names:
            raise InputError(f"{recipe.source}: has only profiles, and data.profiles is false")
        with Store(whole.path, names) as store:
            yield store
    finally:
        candidate.unlink(missing_ok=True)


def _announce(store: Store, splits: Splits) -> None:
    summary = summarise_store(store)
    log.info("data: %s", describe_shots(summary))
    for note in summary["notes"]:
        log.info("note: %s", note)
    if left_out := describe_left_out(store, {shot.id for some in splits.values() for shot in some}):
        log.info("left out: %s", left_out)
    log.info("split: %s", ", ".join(f"{len(some):,} {name}" for name, some in splits.items()))


def _begin(
    config: Config, design: PredictorSpec, splits: Splits
) -> tuple[RunRecord, Weights | None]:
    record = RunRecord(config=config, data=digest(splits), design=design)
    if not config.training.start_from:
        return record, None
    start = Start.load(config.training.start_from)
    record = record.but(design=start.inherit(design, splits), ancestry=start.ancestry)
    return record, start.predictor.weights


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


def _require_same_run(
    earlier: RunRecord, config: Config, splits: Splits, folder: RunFolder
) -> Start | None:
    """Gives the run that it started from, which may be gone by now, but may not be another."""
    differences, path = changes(earlier.config, config), config.training.start_from
    if not differences and earlier.data != digest(splits):
        differences = ["the shots, their labels or their splits have changed"]
    parent = Start.load(path) if path and path.exists() else None
    if (parent or not path) and (parent and parent.ancestry) != earlier.ancestry:
        differences.append("it started from other weights")
    if differences:
        raise InputError(
            f"{folder.path}: holds another run: {'; '.join(differences[:5])}. "
            "Choose another out, or remove the folder"
        )
    return parent


def _design(config: Config, recipe: ResolvedRecipe, store: Store, splits: Splits) -> PredictorSpec:
    training_shots = map(store.read, splits["train"])
    return PredictorSpec(
        recipe=recipe,
        normaliser=fit_normaliser(config.data.normaliser, recipe.layout, training_shots),
        model=config.model,
        target=config.target,
        causes=_causes(splits) if config.target.cause_weight else (),
        alarm=config.alarm,
        simulated=store.provenance.simulated,
        **_about_sources(store, splits),
    )


def _about_sources(store: Store, splits: Splits) -> dict[str, Any]:
    return {"recordings": store.recordings, "inputs": describe_inputs(store, splits["train"])}


def _causes(splits: Splits) -> tuple[str, ...]:
    labels = (entry.label for entry in splits["train"])
    causes = sorted({label.cause for label in labels if label and label.disruptive} - {""})
    if len(causes) < 2:
        raise InputError("target.cause_weight needs training shots labelled with several causes")
    return tuple(causes)
