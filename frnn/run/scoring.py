"""Scoring whole shots. Networks get them packed into lanes, as in training."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from frnn.evaluate import apply_rule
from frnn.kernels import Loop
from frnn.models.blueprint import Blueprint, Weights
from frnn.models.network import State
from frnn.models.targets import UNKNOWN_CAUSE, Objective, Truth
from frnn.parallel.devices import AXIS, replicate, shard
from frnn.preprocess.lanes import Lanes, Tape
from frnn.primitives.shot import ScoredShot, Shot
from frnn.run.design import Design

_PATCH_LENGTH = 128
_MOST_LANES_ON_A_CPU, _MOST_LANES = 64, 1024
_VALUES_AT_ONCE = 2**27


def score_shots(
    design: Design, weights: Weights, shots: Iterable[Shot], devices: Sequence[jax.Device]
) -> list[ScoredShot]:
    """In float32 whatever training used, so that a threshold means the same on any device."""
    scored = []
    for group in _in_groups(shots):
        if design.model.is_baseline:
            from frnn.models.baselines.fitting import score_baseline  # loads scikit-learn

            inputs = [design.normaliser(shot) for shot in group]
            scores = score_baseline(design.task, weights, inputs, devices)
            scored += [_ruled(design, *pair) for pair in zip(group, scores, strict=True)]
        else:
            loop = Loop(platform=devices[0].platform)
            scored += Scorer(group, design, loop, devices)(weights)[0]
    return scored


class Scorer:
    """Holds shots on the devices, so that scoring them every epoch costs only the network."""

    def __init__(
        self, shots: Sequence[Shot], design: Design, loop: Loop, devices: Sequence[jax.Device]
    ) -> None:
        lengths, workers = [len(shot.time) for shot in shots], range(len(devices))
        self._shots, self._design, self._devices = shots, design, devices
        batch = _batch_for(lengths, devices)
        self._lanes = Lanes.pack(lengths, len(devices), batch, _PATCH_LENGTH)
        self._rows = [self._lanes.rows(worker).transpose(1, 2, 0) for worker in workers]
        self._begin, self._score_patch = _compiled(
            design.blueprint(loop), design.objective, batch, tuple(devices)
        )
        read, normaliser = shots.__getitem__, design.normaliser
        tapes = [self._lanes.tape(worker, read, normaliser, loop.dtype) for worker in workers]
        self._patches = [
            shard([_cut(tape, rows) for tape, rows in zip(tapes, patch, strict=True)], devices)
            for patch in zip(*self._rows, strict=True)
        ]

    def __call__(self, weights: Weights) -> tuple[list[ScoredShot], float]:
        """The shots scored, in the order given, and the loss summed over their steps."""
        if not self._shots:
            return [], 0.0
        weights = replicate(weights, self._devices)
        state, results = self._begin(weights), []
        for patch in self._patches:
            state, *result = self._score_patch(weights, state, *patch)
            results.append(result)
        readings, losses = zip(*jax.device_get(results), strict=True)
        return self._unpack(np.stack(readings, axis=1)), float(np.sum(losses, dtype=np.float64))

    def _unpack(self, readings: np.ndarray) -> list[ScoredShot]:
        """From (devices, patches, time, batch, outputs) back to shots."""
        scored = {}
        for worker, rows in enumerate(self._rows):
            tape = np.empty((self._lanes.steps(worker) + 1, readings.shape[-1]), np.float32)
            tape[rows] = readings[worker]  # masked rows land on the spare last place
            for index, start in self._lanes.starts(worker).items():
                own = tape[start : start + self._lanes.lengths[index]]
                scored[index] = _interpreted(self._design, self._shots[index], own)
        return [scored[index] for index in sorted(scored)]


def _interpreted(design: Design, shot: Shot, readings: np.ndarray) -> ScoredShot:
    horizons, extras = design.objective.horizons, {}
    if design.target.type == "hazard":
        extras = {f"within_{1e3 * h:g}ms": readings[:, k] for k, h in enumerate(horizons)}
    if design.causes:
        extras["cause"] = np.array(design.causes, object)[readings[:, len(horizons) :].argmax(1)]
    return _ruled(design, shot, readings[:, horizons.index(design.objective.warning)], extras)


def _ruled(
    design: Design, shot: Shot, score: np.ndarray, extras: dict[str, np.ndarray] | None = None
) -> ScoredShot:
    score = apply_rule(score, shot, design.recipe.layout, design.recipe.dt, design.alarm)
    return ScoredShot(shot.id, shot.label, shot.time, score, extras or {})


def _in_groups(shots: Iterable[Shot]) -> Iterator[list[Shot]]:
    """Enough shots to fill the lanes, and few enough to fit in memory."""
    group: list[Shot] = []
    size = 0
    for shot in shots:
        group.append(shot)
        if (size := size + shot.values.size) >= _VALUES_AT_ONCE:
            yield group
            group, size = [], 0
    if group:
        yield group


def _batch_for(lengths: Sequence[int], devices: Sequence[jax.Device]) -> int:
    """About as many lanes as the shots can fill; a power of two, so that shapes recur."""
    fillable = sum(lengths) // (max(lengths, default=1) * len(devices))
    most = _MOST_LANES_ON_A_CPU if devices[0].platform == "cpu" else _MOST_LANES
    return min(1 << fillable.bit_length(), most) if fillable > 1 else 1


def _cut(tape: Tape, rows: np.ndarray) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
    weight = (rows >= 0).astype(np.float32)
    return tape.inputs[rows], (tape.lead[rows], tape.first[rows], weight)


@functools.lru_cache(maxsize=8)
def _compiled(
    blueprint: Blueprint, objective: Objective, batch: int, devices: tuple[jax.Device, ...]
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def score_patch(
        weights: Weights, state: State, x: jax.Array, known: tuple[jax.Array, jax.Array, jax.Array]
    ) -> tuple[State, jax.Array, jax.Array]:
        truth = Truth(*known, cause=jnp.full(x.shape[:2], UNKNOWN_CAUSE))
        # A GPU would otherwise round float32 products to ten bits.
        full = blueprint.loop.dtype == jnp.float32
        with jax.default_matmul_precision("highest" if full else "default"):
            state, outputs = blueprint.apply(weights, state, x, truth.first)
        loss = jax.vmap(objective.loss, (0, None))(outputs, truth).mean()
        return state, objective.readings(outputs).mean(axis=0), loss

    begin = functools.partial(blueprint.init_state, batch=batch)
    return jax.pmap(begin, AXIS, devices=devices), jax.pmap(score_patch, AXIS, devices=devices)
