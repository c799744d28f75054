"""Scoring whole shots, packed into lanes as in training."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from frnn.models.blueprint import Blueprint, Weights
from frnn.models.network import State
from frnn.models.settings import TargetSettings
from frnn.models.targets import step_losses, to_score
from frnn.parallel.devices import AXIS, replicate, shard
from frnn.preprocess.lanes import Lanes, Tape
from frnn.preprocess.normalise import Normaliser
from frnn.primitives.shot import ScoredShot, Shot

_PATCH_LENGTH = 128
_MOST_LANES_ON_A_CPU, _MOST_LANES = 64, 1024


class Scorer:
    """Holds shots on the devices, so that scoring them every epoch costs only the network."""

    def __init__(
        self,
        shots: Sequence[Shot],
        normaliser: Normaliser,
        blueprint: Blueprint,
        target: TargetSettings,
        devices: Sequence[jax.Device],
    ) -> None:
        lengths, workers = [len(shot.time) for shot in shots], range(len(devices))
        self._shots = [(shot.id, shot.label, shot.time) for shot in shots]
        self._blueprint, self._devices = blueprint, devices
        self._batch = _batch_for(lengths, devices)
        self._lanes = Lanes.pack(lengths, len(devices), self._batch, _PATCH_LENGTH)
        self._rows = [self._lanes.rows(worker) for worker in workers]
        self._score_patch = _patch_scorer(blueprint, target, tuple(devices))
        dtype = blueprint.loop.dtype
        tapes = [self._lanes.tape(w, shots.__getitem__, normaliser, dtype) for w in workers]
        self._patches = [
            shard([_cut(tape, rows) for tape, rows in zip(tapes, patch, strict=True)], devices)
            for patch in zip(*self._rows, strict=True)
        ]

    def __call__(self, weights: Weights) -> tuple[list[ScoredShot], float]:
        """The shots scored, in the order given, and the loss summed over their steps."""
        state = self._blueprint.network(weights).init_state(self._batch)
        weights, state = replicate((weights, state), self._devices)
        results = []
        for patch in self._patches:
            state, *result = self._score_patch(weights, state, *patch)
            results.append(result)
        if not results:
            return [], 0.0
        scores, losses = zip(*jax.device_get(results), strict=True)
        return self._unpack(np.stack(scores, axis=1)), float(np.sum(losses, dtype=np.float64))

    def _unpack(self, scores: np.ndarray) -> list[ScoredShot]:
        """From (devices, patches, time, batch) back to shots."""
        scored = {}
        for worker, rows in enumerate(self._rows):
            tape = np.empty(self._lanes.steps(worker) + 1, np.float32)
            tape[rows] = scores[worker]  # masked rows land on the spare last place
            for index, start in self._lanes.starts(worker).items():
                shot, label, time = self._shots[index]
                scored[index] = ScoredShot(shot, label, time, tape[start : start + len(time)])
        return [scored[index] for index in sorted(scored)]


def _batch_for(lengths: Sequence[int], devices: Sequence[jax.Device]) -> int:
    """About as many lanes as the shots can fill; a power of two, so that shapes recur."""
    fillable = sum(lengths) // (max(lengths, default=1) * len(devices))
    most = _MOST_LANES_ON_A_CPU if devices[0].platform == "cpu" else _MOST_LANES
    return min(1 << fillable.bit_length(), most) if fillable > 1 else 1


def _cut(tape: Tape, rows: np.ndarray) -> tuple[Tape, np.ndarray]:
    return Tape(*(column[rows] for column in tape)), rows >= 0


@functools.lru_cache(maxsize=8)
def _patch_scorer(
    blueprint: Blueprint, target: TargetSettings, devices: tuple[jax.Device, ...]
) -> Callable[..., Any]:
    def score_patch(
        weights: Weights, state: State, patch: Tape, unmasked: jax.Array
    ) -> tuple[State, jax.Array, jax.Array]:
        # A GPU would otherwise round float32 products to ten bits.
        full = blueprint.loop.dtype == jnp.float32
        x, lead, reset = map(jnp.asarray, patch)
        with jax.default_matmul_precision("highest" if full else "default"):
            state, output = blueprint.network(weights)(state, x, reset)
        loss = jnp.sum(step_losses(output, lead, target), where=unmasked)
        return state, to_score(output, target), loss

    return jax.pmap(score_patch, AXIS, devices=devices)
