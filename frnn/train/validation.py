"""Judging weights between epochs."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from frnn.evaluate import roc
from frnn.hardware.devices import Devices
from frnn.hardware.world import World
from frnn.models.kernels import RnnBackend
from frnn.models.model import NetworkModel, Weights
from frnn.models.scorer import NetworkScorer
from frnn.predictor.scoring import StoredShots
from frnn.preprocess.store import Store
from frnn.primitives.errors import InputError
from frnn.primitives.shot import ScoredShot
from frnn.train.augment import timely_peak
from frnn.train.setup import JobSpec


class Validator:
    """Each rank scores its share, and all get the same figures, so that they stay in step."""

    def __init__(
        self,
        plan: JobSpec,
        store: Store,
        loop: RnnBackend,
        world: World,
        devices: Devices,
        scratch: Path | None,
    ) -> None:
        def scorer(split: str) -> Callable[[Weights], tuple[list[ScoredShot], float]]:
            own = plan.splits[split][world.rank :: world.size]
            spec = plan.design
            shots = StoredShots(spec, store, own, scratch)
            model = NetworkModel(spec.model, spec.normaliser.inputs, spec.objective, loop)
            run = NetworkScorer(model, shots.inputs, devices)

            def score(weights: Weights) -> tuple[list[ScoredShot], float]:
                outputs, loss = run(weights)
                return shots.scored(outputs), loss

            return score

        self._world, self._alarm = world, plan.config.alarm
        self._order = [shot.id for shot in plan.splits["train"]]
        self._validation = scorer("validation")
        self._training = scorer("train") if plan.config.training.hard_shots > 1 else None

    def validate(self, weights: Weights) -> dict[str, float]:
        shares = self._world.gather(self._validation(weights))

        def figures() -> dict[str, float]:
            shots = [shot for share, _ in shares for shot in share]
            loss = sum(loss for _, loss in shares) / sum(len(shot.time) for shot in shots)
            require_finite(loss)
            curve = roc(shots, self._alarm)
            return {
                "validation_loss": loss,
                "validation_auc": curve.auc,
                "validation_strict_auc": curve.strict_auc,
            }

        return self._world.on_root(figures)

    def peaks(self, weights: Weights) -> dict[str, np.ndarray]:
        """Of the training shots, if they are to be weighted by how hard they are."""
        if self._training is None:
            return {}
        scored, _ = self._training(weights)
        own = {shot.id: timely_peak(shot, self._alarm.min_warning) for shot in scored}
        peaks = {shot: peak for share in self._world.allgather(own) for shot, peak in share.items()}
        return {"train": np.array([peaks[shot] for shot in self._order])}


def require_finite(loss: float) -> None:
    if not math.isfinite(loss):
        raise InputError("training diverged; lower optimiser.learning_rate")
