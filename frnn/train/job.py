"""A training job from configuration to report, the same on one rank as on many."""

import logging
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass

import jax
import pandas as pd

from frnn.config import Config
from frnn.evaluate import roc, shot_metrics, tune_threshold
from frnn.hardware.world import World
from frnn.models.baselines.base import Example
from frnn.models.kernels import RnnBackend
from frnn.models.model import Weights, backend_for, make_model
from frnn.predictor import scoring
from frnn.predictor.folder import RunFolder
from frnn.predictor.predictor import Predictor
from frnn.predictor.report import caution, write_run_report
from frnn.predictor.scoring import StoredShots, score_shots
from frnn.preprocess.audit import audit_store
from frnn.preprocess.store import Entry, Store
from frnn.primitives.shot import ScoredShot, lead_of
from frnn.primitives.tables import write_table
from frnn.primitives.threads import in_groups, in_threads
from frnn.train.loader import scratch_for_scoring
from frnn.train.loop import Watcher, train_epochs
from frnn.train.parallel.ranks import claim_devices
from frnn.train.setup import JobSpec, set_up_job
from frnn.train.step import DTYPES, resolve_precision
from frnn.train.stopping import History, best_epoch, is_over

log = logging.getLogger(__name__)


_HISTORY_WITHOUT_EPOCHS = ["epoch", "train_loss", "validation_auc", "validation_strict_auc"]


@dataclass(frozen=True)
class FitResult:
    weights: Weights
    hardware: str
    history: Sequence[Mapping[str, float]] = ()
    best_epoch: int | None = None


def finalise(
    plan: JobSpec,
    store: Store,
    learnt: FitResult,
    findings: list[dict[str, str]],
    world: World,
    devices: list[jax.Device],
) -> None:
    """All ranks score; the root writes, and the others wait for it."""
    kept: dict[str, list[ScoredShot]] = {name: [] for name in plan.splits if name != "train"}

    def scored() -> Iterator[tuple[str, ScoredShot]]:
        """Empty but on the root. Only held-out shots stay in memory."""
        for name, own in _score_splits(plan, store, learnt.weights, world, devices):
            shots = (shot for share in world.gather(own) for shot in share)
            for shot in sorted(shots, key=lambda shot: shot.id):
                kept.get(name, []).append(shot)
                yield name, shot

    log.info("scoring every shot")
    if world.is_root:
        RunFolder(plan.config.out).write_scores(scored())
    else:
        deque(scored())
    world.on_root(lambda: _write(plan, store, learnt, findings, kept))


def _score_splits(
    plan: JobSpec, store: Store, weights: Weights, world: World, devices: list[jax.Device]
) -> Iterator[tuple[str, list[ScoredShot]]]:
    """Score this rank's share of each split, a group at a time: one is read while one is scored."""
    model, scratch = make_model(plan.design), scratch_for_scoring(plan, world, devices)
    channels = sum(plan.design.normaliser.channels)
    shares = [
        (name, group[world.rank :: world.size])
        for name, entries in plan.splits.items()
        for group in in_groups(
            sorted(entries, key=lambda entry: entry.id),
            lambda entry: entry.steps * channels,
            scoring.VALUES_AT_ONCE * world.size,
        )
    ]

    def score(share: tuple[str, list[Entry]]) -> tuple[str, list[ScoredShot]]:
        name, entries = share
        shots = StoredShots(plan.design, store, entries, scratch)
        return name, shots.scored(model.score(weights, shots.inputs, devices))

    return in_threads(score, shares, threads=2)


def _write(
    plan: JobSpec,
    store: Store,
    learnt: FitResult,
    findings: list[dict[str, str]],
    held_out: dict[str, list[ScoredShot]],
) -> None:
    alarm, folder = plan.config.alarm, RunFolder(plan.config.out)
    log.info("tuning the alarm, and writing the report")
    threshold = tune_threshold(held_out["validation"], alarm)
    metrics = {
        "threshold": threshold,
        **{name: shot_metrics(shots, threshold, alarm) for name, shots in held_out.items()},
        "epochs": len(learnt.history),
        "best_epoch": learnt.best_epoch,
        "simulated": plan.design.simulated,
        "hardware": learnt.hardware,
        "findings": findings,
    }
    Predictor(plan.design, learnt.weights, threshold).save(folder.predictor)
    write_table(
        folder.history, pd.DataFrame(learnt.history or dict.fromkeys(_HISTORY_WITHOUT_EPOCHS, ()))
    )
    write_run_report(folder.report, folder, metrics, held_out, store, cautions=[])
    folder.write_metrics(metrics)


def run_job(config: Config, world: World) -> None:
    """Start, resume or recognise as finished the run in `config.out`. All ranks call this."""
    folder = RunFolder(config.out)
    with _begin(config, world) as (plan, devices, loop):
        if world.on_root(lambda: _is_finished(plan.config, folder)):
            log.info("%s has already finished", folder.path)
            return
        with plan.open_store() as store:
            findings = _audit(plan, store) if world.is_root else []
            if config.model.is_baseline:
                learnt = _fit_baseline(plan, store, world, devices)
            else:
                learnt = _train_network(plan, store, loop.result(), world, devices)
            finalise(plan, store, learnt, findings, world, devices)


def try_config(config: Config, world: World, watch: Watcher) -> History:
    """Train for the validation figures alone, or resume doing so. Test shots are never read.

    `watch` is shown the history after each epoch, and ends training by returning True. A baseline
    has no epochs, and its history is one row of figures. All ranks call this.
    """
    with _begin(config, world) as (plan, devices, loop), plan.open_store() as store:
        if not config.model.is_baseline:
            return _train_network(plan, store, loop.result(), world, devices, watch).history
        weights = _fit_baseline(plan, store, world, devices).weights
        shots = map(store.read, plan.splits["validation"])
        curve = roc(score_shots(plan.design, weights, shots, devices), config.alarm)
    return [{"epoch": 1, "validation_auc": curve.auc, "validation_strict_auc": curve.strict_auc}]


@contextmanager
def _begin(
    config: Config, world: World
) -> Iterator[tuple[JobSpec, list[jax.Device], Future[RnnBackend]]]:
    """Hold the folder and plan the run. Meanwhile a thread builds the kernel, if that is needed."""
    folder, training = RunFolder(config.out), config.training
    devices = claim_devices(world, training.device, config.parallel.sync)
    dtype = DTYPES[resolve_precision(training.precision, devices[0])]
    with ThreadPoolExecutor(1) as builder, folder.claim() if world.is_root else nullcontext():
        loop = builder.submit(backend_for, config.model, training.loop, dtype, devices[0])
        yield world.on_root(lambda: set_up_job(config, folder)), devices, loop


def _train_network(
    plan: JobSpec,
    store: Store,
    loop: RnnBackend,
    world: World,
    devices: list[jax.Device],
    watch: Watcher | None = None,
) -> FitResult:
    training = plan.config.training
    precision = resolve_precision(training.precision, devices[0])
    hardware = f"{_workers(world, devices)}, {precision}, {loop.kind} loop ({loop.reason})"
    log.info("compute: %s", hardware)
    last = train_epochs(plan, store, loop, world, devices, watch)
    best = best_epoch(last.history, training)
    log.info("keeping epoch %d of %d", best, len(last.history))
    return FitResult(last.best_weights, hardware, last.history, best)


def _fit_baseline(
    plan: JobSpec, store: Store, world: World, devices: list[jax.Device]
) -> FitResult:
    """On the root alone; the other ranks join in the scoring."""
    from frnn.models.baselines.fitting import fit_baseline  # loads scikit-learn

    design = plan.design
    examples = (
        Example(shot.id, shot.time, design.normaliser(shot), lead_of(shot.time, shot.label))
        for shot in map(store.read, plan.splits["train"])
    )
    log.info("fitting the %s baseline", design.model.type)
    weights = world.on_root(lambda: fit_baseline(design.task, examples, plan.config.seed))
    return FitResult(weights, _workers(world, devices))


def _is_finished(config: Config, folder: RunFolder) -> bool:
    metrics = folder.read_metrics()
    if metrics is None or config.model.is_baseline:
        return metrics is not None
    return is_over(metrics["epochs"], metrics["best_epoch"], config.training)


def _audit(plan: JobSpec, store: Store) -> list[dict[str, str]]:
    """All splits together, since a shot copied from train into test is a leak too."""
    shots = sorted((shot for split in plan.splits.values() for shot in split), key=lambda s: s.id)
    findings = audit_store(store, shots, plan.config.alarm).findings
    for finding in findings:
        log.warning("%s", caution(asdict(finding)))
    return [asdict(finding) for finding in findings]


def _workers(world: World, devices: list[jax.Device]) -> str:
    return f"{world.size} rank{'s' * (world.size > 1)} x {len(devices)} {devices[0].device_kind}"
