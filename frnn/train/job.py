"""A training job from configuration to report, the same on one rank as on many."""

import importlib
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import pandas as pd

from frnn.config import Config, unused_keys
from frnn.evaluate import AlarmSettings, shot_metrics, tune_threshold, verdicts
from frnn.hardware.devices import Devices, claim_devices
from frnn.hardware.shards import bytes_on_a_device, devices_of
from frnn.hardware.world import World
from frnn.models.baseline import Baseline, Example
from frnn.models.kernels.backend import RnnBackend, backend_for, scoring_backend
from frnn.models.model import NetworkModel, Weights, make_model
from frnn.models.network import check_network
from frnn.models.settings import BASELINES, NETWORKS, ModelSettings
from frnn.predictor import scoring
from frnn.predictor.drift import measure_reference
from frnn.predictor.folder import HISTORY_COLUMNS, RunFolder, RunRecord
from frnn.predictor.importance import importance_for_report
from frnn.predictor.looks import record_look
from frnn.predictor.predictor import Predictor
from frnn.predictor.reading import warn_of_like_names
from frnn.predictor.report import caution, write_run_report
from frnn.preprocess.audit import audit_store
from frnn.preprocess.splits import Splits
from frnn.preprocess.store import Entry, Store
from frnn.primitives.errors import InputError
from frnn.primitives.formatting import counted
from frnn.primitives.job_folder import write_json
from frnn.primitives.shot import ScoredShot, Shot, lead_of
from frnn.primitives.stopwatch import Stopwatch
from frnn.primitives.tables import write_table
from frnn.train.background import Background, hint_on_cores
from frnn.train.final_scores import FinalScorer, FinalScores
from frnn.train.loop import Watcher, train_network
from frnn.train.memory import ranks_on_this_host, require_memory
from frnn.train.reference import Scores, TreeScores, score_with_trees
from frnn.train.samplers import batch_size
from frnn.train.setup import JobSpec, set_up_job
from frnn.train.step import DTYPES, resolve_precision
from frnn.train.stopping import History, best_epoch, has_finished, is_over
from frnn.train.validation import validation_areas

log = logging.getLogger(__name__)

BESIDE = " beside training"
"""This follows a stage's name for the time that it took in a thread, while others went on."""

_STEPS_FOR_PROCESSES = 2**23
"""With fewer time steps, the audit and the trees take little longer than a process to start."""

T = TypeVar("T")
Findings = list[dict[str, str]]


@dataclass(frozen=True)
class FitResult:
    """The weights to keep. A baseline has no epochs, and so no history."""

    weights: Weights
    hardware: str
    history: History = ()
    best_epoch: int | None = None


@dataclass(frozen=True)
class _OfTheData:
    """What a report needs that does not depend on the network. Each waits for its result."""

    findings: Callable[[], Findings]
    trees: Callable[[], TreeScores]
    reference: Callable[[], pd.DataFrame]


def run_job(config: Config, world: World, warn: bool = True) -> dict[str, float]:
    """Start, resume or recognise as finished the run in `config.out`. All ranks call this.

    A caller that runs many like jobs sets `warn` for only the first, to hear of unused keys once.
    Returns the seconds that this rank spent in each stage, which add up to the job's. Of a stage
    that overlapped others they count only the wait, and its own time has a name ending in `BESIDE`.
    """
    clock = Stopwatch()
    with clock("other"), _open_job(config, world, clock) as (job, devices, backend):
        if warn and world.is_root:
            _warn_of_unused_keys(job.config)
            if hint := hint_on_cores(devices):
                log.info("hint: %s", hint)
        if world.on_root(lambda: _is_finished(job.config)):
            log.info("%s has already finished", RunFolder(config.out).path)
            return clock.read()
        if world.is_root:
            warn_of_like_names(job.spec.machines)
        # The store closes first, which after an error soon ends the threads that read it.
        with Background(world, devices) as background, job.open_store() as store:
            with clock("audit"):
                if world.is_root:
                    data = _study_data(job, store, background)
            scorer = FinalScorer(job, store, world, devices)
            with clock("training"):
                prepare = partial(_prepare_results, scorer)
                fit = _fit(job, store, backend, world, devices, background, None, prepare)
            untuned = Predictor(job.spec, fit.weights, math.inf)
            permute = partial(importance_for_report, untuned, store, job.left_out_by_shot, devices)
            importance = background.offer(permute, uses_device=True)
            with clock("scoring"):
                scores = scorer.score_and_write(fit.weights, background)
            world.on_root(lambda: _finalise(job, store, fit, data, importance, scores, clock))
    seconds = clock.read()
    beside = {name + BESIDE: spent for name, spent in background.seconds.items()}
    stages = "; ".join(
        ", ".join(f"{name} {spent:.1f}" for name, spent in some.items())
        for some in filter(None, [seconds, beside])
    )
    log.info("stages: %.1f s: %s", sum(seconds.values()), stages)
    return seconds | beside


def try_config(config: Config, world: World, watch: Watcher, save_scores: bool = False) -> History:
    """Train for the validation metrics alone, or resume doing so. Test shots are never read.

    `watch` is shown the history after each epoch, and ends training by returning True. A baseline
    has no epochs, and its history is one row of metrics. With `save_scores`, a training that was
    not cut short writes its validation scores. All ranks call this.
    """
    with (
        _open_job(config, world, Stopwatch(), save_scores) as (job, devices, backend),
        Background(world, devices) as background,
        job.open_store() as store,
    ):
        fit = _fit(job, store, backend, world, devices, background, watch)
        if fit.history and not (save_scores and has_finished(fit.history, job.config.training)):
            return fit.history
        shots = scoring.StoredShots(job.spec, store, job.splits["validation"], scratch=None)
        scored = shots.scored(make_model(job.spec).score(fit.weights, shots.inputs, devices))
        if save_scores and world.is_root:
            RunFolder(config.out).write_scores(("validation", shot) for shot in scored)
    return fit.history or [{"epoch": 1, **validation_areas(scored, job.config.alarm)}]


@contextmanager
def _open_job(
    config: Config, world: World, clock: Stopwatch, will_score: bool = True
) -> Iterator[tuple[JobSpec, Devices, Future[RnnBackend]]]:
    """Claim the folder and set up the job, while threads build any kernels that it needs."""
    folder, training = RunFolder(config.out), config.training
    shards = 1 if config.model.type in BASELINES else config.parallel.shards
    devices = claim_devices(world, training.device, config.parallel.sync, shards)
    dtype = DTYPES[resolve_precision(training.precision, devices[0])]
    neighbours, workers = ranks_on_this_host(world), world.size * len(devices)

    def check(record: RunRecord, splits: Splits) -> None:
        """Refuse a network that is too large or breaks its contract, before the folder changes."""
        spec, model = record.spec, make_model(record.spec)
        if record.retuned and not _is_finished(record.config):
            raise InputError(
                f"{folder.path}: was retuned, and has no checkpoints to go on from; train the run "
                "that it came from and retune that again, or choose another out to start afresh"
            )
        if isinstance(model, NetworkModel) and not _is_finished(record.config):
            batch = batch_size(record.config.training, splits, workers)
            model = replace(model, backend=RnnBackend(dtype=dtype, platform=devices[0].platform))
            require_memory(record.config, model, batch, devices, neighbours)
            if spec.model.type not in NETWORKS:
                check_network(spec.model, model.channels, devices[0])

    with ThreadPoolExecutor(2) as builder, folder.claim() if world.is_root else nullcontext():
        backend: Future[RnnBackend] | None = None

        def build(model: ModelSettings) -> Future[RnnBackend]:
            """Start on the kernels for training and for final scores, unless that is done."""
            nonlocal backend
            if not backend:
                backend = builder.submit(backend_for, model, training.loop, dtype, devices[0])
                if will_score:
                    builder.submit(scoring_backend, model, devices[0])  # which remembers its choice
            return backend

        if not config.preset:  # The preset has yet to choose the network.
            build(config.model)
        with clock("reading"):
            job = world.on_root(lambda: set_up_job(config, folder, check, workers, clock, build))
        yield job, devices, build(job.config.model)


def _warn_of_unused_keys(config: Config) -> None:
    if keys := unused_keys(config):
        log.warning("set but not used, given the types that were chosen: %s", ", ".join(keys))


def _is_finished(config: Config) -> bool:
    """A run with metrics has finished, unless it has epochs and is now allowed more of them."""
    metrics = RunFolder(config.out).read_metrics()
    if metrics is None:
        return False
    epochs, best = metrics["epochs"], metrics["best_epoch"]
    return not epochs or is_over(epochs, best, config.training)


def _study_data(job: JobSpec, store: Store, background: Background) -> _OfTheData:
    """Begin on the root what can overlap training. If nothing can, audit now, to warn early."""
    config, shots = job.config, list(chain(*job.splits.values()))
    is_large = sum(shot.steps for shot in shots) >= _STEPS_FOR_PROCESSES

    def apart(function: Callable[..., T], *arguments: Any) -> Callable[[], T]:
        work = partial(function, *arguments)
        return background.in_a_process(work) if is_large else work

    audit, trees = apart(_audit, store, shots, config.alarm), apart(score_with_trees, job, store)
    return _OfTheData(
        background.start(lambda: _warn_of(audit()), "audit"),
        background.offer(trees, "trees") if config.report.baseline else TreeScores,
        background.offer(apart(measure_reference, RunFolder(config.out), store)),
    )


def _prepare_results(scorer: FinalScorer, background: Background) -> None:
    scorer.prepare(background)
    background.offer(partial(importlib.import_module, "frnn.evaluate.report"))  # for matplotlib


def audit_findings(store: Store, shots: Iterable[Entry], alarm: AlarmSettings) -> Findings:
    return _warn_of(_audit(store, shots, alarm))


def _audit(store: Store, shots: Iterable[Entry], alarm: AlarmSettings) -> Findings:
    """Audit all splits together, since a shot copied from train into test is a leak too."""
    in_order = sorted(shots, key=lambda shot: shot.id)
    return [asdict(one) for one in audit_store(store, in_order, alarm).findings]


def _warn_of(findings: Findings) -> Findings:
    for finding in findings:
        log.warning("%s", caution(finding))
    return findings


def _fit(
    job: JobSpec,
    store: Store,
    backend: Future[RnnBackend],
    world: World,
    devices: Devices,
    background: Background,
    watch: Watcher | None,
    when_loaded: Callable[[Background], None] | None = None,
) -> FitResult:
    """Train a network by its gradients on all ranks, or let a baseline fit itself on the root."""
    spec, training, model = job.spec, job.config.training, make_model(job.spec)
    own = devices_of(*devices)
    hardware = f"{counted(world.size, 'rank')} x {len(own)} {own[0].device_kind}"
    if isinstance(model, Baseline):
        left_out = job.left_out_by_shot

        def example(shot: Shot) -> Example:
            inputs, lead = spec.normaliser(shot), lead_of(shot.time, shot.label)
            return Example(shot.id, shot.time, inputs, lead, left_out.get(shot.id, False))

        examples = map(example, map(store.read, job.splits["train"]))
        log.info("fitting the %s baseline", spec.model.type)
        return FitResult(world.on_root(lambda: model.fit(examples, job.config.seed)), hardware)
    if job.start and not training.epochs:
        return FitResult(job.start, hardware)

    assert isinstance(model, NetworkModel)
    precision = resolve_precision(training.precision, devices[0])
    if (shards := job.config.parallel.shards) > 1:
        held, whole = (bytes_on_a_device(model.weight_shapes, parts) for parts in (shards, 1))
        hardware += f", {shards} shards with {held / whole:.0%} of the weights each"

    def describe() -> str:
        own = backend.result()
        return f"{hardware}, {precision}, {own.kind} backend ({own.reason})"

    def announce() -> RnnBackend:
        log.info("compute: %s", describe())
        return backend.result()

    chosen = background.start(announce)
    state = train_network(job, store, chosen, world, devices, background, watch, when_loaded)
    best = best_epoch(state.history, training)
    log.info("keeping epoch %d of %d", best, len(state.history))
    return FitResult(state.best_weights, describe(), state.history, best)


def _finalise(
    job: JobSpec,
    store: Store,
    fit: FitResult,
    data: _OfTheData,
    permuted: Callable[[], Any],
    scores: FinalScores,
    clock: Stopwatch,
) -> None:
    """Compare with the trees, tune the threshold and write the results."""
    alarm, folder, held_out = job.config.alarm, RunFolder(job.config.out), scores.held_out

    def wait_for_file() -> None:
        with clock("scoring"):
            scores.wait_for_file()

    with clock("audit"):
        findings = data.findings()
    with clock("trees"):
        baseline, trees = data.trees().compare(held_out, alarm)
    log.info("tuning the alarm, and writing the report")
    threshold = tune_threshold(held_out["validation"], alarm)
    predictor = Predictor(job.spec, fit.weights, threshold)
    with clock("importance"):
        importance = permuted()
    facts = {
        **baseline,
        "importance": importance,
        "epochs": len(fit.history),
        "best_epoch": fit.best_epoch,
        "simulated": job.spec.simulated,
        "hardware": fit.hardware,
        "findings": findings,
    }
    write_table(folder.history, pd.DataFrame(fit.history or dict.fromkeys(HISTORY_COLUMNS, ())))
    if "test" in held_out:
        record_look(folder, "train", fit.best_epoch, alarm, threshold)
    with clock("report"):
        write_table(folder.reference, data.reference())
        write_results(folder, predictor, held_out, trees, facts, store, wait_for_file)


def write_results(
    folder: RunFolder,
    predictor: Predictor,
    held_out: Scores,
    trees: Scores,
    facts: Mapping[str, Any],
    store: Store | None,
    wait_for_file: Callable[[], None] = lambda: None,
) -> None:
    """Write the predictor, the report and, last, the metrics that mark the run as finished.

    `facts` is what metrics.json holds beside the threshold and the metrics of `held_out`.
    `wait_for_file` is as in `FinalScores`.
    """
    alarm, threshold = predictor.spec.alarm, predictor.threshold
    metrics = {
        "threshold": threshold,
        **{split: shot_metrics(shots, threshold, alarm) for split, shots in held_out.items()},
        **facts,
        "provenance": folder.stamp().in_own_folder(),
    }

    def save_trees(shots: Sequence[ScoredShot]) -> None:
        folder.write_trees(facts["baseline"]["split"], shots)

    predictor.save(folder.predictor)
    with ThreadPoolExecutor(1) as beside:
        saved = beside.map(save_trees, trees.values())
        write_run_report(folder.report, folder, metrics, held_out, store, cautions=[], others=trees)
        list(saved)
    wait_for_file()
    write_json(folder.metrics, metrics)
    for verdict in verdicts(metrics, alarm):
        log.log(logging.INFO if verdict.is_good else logging.WARNING, "%s", verdict)
