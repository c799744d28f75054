"""Final scores: in float32 whatever training used, so that a threshold holds on any device."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from frnn.evaluate import apply_rule
from frnn.evaluate.rules import arming_channel
from frnn.hardware.devices import Devices, replicate, shard, spread
from frnn.hardware.world import World
from frnn.models.kernels import RnnBackend
from frnn.models.model import NetworkModel, Weights
from frnn.models.network import State
from frnn.models.targets import UNKNOWN_CAUSE, Objective, Truth
from frnn.predictor.predictor import PredictorSpec
from frnn.preprocess.batches import BatchLayout
from frnn.preprocess.splits import Splits
from frnn.preprocess.store import Entry, Store
from frnn.primitives.scratch import release, zeros
from frnn.primitives.shot import ScoredShot, Shot, lead_of
from frnn.primitives.threads import for_each, in_groups, in_threads

PATCH_LENGTH = 128
_FUSED_PATCH_LENGTH = 256  # at each launch the kernel must load its weights
_MOST_LANES_ON_A_CPU, _MOST_LANES = 64, 1024
_PATCHES_IN_FLIGHT = 4


class Sheet(NamedTuple):
    """One device's shots. Each array begins (patches, batch, time), and a patch lacks the first."""

    inputs: np.ndarray
    lead: np.ndarray
    first: np.ndarray
    played: np.ndarray


class Scorer:
    """Holds shots ready, so that scoring them every epoch costs only the network.

    They are on the devices, or with `scratch` in a file there.
    """

    def __init__(
        self,
        lengths: Sequence[int],
        read: Callable[[int], Shot],
        design: PredictorSpec,
        loop: RnnBackend,
        devices: Devices,
        scratch: Path | None = None,
    ) -> None:
        self._design, self._devices = design, devices
        batch = _batch_for(lengths, devices)
        self._lanes = BatchLayout.pack(lengths, len(devices), batch, patch_length(loop))
        self._playlists = [self._lanes.playlist(worker) for worker in range(len(devices))]
        self._begin, self._score_patch = _compiled(
            design.blueprint(loop), design.objective, batch, tuple(devices)
        )
        self._arming = [one for one in design.recipe.layout if one.name == design.alarm.arm_signal]
        self._outlines: dict[int, Shot] = {}
        self._sheets = [
            self._lay_out(worker, read, loop, scratch) for worker in range(len(devices))
        ]
        self._resident: list[Sheet] | None = None
        if not scratch:
            self._resident, self._sheets = list(self._patches()), []

    @classmethod
    def of_store(cls, store: Store, entries: Sequence[Entry], *rest: Any) -> Self:
        return cls([entry.steps for entry in entries], lambda k: store.read(entries[k]), *rest)

    def __call__(self, weights: Weights) -> tuple[list[ScoredShot], float]:
        """The shots scored, in the order given, and the loss summed over their steps."""
        if not self._outlines:
            return [], 0.0
        readings, loss = self.readings(replicate(weights, self._devices))
        scored = {}
        for own, playlist in zip(readings, self._playlists, strict=True):
            for shot, lane, begins, steps, _ in zip(*playlist, strict=True):
                scored[shot] = self._interpreted(shot, own[lane, begins : begins + steps])
        return [scored[index] for index in sorted(scored)], loss

    def readings(self, weights: Weights) -> tuple[np.ndarray, float]:
        """(devices, batch, time, outputs) on the host, and the loss, from replicated weights."""
        lanes = self._lanes
        shape = len(self._devices), lanes.batch, lanes.patches, lanes.patch_length
        readings = np.empty((*shape, self._design.objective.outputs), np.float32)
        state, loss = self._begin(weights)
        pending: deque[tuple[int, jax.Array]] = deque()
        for number, patch in enumerate(self._resident or self._patches()):
            state, loss, some = self._score_patch(weights, state, loss, patch)
            some.copy_to_host_async()
            pending.append((number, some))
            while len(pending) > _PATCHES_IN_FLIGHT * (number + 1 < lanes.patches):
                earlier, some = pending.popleft()
                readings[:, :, earlier] = some
        return readings.reshape(*shape[:2], -1, readings.shape[-1]), float(np.sum(np.asarray(loss)))

    def _lay_out(
        self, worker: int, read: Callable[[int], Shot], loop: RnnBackend, scratch: Path | None
    ) -> Sheet:
        normaliser, lanes = self._design.normaliser, self._lanes
        shape = lanes.patches, lanes.batch, lanes.patch_length
        inputs = zeros((*shape, normaliser.features), loop.dtype, scratch)
        sheet = Sheet(inputs, *(zeros(shape, kind, scratch) for kind in (np.float32, bool, bool)))

        def record(play: tuple[int, ...]) -> None:
            index, lane, begins, steps, _ = play
            shot = read(index)
            first, played = np.arange(steps) == 0, np.ones(steps, bool)
            columns = normaliser(shot), lead_of(shot.time, shot.label), first, played
            for part, column in zip(sheet, columns, strict=True):
                _write(part[:, lane], begins, column)
            self._outlines[index] = self._outline(shot)
            release(*sheet)

        for_each(record, zip(*self._playlists[worker], strict=True))
        return sheet

    def _patches(self) -> Iterator[Sheet]:
        def send(number: int) -> Sheet:
            own = [Sheet(*(part[number] for part in sheet)) for sheet in self._sheets]
            sent = jax.block_until_ready(shard(own, self._devices))
            release(*(part for sheet in self._sheets for part in sheet))
            return sent

        return in_threads(send, range(self._lanes.patches), threads=2)

    def _outline(self, shot: Shot) -> Shot:
        """Without any signal but the one that arms the alarm."""
        layout = self._design.recipe.layout
        values = shot.values[:, [arming_channel(signal.name, layout) for signal in self._arming]]
        return replace(shot, values=values, missing=np.empty((len(values), 0), bool))

    def _interpreted(self, index: int, readings: np.ndarray) -> ScoredShot:
        design, shot = self._design, self._outlines[index]
        horizons, extras = design.objective.horizons, {}
        if design.target.type == "hazard":
            extras = {f"within_{1e3 * h:g}ms": readings[:, k] for k, h in enumerate(horizons)}
        if design.causes:
            likeliest = readings[:, len(horizons) :].argmax(axis=1)
            extras["cause"] = np.array(design.causes, object)[likeliest]
        score = readings[:, horizons.index(design.objective.warning)]
        score = apply_rule(score, shot, self._arming, design.recipe.dt, design.alarm)
        return ScoredShot(shot.id, shot.label, shot.time, score, extras)


def patch_length(loop: RnnBackend) -> int:
    """Time steps that are scored in one call of the network."""
    return _FUSED_PATCH_LENGTH if loop.kind == "fused" else PATCH_LENGTH


def _write(lane: np.ndarray, begins: int, column: np.ndarray) -> None:
    """Into (patches, time, ...): the rest of one patch, whole ones, and the start of another."""
    length = lane.shape[1]
    patch, time = divmod(begins, length)
    head, rest = np.split(column, [length - time])
    whole, tail = divmod(len(rest), length)
    lane[patch, time : time + len(head)] = head
    lane[patch + 1 : patch + 1 + whole] = rest[: len(rest) - tail].reshape(whole, *lane.shape[1:])
    if tail:
        lane[patch + 1 + whole, :tail] = rest[-tail:]


def _batch_for(lengths: Sequence[int], devices: Devices) -> int:
    """About as many lanes as the shots can fill; a power of two, so that shapes recur."""
    fillable = sum(lengths) // (max(lengths, default=1) * len(devices))
    most = _MOST_LANES_ON_A_CPU if devices[0].platform == "cpu" else _MOST_LANES
    return min(1 << fillable.bit_length(), most) if fillable > 1 else 1


@functools.lru_cache(maxsize=8)
def _compiled(
    blueprint: NetworkModel, objective: Objective, batch: int, devices: tuple[jax.Device, ...]
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def begin(weights: Weights) -> tuple[State, jax.Array]:
        return blueprint.init_state(weights, batch), jnp.zeros((), jnp.float32)

    def score_patch(
        weights: Weights, state: State, loss: jax.Array, patch: Sheet
    ) -> tuple[State, jax.Array, jax.Array]:
        x, lead, first, played = (jnp.swapaxes(part, 0, 1) for part in patch)
        truth = Truth(lead, first, played.astype(jnp.float32), jnp.full(lead.shape, UNKNOWN_CAUSE))
        # A GPU would otherwise round float32 products to ten bits.
        full = blueprint.loop.dtype == jnp.float32
        with jax.default_matmul_precision("highest" if full else "default"):
            state, outputs = blueprint.apply(weights, state, x, first)
        loss += jax.vmap(objective.loss, (0, None))(outputs, truth).mean()
        return state, loss, objective.readings(outputs).mean(axis=0).swapaxes(0, 1)

    return spread(begin, devices), spread(score_patch, devices)


VALUES_AT_ONCE = 2**27
"""Enough shots to fill the lanes, and few enough to fit in memory."""


def score_shots(
    design: PredictorSpec, weights: Weights, shots: Iterable[Shot], devices: Devices
) -> list[ScoredShot]:
    scored = []
    for group in in_groups(shots, lambda shot: shot.values.size, VALUES_AT_ONCE):
        if design.model.is_baseline:
            scored += _by_baseline(design, weights, group, devices)
        else:
            lengths, loop = (
                [len(shot.time) for shot in group],
                RnnBackend(platform=devices[0].platform),
            )
            scored += Scorer(lengths, group.__getitem__, design, loop, devices)(weights)[0]
    return scored


def score_splits(
    design: PredictorSpec,
    weights: Weights,
    store: Store,
    splits: Splits,
    world: World,
    devices: Devices,
    scratch: Path | None,
) -> Iterator[tuple[str, list[ScoredShot]]]:
    """This rank's share of each split, a group at a time. One is read while one is scored."""
    channels, loop = sum(design.normaliser.channels), RnnBackend(platform=devices[0].platform)
    shares = [
        (name, group[world.rank :: world.size])
        for name, entries in splits.items()
        for group in in_groups(
            sorted(entries, key=lambda entry: entry.id),
            lambda entry: entry.steps * channels,
            VALUES_AT_ONCE * world.size,
        )
    ]

    def score(share: tuple[str, list[Entry]]) -> tuple[str, list[ScoredShot]]:
        name, own = share
        if design.model.is_baseline:
            return name, score_shots(design, weights, map(store.read, own), devices)
        return name, Scorer.of_store(store, own, design, loop, devices, scratch)(weights)[0]

    return in_threads(score, shares, threads=1 if design.model.is_baseline else 2)


def _by_baseline(
    design: PredictorSpec, weights: Weights, shots: Sequence[Shot], devices: Devices
) -> list[ScoredShot]:
    from frnn.models.baselines.fitting import score_baseline  # loads scikit-learn

    scores = score_baseline(design.task, weights, list(map(design.normaliser, shots)), devices)
    rule = design.recipe.layout, design.recipe.dt, design.alarm
    return [
        ScoredShot(shot.id, shot.label, shot.time, apply_rule(score, shot, *rule))
        for shot, score in zip(shots, scores, strict=True)
    ]
