"""The training loop: epochs of updates, with synchronisation, validation and checkpoints."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import numpy as np

from frnn.hardware.devices import Devices, compile_ahead, first_replica, own_parts, replicate
from frnn.hardware.world import World
from frnn.models.kernels.backend import RnnBackend
from frnn.models.model import NetworkModel
from frnn.predictor.folder import RunFolder
from frnn.preprocess.store import Store
from frnn.primitives.interruption import Stopped, stop_when_ready
from frnn.primitives.stopwatch import Stopwatch
from frnn.train.augment import draw_sample_weights
from frnn.train.background import Background
from frnn.train.loader import Loader, training_inputs
from frnn.train.memory import memory_budget
from frnn.train.monitor import Monitor, time_taken
from frnn.train.parallel import make_sync
from frnn.train.parallel.sync import Status, Sync, SyncSpec
from frnn.train.samplers import make_sampler
from frnn.train.samplers.sampler import Sampler
from frnn.train.setup import JobSpec
from frnn.train.state import Arrays, Row, RunState, resume
from frnn.train.step import DTYPES, Epoch, learning_rates, make_step, resolve_precision
from frnn.train.stopping import History, best_epoch, has_finished
from frnn.train.validation import Validator, require_finite

log = logging.getLogger(__name__)

Watcher = Callable[[History], bool]
"""A function that is shown the history after each epoch, and ends training by returning True."""


def train_network(
    job: JobSpec,
    store: Store,
    chosen_backend: Callable[[], RnnBackend],
    world: World,
    devices: Devices,
    background: Background,
    watch: Watcher | None = None,
    when_loaded: Callable[[Background], None] | None = None,
) -> RunState:
    """Train from the run's last checkpoint, if it has one, and give the state at the end.

    Test shots are never read. All ranks call this, and if any is signalled, all raise `Stopped`.
    `chosen_backend` may wait for a kernel to be built, so it is called as late as possible.
    `when_loaded` may start more work beside training, once that cannot delay the training shots.
    """
    config, folder, clock = job.config, RunFolder(job.config.out), Stopwatch()
    dtype = DTYPES[resolve_precision(config.training.precision, devices[0])]
    model = NetworkModel(job.spec.model, job.spec.normaliser.inputs, job.spec.objective)
    sampler = make_sampler(job, world, len(devices))
    budget = memory_budget(job, dtype, world, devices)

    def load(group: Devices) -> Loader:
        inputs = training_inputs(job, store, budget.scratch)
        return Loader(sampler, inputs, dtype, group, budget.steps_at_once)

    def prepare_validator() -> Validator:
        with_backend = replace(model, backend=chosen_backend())
        validator = Validator(job, store, with_backend, world, devices, budget.scratch)
        if background.may_use_device:
            validator.compile()
        return validator

    def finish_loading(loader: Loader) -> None:
        loader.wait()
        if when_loaded:
            when_loaded(background)

    validator = background.offer(prepare_validator, uses_device=True)
    if overlaps := background.may_use_device:  # Threads read the shots while this one compiles.
        loader = load(devices)
        wait_for_shots = background.start(partial(finish_loading, loader))
    with clock("compilation"):
        last = resume(job, model, sampler, world, devices)
        clock.add(last.spent)
        model = replace(model, backend=chosen_backend())
        sync_spec = SyncSpec(config.parallel, world, devices, sampler.updates, sampler.share, clock)
        sync = make_sync(sync_spec, last.weights)
        step = make_step(config, model, sampler, sync.group)
        state = RunState.restore(last, config, model, sampler, sync)
        del last  # its copy of the optimiser's moments is large
        if overlaps and not budget.scratch and not has_finished(state.history, config.training):
            batch = loader.batch_to_compile_by(state.updates)
            epoch = _current_epoch(job, sampler, state, sync)
            compile_ahead(step, state.train, state.progress, batch, epoch)
    with clock("input"):
        if overlaps:
            wait_for_shots()
        else:
            loader = load(sync.group)
            finish_loading(loader)
            validator()  # A damaged shot then shows before the first epoch, and not after it.
    step_phase = "compilation"  # to which the first call of the step is charged

    with Monitor(job.config, world, devices) as monitor, stop_when_ready() as signalled:
        monitor.publish(state)  # a kill may have left the tables behind the checkpoint, or ahead
        while not has_finished(state.history, config.training):
            # Begin an epoch, or take up again one that was paused for a checkpoint.
            checkpoint_due = time.monotonic() + config.training.checkpoint_seconds
            if state.history and not state.done:
                with clock("validation"):
                    state.peaks = validator().peaks(state.weights)
            with clock("input"):
                epoch = _current_epoch(job, sampler, state, sync)

            # Take updates until the epoch is over or some rank asks for a pause.
            with clock("compute"), monitor.progress_bar(state.epoch, sampler.updates) as show:
                sync.begin(state.done)
                status = Status.CONTINUE
                while status == Status.CONTINUE:
                    with clock("input"):
                        batch, time_steps = loader.batch(state.updates)
                    with clock(step_phase):
                        train, state.progress = step(state.train, state.progress, batch, epoch)
                    step_phase = "compute"
                    state.updates += 1
                    state.time_steps += time_steps

                    pause = signalled() or time.monotonic() >= checkpoint_due
                    weights, done, status = sync.after_update(train.weights, state.done, pause)
                    state.train, state.done = train._replace(weights=weights), done
                    show(done)
                jax.block_until_ready(state.train)
            with clock("checkpoints"):
                state.weights = sync.common_weights(state.train.weights)

            # Validate the epoch's weights, and keep them if they are the best so far.
            epoch_is_over = status == Status.EPOCH_OVER
            if epoch_is_over:
                with clock("synchronisation"):
                    metrics = _training_metrics(job, sampler, state, sync)
                with clock("validation"):
                    metrics |= validator().validate(state.weights)
                seconds = clock.take()
                metrics["seconds"] = round(sum(seconds.values()), 3)
                state.end_epoch(metrics, monitor.timing(seconds), sync.group)
                if best_epoch(state.history, config.training) == len(state.history):
                    state.best_weights = state.weights

            # Write a checkpoint, report, and stop if asked to.
            with clock("checkpoints"):
                place = state.save(folder.checkpoints, sampler, sync)
                if epoch_is_over:
                    monitor.report_epoch(state)
            if epoch_is_over and watch and world.on_root(lambda: watch(state.history)):
                break
            if world.any(signalled()):
                log.info("stopped %s; the same command carries on", place)
                raise Stopped(together=True)
    if state.timings:
        log.info("time: %s", time_taken(state.timings))
    return state


def plan_epoch(
    job: JobSpec, sampler: Sampler, number: int, peaks: Arrays, shares_gradients: bool
) -> Epoch:
    """Work out what holds throughout an epoch. The same arguments always give the same result."""
    config, labels = job.config, [shot.label for shot in job.splits["train"] if shot.label]
    seed = [config.seed, number, 1]
    rates = learning_rates(config.optimiser, number, sampler.all_workers, sampler.updates)
    return Epoch(
        draw_sample_weights(
            labels, peaks.get("train"), config.training, job.spec, seed, job.left_out
        ),
        rates.astype(np.float32),
        np.array(sampler.loss_weight(shares_gradients), np.float32),
    )


def _current_epoch(job: JobSpec, sampler: Sampler, state: RunState, sync: Sync) -> Epoch:
    epoch = plan_epoch(job, sampler, state.epoch, state.peaks, sync.shares_gradients)
    return replicate(epoch, sync.group)


def _training_metrics(job: JobSpec, sampler: Sampler, state: RunState, sync: Sync) -> Row:
    """Sum the epoch's loss and skipped updates over all ranks, for its row of the history."""
    world, progress = sync.spec.world, state.progress
    # Ranks that share gradients skip the same updates, which are to be counted once.
    skipped = first_replica(progress.skipped) if world.is_root or not sync.shares_gradients else 0
    own = np.array([own_parts(progress.loss).sum(), state.time_steps, skipped], np.float64)
    loss, time_steps, skipped = world.sum(own)
    require_finite(loss)
    rates = learning_rates(job.config.optimiser, state.epoch, sampler.all_workers, sampler.updates)
    return {
        "train_loss": float(loss / time_steps),
        "learning_rate": float(rates[-1]),
        "loss_scale": float(first_replica(state.train.scale.value)),
        "skipped_steps": int(skipped),
    }
