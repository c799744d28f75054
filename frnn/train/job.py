"""A training job from configuration to report, the same on one rank as on many."""

import logging
from contextlib import nullcontext
from dataclasses import asdict

import jax

from frnn.audit import audit_store
from frnn.config.schema import Config
from frnn.kernels import choose_loop
from frnn.models.blueprint import Blueprint
from frnn.parallel.binding import claim_devices
from frnn.parallel.world import World
from frnn.preprocess.store import Store
from frnn.primitives.errors import InputError
from frnn.run.folder import RunFolder
from frnn.run.reporting import caution
from frnn.train.checkpoints import Checkpoint, latest_checkpoint
from frnn.train.conclude import conclude
from frnn.train.loop import train_epochs
from frnn.train.plan import Plan, make_plan
from frnn.train.precision import DTYPES, resolve_precision
from frnn.train.stopping import is_over

log = logging.getLogger(__name__)


def run_job(config: Config, world: World) -> None:
    """Start, resume or recognise as finished the run in `config.out`. All ranks call this."""
    folder = RunFolder(config.out)
    devices = claim_devices(world)
    with folder.claim() if world.is_root else nullcontext():
        plan = world.on_root(lambda: make_plan(config, folder))
        if world.on_root(lambda: _is_finished(plan.config, folder)):
            log.info("%s has already finished", folder.path)
            return
        checkpoint = world.on_root(lambda: _resume(folder))
        blueprint, hardware = _choose_computation(plan, world, devices)
        with plan.open_store() as store:
            findings = _audit(plan, store) if world.is_root else []
            checkpoint = train_epochs(plan, store, blueprint, world, devices, checkpoint)
            conclude(
                plan,
                store,
                checkpoint,
                world,
                devices,
                {"hardware": hardware, "findings": findings},
            )


def _is_finished(config: Config, folder: RunFolder) -> bool:
    metrics = folder.read_metrics()
    return bool(metrics and is_over(metrics["epochs"], metrics["best_epoch"], config.training))


def _resume(folder: RunFolder) -> Checkpoint | None:
    checkpoint = latest_checkpoint(folder.checkpoints)
    if checkpoint:
        log.info("resuming after epoch %d", len(checkpoint.history))
    elif folder.metrics.exists():
        raise InputError(f"{folder.checkpoints}: holds no checkpoint to train further from")
    return checkpoint


def _audit(plan: Plan, store: Store) -> list[dict[str, str]]:
    """All splits together, since a shot copied from train into test is a leak too."""
    shots = sorted((shot for split in plan.splits.values() for shot in split), key=lambda s: s.id)
    findings = audit_store(store, shots, plan.config.alarm).findings
    for finding in findings:
        log.warning("%s", caution(asdict(finding)))
    return [asdict(finding) for finding in findings]


def _choose_computation(
    plan: Plan, world: World, devices: list[jax.Device]
) -> tuple[Blueprint, str]:
    """The network as this rank will compute it, and that choice in words."""
    model, training, device = plan.config.model, plan.config.training, devices[0]
    precision = resolve_precision(training.precision, device)
    loop = choose_loop(training.loop, model.width, DTYPES[precision], device)
    hardware = (
        f"{world.size} rank{'s' * (world.size > 1)} x {len(devices)} {device.device_kind}, "
        f"{precision}, {loop.kind} loop ({loop.reason})"
    )
    log.info("compute: %s", hardware)
    return Blueprint(model, plan.design.normaliser.features, loop), hardware
