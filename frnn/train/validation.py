"""Evaluating the weights between epochs."""

from pathlib import Path

import numpy as np

from frnn.evaluate import roc
from frnn.evaluate.alarms import TIME_TOLERANCE
from frnn.hardware.devices import Devices
from frnn.hardware.world import World
from frnn.models.model import NetworkModel, Weights
from frnn.models.scorer import NetworkScorer
from frnn.predictor.scoring import StoredShots
from frnn.preprocess.store import Store
from frnn.primitives.errors import InputError
from frnn.primitives.shot import ScoredShot
from frnn.train.setup import JobSpec


class Validator:
    """Each rank scores its share of the shots. All get the same metrics, and so stop together."""

    def __init__(
        self,
        job: JobSpec,
        store: Store,
        model: NetworkModel,
        world: World,
        devices: Devices,
        scratch: Path | None,
    ) -> None:
        self._job, self._world = job, world
        self._splits: dict[str, tuple[StoredShots, NetworkScorer]] = {}
        weighs_hard_shots = job.config.training.hard_shots > 1
        for split in ("validation", "train") if weighs_hard_shots else ("validation",):
            own = job.splits[split][world.rank :: world.size]
            shots = StoredShots(job.spec, store, own, scratch)
            self._splits[split] = shots, NetworkScorer(model, shots.inputs, devices)

    def validate(self, weights: Weights) -> dict[str, float]:
        shares = self._world.gather(self._score("validation", weights))

        def metrics() -> dict[str, float]:
            shots = [shot for share, _ in shares for shot in share]
            loss = sum(loss for _, loss in shares) / sum(len(shot.time) for shot in shots)
            require_finite(loss)
            return {"validation_loss": loss, **validation_areas(shots, self._job)}

        return self._world.on_root(metrics)

    def peaks(self, weights: Weights) -> dict[str, np.ndarray]:
        """Give each training shot's highest timely score, if hard shots are to weigh more."""
        if "train" not in self._splits:
            return {}
        scored, _ = self._score("train", weights)
        latest = self._job.config.alarm.min_warning - TIME_TOLERANCE
        own = {s.id: float(s.score.max(where=s.lead >= latest, initial=-np.inf)) for s in scored}
        peaks = {shot: peak for share in self._world.allgather(own) for shot, peak in share.items()}
        return {"train": np.array([peaks[shot.id] for shot in self._job.splits["train"]])}

    def _score(self, split: str, weights: Weights) -> tuple[list[ScoredShot], float]:
        shots, scorer = self._splits[split]
        outputs, loss = scorer(weights)
        return shots.scored(outputs), loss


def validation_areas(shots: list[ScoredShot], job: JobSpec) -> dict[str, float]:
    curve = roc(shots, job.config.alarm)
    return {"validation_auc": curve.auc, "validation_strict_auc": curve.strict_auc}


def require_finite(loss: float) -> None:
    if not np.isfinite(loss):
        raise InputError("training diverged; lower optimiser.learning_rate")
