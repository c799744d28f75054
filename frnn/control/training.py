"""Training the policy to its end, through any number of interruptions."""

import logging
import time
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax.flatten_util import ravel_pytree

from frnn.control.controllers import TUNED, Policy
from frnn.control.environment import Environment, Seeds
from frnn.control.folder import CHECKPOINT, ControlFolder
from frnn.control.ppo import Trainer, TrainState
from frnn.control.rollouts import Controllers, fly
from frnn.control.settings import TuningSettings
from frnn.primitives.formatting import counted, percent
from frnn.primitives.hdf5 import read_arrays, write_arrays
from frnn.primitives.interruption import Stopped, stop_when_ready
from frnn.primitives.tables import write_table

log = logging.getLogger(__name__)


_CHECKPOINT_SECONDS = 30
_LOG_LINES = 10
_COLUMNS = ["shots", "disrupted", "reward"]


def train_policy(trainer: Trainer, folder: ControlFolder) -> None:
    """Leaves the policy and its history in the folder. Resuming changes neither."""
    updates, learner = trainer.settings.updates, trainer.begin()
    rows: list[list[float]] = []
    if folder.checkpoint.exists():
        learner, rows = _restore(folder, learner)
        log.info("resuming after update %d", len(rows))
    saved, stride = time.monotonic(), max(updates // _LOG_LINES, 1)
    with stop_when_ready() as asked:
        while len(rows) < updates:
            learner, totals = trainer.update(learner)
            rows.append([float(totals[name]) for name in _COLUMNS])
            if not len(rows) % stride:
                log.info("update %d of %d: %s", len(rows), updates, _describe(rows[-stride:]))
            if (stop := asked()) or time.monotonic() > saved + _CHECKPOINT_SECONDS:
                _save(folder, learner, rows)
                saved = time.monotonic()
            if stop:
                log.info("stopped after update %d; run the same command to resume", len(rows))
                raise Stopped
        history = pd.DataFrame(rows, columns=_COLUMNS).astype({"shots": int, "disrupted": int})
        history.insert(0, "update", history.index + 1)
        write_table(folder.history, history)
        folder.write_policy(Policy(learner.networks.actor, trainer.settings.sees_predictor))
        folder.checkpoint.unlink(missing_ok=True)


def _describe(rows: list[list[float]]) -> str:
    shots, disrupted, reward = np.sum(rows, axis=0)
    if not shots:
        return "no shot has ended"
    return (
        f"{percent(disrupted / shots)} of {counted(int(shots), 'training shot')} disrupted, "
        f"reward {reward / shots:.2f}"
    )


def _save(folder: ControlFolder, learner: TrainState, rows: list[list[float]]) -> None:
    arrays = {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(learner)}
    with CHECKPOINT.create(folder.checkpoint, in_memory=True) as file:
        write_arrays(file, arrays | {"history": rows})


def _restore(folder: ControlFolder, like: TrainState) -> tuple[TrainState, list[list[float]]]:
    with CHECKPOINT.read(folder.checkpoint) as file:
        arrays = read_arrays(file)
        learner = jax.tree.map_with_path(lambda path, _: arrays[_name(path)], like)
        return learner, arrays["history"].tolist()


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


_ELITE = 0.25
_PERSISTENCE = 0.7
"""The share of its spread that the search keeps each round, lest a few noisy shots collapse it."""


def tune(
    environment: Environment, panel: Controllers, name: str, settings: TuningSettings, seed: int
) -> Any:
    """The best of the kind that has this seat on the panel, found on tuning shots alone."""
    (centre, rebuild), (spread, _) = map(ravel_pytree, TUNED[name].guess())
    dice = np.random.default_rng(seed)
    # A search in few dimensions needs few candidates.
    pairs = max(min(settings.candidates // 2, len(centre)), 2)
    for done in range(settings.rounds):
        keys = Seeds.TUNING.keys(seed, done * settings.shots + np.arange(settings.shots))
        # In mirrored pairs, so that a parameter of no consequence does not drift.
        half = dice.standard_normal((pairs, len(centre)))
        candidates = np.asarray(centre) + np.asarray(spread) * np.concatenate([half, -half])
        panels = (panel.seat(name, rebuild(row)) for row in candidates)
        rewards = [fly(environment, each, keys).reward.mean() for each in panels]
        elite = candidates[np.argsort(rewards)[-max(round(_ELITE * len(candidates)), 2) :]]
        spread = _PERSISTENCE * spread + (1 - _PERSISTENCE) * elite.std(axis=0, ddof=1)
        centre = elite.mean(axis=0)
    return jax.device_get(rebuild(centre))
