"""Epochs, until validation stops improving or the job is asked to stop."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from frnn.config import Config
from frnn.hardware.devices import Devices, first_replica, own_parts, replicate, shard
from frnn.hardware.gpus import Utilisation
from frnn.hardware.world import World
from frnn.models.kernels import RnnBackend
from frnn.models.model import NetworkModel, Weights
from frnn.models.ranking import Ranking
from frnn.models.targets import Objective
from frnn.predictor.folder import RunFolder
from frnn.preprocess.batches import BatchLayout
from frnn.preprocess.store import Store
from frnn.primitives.errors import InputError
from frnn.primitives.interruption import Stopped, stop_when_ready
from frnn.primitives.stopwatch import Stopwatch
from frnn.train.augment import Augmentation, SampleWeights, draw_sample_weights
from frnn.train.loader import Loader, MemoryBudget, memory_budget
from frnn.train.monitor import Board, announce_epoch, step_bar, time_taken, write_tables
from frnn.train.parallel.ranks import make_sync
from frnn.train.parallel.sync import Sync, Terms, Verdict
from frnn.train.setup import JobSpec
from frnn.train.state import Arrays, Checkpoint, by_name, from_names, resume, under
from frnn.train.step import (
    Epoch,
    LossScale,
    Progress,
    TrainState,
    descent_direction,
    learning_rates,
    make_step,
)
from frnn.train.stopping import History, best_epoch, is_over
from frnn.train.validation import Validator, require_finite

log = logging.getLogger(__name__)


class EpochResult(NamedTuple):
    train_loss: float
    learning_rate: float
    loss_scale: float
    skipped_steps: int
    """That overflowed, over all ranks."""


class Trainer:
    """Holds this rank's learner on its devices, and steps it as far as it is asked to."""

    def __init__(
        self,
        config: Config,
        blueprint: NetworkModel,
        objective: Objective,
        augment: Augmentation,
        feed: Loader,
        sync: Sync,
        weights: Weights,
    ) -> None:
        self._config, self._feed, self._sync, self._group = config, feed, sync, sync.group
        self._world, self._clock = sync.terms.world, sync.terms.clock
        direction = descent_direction(config.optimiser, config.model.ensemble)
        ranking = Ranking(config.target, config.alarm, feed.lanes.most_in_a_track)
        extras = augment, ranking if config.target.ranking_weight else None
        self._step = make_step(blueprint, objective, direction, self._group, *extras)
        learner = TrainState(weights, jax.jit(direction.init)(weights), LossScale())
        self._learner = replicate(learner, self._group)
        lanes = blueprint.init_state(weights, feed.lanes.batch)
        self._progress = replicate(Progress(lanes), self._group)
        self._played = 0  # patches, in the whole run
        self._seen = 0  # unmasked time steps, in this epoch
        self._compiled = False

    @property
    def weights(self) -> Weights:
        """That all ranks last had in common, as they do after every epoch."""
        return self._sync.agreed(self._learner.weights)

    @property
    def done(self) -> float:
        """Steps of the epoch."""
        return self._sync.done

    @property
    def shares_optimiser(self) -> bool:
        """With all other ranks."""
        return self._sync.shares_gradients

    @property
    def optimiser(self) -> Arrays:
        """This rank's moments and loss scale."""
        learner = self._learner
        return by_name(first_replica({"moments": learner.moments, "scale": learner.scale}))

    @property
    def position(self) -> Arrays:
        """All else that is this rank's own. Random numbers follow from it and the seed."""
        counts = {"played": self._played, "seen": self._seen, "done": self._sync.done}
        departure = self._sync.departure(self._learner.weights)
        return by_name({"progress": own_parts(self._progress), "sync": departure, **counts})

    def restore(self, epochs: int, optimiser: Arrays, position: Arrays) -> None:
        """Without a position, to the start of the epoch that follows those finished."""
        like = {"moments": self._learner.moments, "scale": self._learner.scale}
        self._learner = self._learner._replace(
            **replicate(from_names(optimiser, like), self._group)
        )
        if not position:
            self._played = epochs * self._feed.patches
            return
        progress = from_names(under("progress", position), self._progress)
        parts = [jax.tree.map(lambda x, k=k: x[k], progress) for k in range(len(progress.loss))]
        self._progress = shard(parts, self._group)
        weights = self._sync.restore(self._learner.weights, under("sync", position))
        self._learner = self._learner._replace(weights=weights)
        self._played, self._seen = int(position["played"]), int(position["seen"])
        self._sync.done = float(position["done"])

    def train(
        self,
        number: int,
        emphasis: SampleWeights,
        pause: Callable[[], bool] = lambda: False,
        after_step: Callable[[float], None] = lambda _: None,
    ) -> EpochResult | None:
        """To the end of the epoch, or until `pause` is true on any rank, which gives None."""
        feed, sync = self._feed, self._sync
        rates = learning_rates(self._config.optimiser, number, feed.lanes.workers, feed.patches)
        epoch = replicate(Epoch(emphasis, rates.astype(np.float32), self._weight()), self._group)
        with self._clock("compute"):
            sync.begin()
            verdict = Verdict.GO_ON
            while not verdict:
                self._take_step(epoch)
                weights, verdict = sync.after_step(self._learner.weights, pause())
                self._learner = self._learner._replace(weights=weights)
                after_step(sync.done)
            jax.block_until_ready(self._learner)
        return self._close_epoch(float(rates[-1])) if verdict == Verdict.EPOCH_OVER else None

    def _take_step(self, epoch: Epoch) -> None:
        laps, patch = divmod(self._played, self._feed.patches)
        with self._clock("input"):
            reel, unmasked = self._feed(laps + 1, patch)
        if not patch:
            self._reset("patch")
        with self._clock("compute" if self._compiled else "compilation"):
            self._learner, self._progress = self._step(self._learner, self._progress, reel, epoch)
        self._played, self._seen, self._compiled = self._played + 1, self._seen + unmasked, True

    def _weight(self) -> np.ndarray:
        lanes = self._feed.lanes
        sharing = range(lanes.workers) if self._sync.shares_gradients else self._feed.workers
        return np.array(self._feed.patches / max(sum(map(lanes.steps, sharing)), 1), np.float32)

    def _close_epoch(self, rate: float) -> EpochResult:
        counts_skips = self._world.is_root or not self._sync.shares_gradients
        skipped = first_replica(self._progress.skipped) * counts_skips
        own = np.array([own_parts(self._progress.loss).sum(), self._seen, skipped], np.float64)
        with self._clock("synchronisation"):
            loss, seen, skipped = self._world.sum(own)
        self._reset("steps", "skipped", "loss")
        self._seen = self._sync.done = 0
        scale = float(first_replica(self._learner.scale.value))
        return EpochResult(float(loss / seen), rate, scale, int(skipped))

    def _reset(self, *counts: str) -> None:
        zeros = {name: Progress._field_defaults[name] for name in counts}
        self._progress = self._progress._replace(**replicate(zeros, self._group))


_USUAL_BATCH, _FEWEST_PATCHES = 128, 16


def pack_lanes(plan: JobSpec, workers: int) -> BatchLayout:
    """Left open, the batch is the usual one, or less where an epoch would be only a few steps."""
    settings, lengths = plan.config.training, [shot.steps for shot in plan.splits["train"]]
    fillable = sum(lengths) // (workers * max(_FEWEST_PATCHES * settings.length, *lengths))
    batch = settings.batch or min(_USUAL_BATCH, 1 << max(fillable.bit_length() - 1, 0))
    lanes = BatchLayout.pack(
        lengths, workers, batch, settings.length, bool(plan.config.target.ranking_weight)
    )
    filled = sum(lengths) / (lanes.patches * lanes.patch_length * len(lanes.tracks))
    advice = "; a smaller training.batch or training.length would waste less" * (filled < 0.5)
    log.info(
        "epoch: %d steps of %d lanes x %d, %.0f%% full%s",
        *(lanes.patches, len(lanes.tracks), lanes.patch_length, 100 * filled, advice),
    )
    return lanes


def make_trainer(
    plan: JobSpec,
    store: Store,
    loop: RnnBackend,
    world: World,
    devices: Devices,
    lanes: BatchLayout,
    weights: Weights | None,
    room: MemoryBudget,
    clock: Stopwatch,
) -> Trainer:
    """It reads only the shots of this rank's lanes. Without `weights` it starts afresh."""
    config, design, shots = plan.config, plan.design, plan.splits["train"]
    blueprint, settings = design.blueprint(loop), config.training
    if settings.start_from and not (weights or plan.start):
        raise InputError(f"{config.out}: has no checkpoint, and {settings.start_from} is gone")
    weights = weights or plan.start or blueprint.initial_weights(config.seed)

    workers = range(world.rank * len(devices), (world.rank + 1) * len(devices))
    share = sum(map(lanes.steps, workers)) / sum(lanes.lengths)
    sync = make_sync(Terms(config.parallel, world, devices, lanes.patches, share, clock), weights)
    tape_of = partial(
        lanes.tape,
        read=lambda index: store.read(shots[index]),
        normaliser=design.normaliser,
        dtype=loop.dtype,
        scratch=room.scratch,
    )
    with clock("input"):
        feed = Loader(lanes, workers, tape_of, sync.group, config.seed, room)
    per_shot = bool(settings.signal_dropout or settings.offset)
    augment = Augmentation(design.normaliser.channels, settings.noise, per_shot)
    return Trainer(config, blueprint, design.objective, augment, feed, sync, weights)


Watcher = Callable[[History], bool]
"""Is shown the history after each epoch, and ends training by returning True."""


def train_epochs(
    plan: JobSpec,
    store: Store,
    loop: RnnBackend,
    world: World,
    devices: Devices,
    watch: Watcher | None,
) -> Checkpoint:
    """Carry on from the run's last checkpoint, if any, and give the state at the end.

    Test shots are never read. All ranks call this, and if any is signalled, all raise `Stopped`.
    """
    training = _Training(plan, store, loop, world, devices)
    with closing(training), stop_when_ready() as asked, Utilisation(list(devices)) as utilisation:
        while not training.is_over:
            if result := training.train(asked):
                training.close_epoch(result, utilisation.take())
            training.save()
            if result and watch and world.on_root(lambda: watch(training.state.history)):
                break
            if world.any(asked()):
                log.info("stopped %s; the same command carries on", training.state.place)
                raise Stopped(together=True)
    if training.state.timings:
        log.info("time: %s", time_taken(training.state))
    return training.state


class _Training:
    """`state` is equal on all ranks, but for the timings, of which the root's are kept."""

    def __init__(
        self, plan: JobSpec, store: Store, loop: RnnBackend, world: World, devices: Devices
    ) -> None:
        self._plan, self._settings, self._world = plan, plan.config.training, world
        self._folder, self._clock = RunFolder(plan.config.out), Stopwatch()
        self._lanes = lanes = pack_lanes(plan, world.size * len(devices))
        layout = [world.size, len(devices), lanes.batch, lanes.patches]
        self.state, optimiser, position = resume(self._folder, world, layout)
        self._clock.add(self.state.spent)
        room = memory_budget(plan, loop.dtype, world, devices)
        with self._clock("compilation"):
            parts = world, devices, lanes, self.state.weights, room, self._clock
            self._trainer = make_trainer(plan, store, loop, *parts)
            if optimiser:
                self._trainer.restore(len(self.state.history), optimiser, position)
        with self._clock("input"):
            self._judge = Validator(plan, store, loop, world, devices, room.scratch)
        self._board = Board(self._folder.tensorboard)
        if world.is_root and self.state.history:  # which a kill may have left behind or ahead
            self._publish()
        self._saved_at = time.monotonic()

    @property
    def is_over(self) -> bool:
        history, settings = self.state.history, self._settings
        return bool(history) and is_over(len(history), best_epoch(history, settings), settings)

    def train(self, asked: Callable[[], bool]) -> EpochResult | None:
        """To the end of the epoch, or until a checkpoint is due."""
        plan, state, epoch = self._plan, self.state, len(self.state.history) + 1
        if state.history and not state.step:
            with self._clock("validation"):
                state = replace(state, peaks=self._judge.peaks(state.weights))
        labels = [shot.label for shot in plan.splits["train"] if shot.label]
        seed = [plan.config.seed, epoch, 1]
        with self._clock("input"):
            emphasis = draw_sample_weights(
                labels, state.peaks.get("train"), self._settings, plan.design, seed
            )
        due = self._saved_at + self._settings.checkpoint_seconds

        with step_bar(f"epoch {epoch}", self._lanes.patches, shown=self._world.is_root) as show:
            result = self._trainer.train(
                epoch, emphasis, lambda: asked() or time.monotonic() >= due, show
            )
        with self._clock("checkpoints"):
            step = math.ceil(self._trainer.done)
            self.state = replace(state, weights=self._trainer.weights, step=step)
        return result

    def close_epoch(self, result: EpochResult, utilisation: float | None) -> None:
        state, epoch = self.state, len(self.state.history) + 1
        require_finite(result.train_loss)
        with self._clock("validation"):
            row = {"epoch": epoch, **result._asdict(), **self._judge.validate(state.weights)}
        spent = self._clock.take()
        history = [*state.history, row | {"seconds": round(sum(spent.values()), 3)}]
        timing = {"epoch": epoch, "workers": self._lanes.workers, **spent}
        timing |= {} if utilisation is None else {"gpu_utilisation": utilisation}
        improved = best_epoch(history, self._settings) == epoch
        self.state = replace(
            state,
            history=history,
            best_weights=state.weights if improved else state.best_weights,
            peaks={},
            timings=[*state.timings, timing],
        )

    def save(self) -> None:
        world, trainer = self._world, self._trainer
        with self._clock("checkpoints"):
            own = trainer.optimiser if world.is_root or not trainer.shares_optimiser else {}
            optimisers, positions = world.gather(own), world.gather(trainer.position)

            def write() -> None:
                parts = {"optimisers": list(filter(None, optimisers)), "positions": positions}
                whole = replace(self.state, spent=self._clock.read(), **parts)  # type: ignore[arg-type]
                whole.save(self._folder.checkpoints)
                if not self.state.step:
                    announce_epoch(self.state.history, self._settings)
                    self._publish()

            world.on_root(write)
        self._saved_at = time.monotonic()

    def close(self) -> None:
        self._board.close()

    def _publish(self) -> None:
        write_tables(self.state, self._folder)
        self._board.show(self.state.history, self.state.timings)
