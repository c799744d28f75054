"""Epochs, until validation stops improving."""

import logging
import math
import time
from functools import partial

import jax
import pandas as pd

from frnn.evaluate import AlarmSettings, roc
from frnn.models.blueprint import Blueprint, Weights
from frnn.parallel.world import World
from frnn.preprocess.lanes import Lanes
from frnn.preprocess.store import Store
from frnn.primitives.errors import InputError
from frnn.primitives.tables import write_table
from frnn.run.folder import RunFolder
from frnn.run.scoring import Scorer
from frnn.train.checkpoints import Checkpoint
from frnn.train.plan import Plan
from frnn.train.progress import step_bar
from frnn.train.stopping import best_epoch, is_over
from frnn.train.trainer import Trainer

log = logging.getLogger(__name__)

_EPOCH_LINE = (
    "epoch %(epoch)3d  loss %(train_loss).4f  validation: loss %(validation_loss).4f  "
    "auc %(validation_auc).3f  strict_auc %(validation_strict_auc).3f  %(seconds).1f s"
)


def train_epochs(
    plan: Plan,
    store: Store,
    blueprint: Blueprint,
    world: World,
    devices: list[jax.Device],
    checkpoint: Checkpoint | None,
) -> Checkpoint:
    """Carry on from `checkpoint`, if any, and give the last one. Test shots are never read."""
    config, normaliser, folder = plan.config, plan.design.normaliser, RunFolder(plan.config.out)
    settings, shots = config.training, plan.splits["train"]
    lengths, workers = [shot.steps for shot in shots], world.size * len(devices)
    lanes = Lanes.pack(lengths, workers, settings.batch, settings.length)
    _announce(lanes)
    tape_of = partial(
        lanes.tape,
        read=lambda index: store.read(shots[index]),
        normaliser=normaliser,
        dtype=blueprint.loop.dtype,
    )
    trainer = Trainer(config, blueprint, world, devices, lanes, tape_of, checkpoint)
    own = [store.read(shot) for shot in plan.splits["validation"][world.rank :: world.size]]
    scorer = Scorer(own, normaliser, blueprint, config.target, devices)
    del own

    history = list(checkpoint.history) if checkpoint else []
    while not (checkpoint and is_over(len(history), best_epoch(history, settings), settings)):
        epoch, began = len(history) + 1, time.perf_counter()
        with step_bar(f"epoch {epoch}", lanes.patches, shown=world.is_root) as advance:
            result = trainer.run_epoch(epoch, advance)
        if not math.isfinite(result.train_loss):
            raise InputError(f"training diverged in epoch {epoch}; lower optimiser.learning_rate")
        weights = trainer.weights
        row = {
            "epoch": epoch,
            **result._asdict(),
            **_validate(scorer, weights, config.alarm, world),
        }
        history.append(row | {"seconds": round(time.perf_counter() - began, 3)})
        improved = best_epoch(history, settings) == epoch
        best = checkpoint.best_weights if checkpoint and not improved else weights
        checkpoint = Checkpoint(history, weights, best, world.gather(trainer.optimiser))
        if world.is_root:
            checkpoint.save(folder.checkpoints)
            write_table(folder.history, pd.DataFrame(history))
            skipped = f"  {result.skipped_steps} steps overflowed" if result.skipped_steps else ""
            log.info("%s%s%s", _EPOCH_LINE % history[-1], "  best" * improved, skipped)
    return checkpoint


def _validate(
    scorer: Scorer, weights: Weights, alarm: AlarmSettings, world: World
) -> dict[str, float]:
    """Each rank scores its share, and all get the same figures, so that they stop together."""
    shares = world.gather(scorer(weights))

    def figures() -> dict[str, float]:
        shots = [shot for share, _ in shares for shot in share]
        loss = sum(loss for _, loss in shares) / sum(len(shot.time) for shot in shots)
        if not math.isfinite(loss):
            raise InputError("training diverged: scores are NaN; lower optimiser.learning_rate")
        curve = roc(shots, alarm)
        return {
            "validation_loss": loss,
            "validation_auc": curve.auc,
            "validation_strict_auc": curve.strict_auc,
        }

    return world.on_root(figures)


def _announce(lanes: Lanes) -> None:
    filled = sum(lanes.lengths) / (lanes.patches * lanes.patch_length * len(lanes.shots))
    advice = "; a smaller training.batch or training.length would waste less" * (filled < 0.5)
    log.info(
        "epoch: %d steps of %d lanes x %d, %.0f%% full%s",
        *(lanes.patches, len(lanes.shots), lanes.patch_length, 100 * filled, advice),
    )
