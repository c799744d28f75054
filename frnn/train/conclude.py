"""After the last epoch: tune the threshold on validation shots, and try it once on test shots."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax
import pandas as pd

from frnn.evaluate import judge, tune_threshold
from frnn.models.blueprint import Weights
from frnn.parallel.world import World
from frnn.preprocess.store import Store
from frnn.primitives.shot import ScoredShot
from frnn.primitives.tables import write_table
from frnn.run.folder import RunFolder
from frnn.run.predictor import Predictor
from frnn.run.reporting import write_run_report
from frnn.run.scoring import score_shots
from frnn.train.plan import Plan

_HISTORY_WITHOUT_EPOCHS = ["epoch", "train_loss", "validation_auc", "validation_strict_auc"]


@dataclass(frozen=True)
class Learnt:
    weights: Weights
    hardware: str
    history: Sequence[Mapping[str, float]] = ()
    best_epoch: int | None = None


def conclude(
    plan: Plan,
    store: Store,
    learnt: Learnt,
    findings: list[dict[str, str]],
    world: World,
    devices: list[jax.Device],
) -> None:
    """All ranks score; the root writes, and the others wait for it."""
    scored = {}
    for name, entries in plan.splits.items():
        own = map(store.read, entries[world.rank :: world.size])
        shares = world.gather(score_shots(plan.design, learnt.weights, own, devices))
        scored[name] = sorted((shot for share in shares for shot in share), key=lambda s: s.id)
    world.on_root(lambda: _write(plan, store, learnt, findings, scored))


def _write(
    plan: Plan,
    store: Store,
    learnt: Learnt,
    findings: list[dict[str, str]],
    scored: dict[str, list[ScoredShot]],
) -> None:
    alarm, folder = plan.config.alarm, RunFolder(plan.config.out)
    threshold = tune_threshold(scored["validation"], alarm)
    held_out = {name: shots for name, shots in scored.items() if name != "train"}
    metrics = {
        "threshold": threshold,
        **{name: judge(shots, threshold, alarm) for name, shots in held_out.items()},
        "epochs": len(learnt.history),
        "best_epoch": learnt.best_epoch,
        "simulated": plan.design.simulated,
        "hardware": learnt.hardware,
        "findings": findings,
    }
    folder.metrics.unlink(missing_ok=True)  # of fewer epochs, and about to be outdated
    Predictor(plan.design, learnt.weights, threshold).save(folder.predictor)
    folder.write_scores(scored)
    write_table(
        folder.history, pd.DataFrame(learnt.history or dict.fromkeys(_HISTORY_WITHOUT_EPOCHS, ()))
    )
    write_run_report(folder.report, folder, metrics, held_out, store, cautions=[])
    folder.write_metrics(metrics)
