"""After the last epoch: tune the threshold on validation shots, and try it once on test shots."""

import logging
from typing import Any

import jax
import pandas as pd

from frnn.evaluate import judge, tune_threshold
from frnn.parallel.world import World
from frnn.preprocess.store import Store
from frnn.primitives.shot import ScoredShot
from frnn.primitives.tables import write_table
from frnn.run.folder import RunFolder
from frnn.run.predictor import Predictor
from frnn.run.reporting import write_run_report
from frnn.train.checkpoints import Checkpoint
from frnn.train.plan import Plan
from frnn.train.stopping import best_epoch

log = logging.getLogger(__name__)


def conclude(
    plan: Plan,
    store: Store,
    checkpoint: Checkpoint,
    world: World,
    devices: list[jax.Device],
    facts: dict[str, Any],
) -> None:
    """All ranks score; the root writes, and the others wait for it. `facts` join the metrics."""
    scored = {}
    for name, entries in plan.splits.items():
        own = map(store.read, entries[world.rank :: world.size])
        shares = world.gather(plan.design.score(checkpoint.best_weights, own, devices))
        scored[name] = sorted((shot for share in shares for shot in share), key=lambda s: s.id)
    world.on_root(lambda: _write(plan, store, checkpoint, scored, facts))


def _write(
    plan: Plan,
    store: Store,
    checkpoint: Checkpoint,
    scored: dict[str, list[ScoredShot]],
    facts: dict[str, Any],
) -> None:
    config, folder, history = plan.config, RunFolder(plan.config.out), checkpoint.history
    best = best_epoch(history, config.training)
    log.info("keeping epoch %d of %d", best, len(history))
    threshold = tune_threshold(scored["validation"], config.alarm)
    held_out = {name: shots for name, shots in scored.items() if name != "train"}
    metrics = {
        "threshold": threshold,
        **{name: judge(shots, threshold, config.alarm) for name, shots in held_out.items()},
        "epochs": len(history),
        "best_epoch": best,
        "simulated": plan.design.simulated,
        **facts,
    }
    folder.metrics.unlink(missing_ok=True)  # of fewer epochs, and about to be outdated
    Predictor(plan.design, checkpoint.best_weights, threshold).save(folder.predictor)
    folder.write_scores(scored)
    write_table(folder.history, pd.DataFrame(history))
    write_run_report(folder.report, folder, metrics, held_out, store, cautions=[])
    folder.write_metrics(metrics)
