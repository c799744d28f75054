"""Validation after each epoch, on shots that the members who score them do not learn from."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from frnn.evaluate import AlarmSettings, roc
from frnn.evaluate.alarms import TIME_TOLERANCE
from frnn.hardware.devices import Devices
from frnn.hardware.world import World
from frnn.models.model import NetworkModel, Weights, weights_of
from frnn.models.scorer import NetworkScorer
from frnn.predictor.scoring import StoredShots
from frnn.preprocess.splits import validation_folds
from frnn.preprocess.store import Entry, Store
from frnn.primitives.errors import InputError
from frnn.primitives.shot import ScoredShot
from frnn.train.setup import JobSpec

Members = tuple[int, ...]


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
        everyone = tuple(range(model.settings.ensemble))
        folds: dict[str, Mapping[Members, list[Entry]]] = {}
        if job.left_out is None:
            folds["validation"] = {everyone: job.splits["validation"]}
        else:
            folds["validation"] = validation_folds(job.splits["train"], job.left_out)
        if job.config.training.hard_shots > 1:
            folds["train"] = {everyone: job.splits["train"]}

        def scorer(members: Members, entries: list[Entry]) -> tuple[StoredShots, NetworkScorer]:
            shots = StoredShots(job.spec, store, entries[world.rank :: world.size], scratch)
            part = replace(model, settings=model.settings.but(ensemble=len(members)))
            return shots, NetworkScorer(part, shots.inputs, devices)

        self._scorers = {
            split: {members: scorer(members, entries) for members, entries in own.items()}
            for split, own in folds.items()
        }

    def compile(self) -> None:
        """Compile now what the first validation would."""
        for own in self._scorers.values():
            for _, scorer in own.values():
                scorer.compile()

    def validate(self, weights: Weights) -> dict[str, float]:
        shares = self._world.gather(self._score("validation", weights))

        def metrics() -> dict[str, float]:
            shots = [shot for share, _ in shares for shot in share]
            loss = sum(loss for _, loss in shares) / sum(len(shot.time) for shot in shots)
            require_finite(loss)
            return {"validation_loss": loss, **validation_areas(shots, self._job.config.alarm)}

        return self._world.on_root(metrics)

    def peaks(self, weights: Weights) -> dict[str, np.ndarray]:
        """Give each training shot's highest timely score, if hard shots are to weigh more."""
        if "train" not in self._scorers:
            return {}
        scored, _ = self._score("train", weights)
        latest = self._job.config.alarm.min_warning - TIME_TOLERANCE
        own = {s.id: float(s.score.max(where=s.lead >= latest, initial=-np.inf)) for s in scored}
        peaks = {shot: peak for share in self._world.allgather(own) for shot, peak in share.items()}
        return {"train": np.array([peaks[shot.id] for shot in self._job.splits["train"]])}

    def _score(self, split: str, weights: Weights) -> tuple[list[ScoredShot], float]:
        """Give this rank's shots under the alarm rule, and their loss summed over time steps."""
        scored, total = [], 0.0
        for members, (shots, scorer) in self._scorers[split].items():
            outputs, loss = scorer(weights_of(members, weights))
            scored += shots.scored(outputs)
            total += loss
        return scored, total


def validation_areas(shots: list[ScoredShot], alarm: AlarmSettings) -> dict[str, float]:
    curve = roc(shots, alarm)
    return {"validation_auc": curve.auc, "validation_strict_auc": curve.strict_auc}


def require_finite(loss: float) -> None:
    if not np.isfinite(loss):
        raise InputError("training diverged; lower optimiser.learning_rate")
