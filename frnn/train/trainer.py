"""One rank's part of an epoch."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from frnn.config.schema import Config
from frnn.models.blueprint import Blueprint, Weights
from frnn.models.ranking import Ranking
from frnn.models.targets import Objective
from frnn.parallel.average import Averager
from frnn.parallel.devices import first_replica, replicate, shard
from frnn.parallel.world import World
from frnn.preprocess.lanes import Lanes, Tape
from frnn.train.augment import Augmentation
from frnn.train.checkpoints import by_name, from_names
from frnn.train.emphasis import Emphasis
from frnn.train.optimiser import descent_direction, learning_rate
from frnn.train.precision import LossScale
from frnn.train.step import Epoch, Learner, Progress, make_step


class EpochResult(NamedTuple):
    train_loss: float
    learning_rate: float
    loss_scale: float
    skipped_steps: int
    """That overflowed, over all ranks."""


class Trainer:
    """Holds this rank's shots and its learner on its devices."""

    def __init__(
        self,
        config: Config,
        blueprint: Blueprint,
        objective: Objective,
        augment: Augmentation,
        world: World,
        devices: list[jax.Device],
        lanes: Lanes,
        tape_of: Callable[[int], Tape],
        weights: Weights,
        optimisers: Sequence[dict[str, np.ndarray]] = (),
    ) -> None:
        """Starts from `weights`, and from a checkpoint's `optimisers` if there are any."""
        self._config, self._world, self._devices, self._lanes = config, world, devices, lanes
        self._workers = range(world.rank * len(devices), (world.rank + 1) * len(devices))
        self._tape = shard([tape_of(worker) for worker in self._workers], devices)
        self._own_steps = sum(map(lanes.steps, self._workers))

        direction = descent_direction(config.optimiser, config.model.ensemble)
        ranking = Ranking(config.target, config.alarm, lanes.most_in_a_track)
        extras = augment, ranking if config.target.ranking_weight else None
        self._step = make_step(blueprint, objective, direction, devices, *extras)
        optimiser = {"moments": jax.jit(direction.init)(weights), "scale": LossScale()}
        if optimisers:  # on another number of ranks, each takes over some earlier rank's
            optimiser = from_names(optimisers[world.rank % len(optimisers)], like=optimiser)
        self._learner = replicate(Learner(weights, **optimiser), devices)
        self._fresh_lanes = blueprint.init_state(weights, lanes.batch)
        share = self._own_steps / sum(lanes.lengths)
        self._average = Averager(world, devices, weights, share) if world.size > 1 else None

    @property
    def weights(self) -> Weights:
        """Equal on all ranks between epochs."""
        return first_replica(self._learner.weights)

    @property
    def optimiser(self) -> dict[str, np.ndarray]:
        """This rank's own, as a checkpoint holds it."""
        learner = self._learner
        return by_name(first_replica({"moments": learner.moments, "scale": learner.scale}))

    def run_epoch(
        self, number: int, emphasis: Emphasis, after_step: Callable[[], None] = lambda: None
    ) -> EpochResult:
        """Every rank takes equally many steps, so they meet to average at the same ones."""
        config, lanes = self._config, self._lanes
        rate = learning_rate(config.optimiser, number, lanes.workers)
        epoch = self._constants(number, rate, emphasis)
        every = lanes.patches if config.parallel.every == "epoch" else config.parallel.every
        progress = replicate(Progress(self._fresh_lanes), self._devices)
        for step in range(1, lanes.patches + 1):
            self._learner, progress = self._step(self._learner, progress, epoch)
            if self._average and (step % every == 0 or step == lanes.patches):
                self._learner = self._learner._replace(weights=self._average(self._learner.weights))
            after_step()
        own = [np.sum(np.asarray(progress.loss)), first_replica(progress.skipped)]
        loss, skipped = self._world.sum(np.array(own, np.float64))
        scale = float(first_replica(self._learner.scale.value))
        return EpochResult(float(loss / sum(lanes.lengths)), rate, scale, int(skipped))

    def _constants(self, number: int, rate: float, emphasis: Emphasis) -> Epoch:
        seed, weight = self._config.seed, self._lanes.patches / max(self._own_steps, 1)

        def own(worker: int) -> tuple[object, ...]:
            rows = self._lanes.rows(worker, [seed, number])
            masks = np.random.SeedSequence([seed, number, worker]).generate_state(1)[0]
            return rows, emphasis, np.float32(rate), np.float32(weight), masks

        return Epoch(self._tape, *shard([own(worker) for worker in self._workers], self._devices))
