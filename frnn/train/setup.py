"""Before the first epoch, on one rank: find the data, split it, and open or resume the run."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from frnn.config import Config
from frnn.evaluate import check_rule
from frnn.evaluate.thresholds import check_shots_to_tune_on, check_tuning
from frnn.models.model import Weights
from frnn.models.settings import BASELINES, ModelSettings
from frnn.predictor import job_data
from frnn.predictor.folder import (
    VERSION,
    Ancestry,
    KeptShot,
    RunFolder,
    RunRecord,
    left_out_by_shot,
)
from frnn.predictor.input_checks import describe_inputs
from frnn.predictor.predictor import PredictorSpec
from frnn.preprocess.normalise import fit_normaliser
from frnn.preprocess.recipe import Recording, ResolvedRecipe
from frnn.preprocess.splits import Splits, split_shots
from frnn.preprocess.store import Store, Verified
from frnn.preprocess.summary import describe_left_out, describe_shots, summarise_store
from frnn.primitives.errors import InputError
from frnn.primitives.settings import with_absolute_paths
from frnn.primitives.shot import ShotId
from frnn.primitives.stopwatch import Stopwatch
from frnn.train import preset
from frnn.train.parent import Parent
from frnn.train.preset import Choices

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobSpec:
    """What every rank needs to train."""

    config: Config
    """The configuration, with the recipe that was followed spelt out."""
    spec: PredictorSpec
    store: Path
    splits: Splits
    start: Weights | None
    """The weights of the run that this one fine-tunes, unless that run is gone."""
    ancestry: Ancestry | None = None
    verified: Verified | None = None
    """The parts of the store whose checksums were verified while the job was set up."""

    @property
    def left_out_by_shot(self) -> dict[ShotId, np.ndarray]:
        return left_out_by_shot(self.config, job_data.split_names(self.splits), self.ancestry)

    @property
    def left_out(self) -> np.ndarray | None:
        """(training shots, members) bool: whether cross-fitting keeps the shot from the member."""
        if not self.config.data.split.cross_fit:
            return None
        return np.array(list(self.left_out_by_shot.values()))

    def open_store(self) -> Store:
        """Open the store, or this host's staged copy of it."""
        staged = self.config.data.staged
        if not staged or self.store != self.config.data.source:
            return Store(self.store, self.spec.recipe.kept, self.verified)
        with Store(staged) as copy:
            held = set(copy.entries)
        if not all(held.issuperset(shots) for shots in self.splits.values()):
            raise InputError(f"data.staged: {staged} is not a copy of {self.store}")
        return Store(staged, self.spec.recipe.kept)


def set_up_job(
    config: Config,
    folder: RunFolder,
    check: Callable[[RunRecord, Splits], None] | None = None,
    workers: int = 1,
    clock: Stopwatch | None = None,
    on_network: Callable[[ModelSettings], object] | None = None,
) -> JobSpec:
    """Preprocess and split the shots, and begin or resume the run in `folder`.

    Nothing in the folder changes until the job has proved to be the same run, or a new one, and
    has passed the caller's `check`. `workers` counts the devices of all ranks, for the preset.
    `on_network` is told the model as soon as its type and size are settled, before the slow stages.
    """
    clock = clock or Stopwatch()
    earlier = folder.earlier_record() if folder.has_progress else None
    parent = _parent(config, has_begun=bool(earlier))
    config, reasons = _before_reading(config, earlier, parent)
    with job_data.draft_store(config, folder.store) as draft, _open_inputs(config, draft) as store:
        recipe = store.recipe.but(source=draft.recipe.source)
        corrected = recipe.but(exclude=draft.recipe.exclude, corrections=draft.recipe.corrections)
        config = with_absolute_paths(job_data.with_data(config, **dict(corrected)))
        _announce(store)
        (config, reasons), splits, kept = _split(Choices(config, reasons), store, earlier, parent)
        if on_network:
            on_network(config.model)
        if config.preset and not earlier:
            choices, old = Choices(config, reasons), {one.shot for one in kept}
            with clock("preset"):
                config, reasons = preset.choose(choices, store, splits["train"], workers, old)
        _announce_plan(config, reasons, store, splits)
        _check(config, recipe, splits)
        if earlier:
            record = _resume(earlier, config, store, splits, folder)
        else:
            with clock("statistics"):
                spec = _predictor_spec(config, recipe, store, splits)
            record = RunRecord(config=config, data=job_data.digest(splits), design=spec)
            record = parent.inherit(record, splits, kept) if parent else record
        record = record.but(reasons=reasons)
        if check:
            check(record, splits)
        folder.write_record(record)
        job_data.write_labels(folder.splits, splits)
        draft.promote(fresh=not earlier)
    if draft.is_new and config.data.staged:
        log.warning("data.staged is not used, since the recipe changes the store's shots")
    start = parent.predictor.weights if parent else None
    return JobSpec(config, record.spec, draft.path, splits, start, record.ancestry, store.verified)


def _parent(config: Config, has_begun: bool) -> Parent | None:
    """Load the run to fine-tune, which a run that has begun may outlive."""
    path = config.training.start_from
    if path and config.model.type in BASELINES:
        raise InputError("training.start_from is for networks; a baseline is fitted afresh")
    return Parent.load(path) if path and (path.exists() or not has_begun) else None


def has_enough_shots(config: Config, store: Store) -> bool:
    """Say whether a new run would find in each split the shots that it needs."""
    parent = _parent(config, has_begun=False)
    try:
        _split(_before_reading(config, None, parent), store, None, parent)
    except InputError as error:
        log.info("too few shots for %s: %s", config.model.type, error)
        return False
    return True


def _split(
    choices: Choices, store: Store, earlier: RunRecord | None, parent: Parent | None
) -> tuple[Choices, Splits, tuple[KeptShot, ...]]:
    """Split the shots, with the preset's say. Also give those that keep the parent's splits."""
    if earlier:
        kept = earlier.ancestry.kept if earlier.ancestry else ()
    else:
        kept = parent.kept_shots(store.entries) if parent else ()
    # A split by date keeps only the folds, since its held-out shots move later by themselves.
    places = {one.shot: one.split for one in kept if choices.config.data.split.by != "date"}
    if choices.config.preset and not earlier:
        if parent and parent.fixes_validation(kept):
            choices = preset.inherit_validation(choices, parent.record.config)
        choices = preset.choose_split(choices, store, places)
    config = choices.config
    split, needs_disruptions = config.data.split, config.needs_disruptions
    splits = split_shots(store.entries, split, config.seed, needs_disruptions, places)
    check_tuning(config.alarm, split.cross_fit)
    tuned_on = splits.get("validation", splits["train"])
    disruptive = sum(shot.disrupts for shot in tuned_on)
    check_shots_to_tune_on(config.alarm, disruptive, len(tuned_on) - disruptive)
    return choices, splits, kept


def _before_reading(config: Config, earlier: RunRecord | None, parent: Parent | None) -> Choices:
    choices = Choices(config, {})
    if not config.preset:
        return choices
    if earlier:
        return preset.chosen_before(config, earlier.config, earlier.reasons)
    if parent:
        choices = preset.inherit(choices, parent.record.config)
    return preset.choose_reading(choices)


def _open_inputs(config: Config, draft: job_data.Draft) -> Store:
    """Open a view of the signals that the model is to read."""
    layout = draft.store.recipe.layout
    names = [signal.name for signal in layout if config.data.profiles or signal.channels == 1]
    if not names:
        raise InputError(f"{draft.recipe.source}: has only profiles, and data.profiles is false")
    return Store(draft.store.path, names)


def _announce(store: Store) -> None:
    summary = summarise_store(store)
    log.info("data: %s", describe_shots(summary))
    for note in summary["notes"]:
        log.info("note: %s", note)


def _announce_plan(
    config: Config, reasons: Mapping[str, str], store: Store, splits: Splits
) -> None:
    if left_out := describe_left_out(store, {shot.id for some in splits.values() for shot in some}):
        log.info("left out: %s", left_out)
    log.info("split: %s", ", ".join(f"{len(some):,} {name}" for name, some in splits.items()))
    for keys, reason in config.choices(reasons):
        log.info("preset: %s\n        %s", keys, reason)
    if not config.preset and (hint := preset.hint(config, splits["train"], store.recipe.dt)):
        log.info("hint: %s", hint)


def _resume(
    earlier: RunRecord, config: Config, store: Store, splits: Splits, folder: RunFolder
) -> RunRecord:
    changes = job_data.config_changes(earlier.config, config)
    if any(change.startswith("alarm.") for change in changes):
        changes.append("`frnn retune` changes an alarm without training")
    folder.refuse_if_different(changes)
    folder.refuse_if_different(input_changes(folder, config, store, splits))
    spec = earlier.spec
    if not spec.recordings:  # Format 2 kept none.
        spec = spec.but(recordings=store.recordings, inputs=describe_inputs(store, splits["train"]))
    return earlier.but(config=config, spec=spec, version=VERSION)


def input_changes(folder: RunFolder, config: Config, store: Store, splits: Splits) -> list[str]:
    """How what a run began with has changed outside its configuration: its shots or its parent."""
    earlier = folder.read_record()
    found = job_data.shot_changes(earlier.data, folder.splits, splits)
    before, now = _calibrations(earlier.spec.recordings), _calibrations(store.recordings)
    changed = (key for key in before if now.get(key, before[key]) != before[key])
    found += [f"the scale or latency of {name} on {machine} differs" for machine, name in changed]
    parent, began_with = _parent(config, has_begun=True), earlier.ancestry
    is_gone = config.training.start_from and not parent
    if not is_gone and (parent and parent.ancestry) != (began_with and began_with.but(kept=())):
        found.append("it started from other weights")
    return found


def _calibrations(recordings: Iterable[Recording]) -> dict[tuple[str, str], tuple[float, float]]:
    """By machine and signal. New shots are read by these, even where stored shots are unchanged."""
    return {
        (machine, name): (signal.scale, signal.latency)
        for recording in recordings
        if recording.known
        for machine in recording.machines
        for name, signal in recording.recipe.signals.items()
    }


def _check(config: Config, recipe: ResolvedRecipe, splits: Splits) -> None:
    """Refuse what cannot work on this data, before the folder is tied to the configuration."""
    longest = max(shot.steps for shot in splits["train"])
    model, trains = config.model, config.training.epochs > 0
    if model.type in BASELINES:
        if config.training.start_from:
            raise InputError("training.start_from is a baseline's run, and has no weights to tune")
    elif trains and config.target.ranking_weight and longest > config.training.length:
        raise InputError(
            "target.ranking_weight is a loss on whole shots, so a patch must hold them: "
            f"raise training.length to {longest:,}"
        )
    check_rule(config.alarm, recipe.layout)
    if config.data.split.cross_fit and trains and not (model.has_members and model.ensemble > 1):
        raise InputError(
            "data.split.cross_fit needs a network or the anomaly model, and model.ensemble above 1"
        )


def _predictor_spec(
    config: Config, recipe: ResolvedRecipe, store: Store, splits: Splits
) -> PredictorSpec:
    learnt_from = [e for e in splits["train"] if config.model.is_supervised or not e.disrupts]
    return PredictorSpec(
        recipe=recipe,
        normaliser=fit_normaliser(config.data.normaliser, recipe.layout, learnt_from, store.map),
        model=config.model,
        target=config.target,
        causes=_causes(splits) if config.target.cause_weight else (),
        alarm=config.alarm,
        simulated=store.provenance.simulated,
        recordings=store.recordings,
        inputs=describe_inputs(store, splits["train"]),
    )


def _causes(splits: Splits) -> tuple[str, ...]:
    labels = (entry.label for entry in splits["train"])
    causes = sorted({label.cause for label in labels if label and label.disruptive} - {""})
    if len(causes) < 2:
        raise InputError("target.cause_weight needs training shots labelled with several causes")
    return tuple(causes)
