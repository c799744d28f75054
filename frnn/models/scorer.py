"""Scores whole shots with a network, a patch of a batch at a time."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from frnn.hardware.devices import Devices, compile_ahead, distribute, replicate, spread
from frnn.models.kernels.backend import RnnBackend
from frnn.models.network import State
from frnn.models.packing import inputs_for, on_devices
from frnn.models.targets import UNKNOWN_CAUSE, Truth
from frnn.preprocess.batches import MASKED, BatchLayout, PackedShots, ShotInputs
from frnn.primitives.scratch import release
from frnn.primitives.threads import in_threads

if TYPE_CHECKING:
    from frnn.models.model import NetworkModel, Weights

PATCH_LENGTH = 128
_FUSED_PATCH_LENGTH = 256  # longer, because the kernel loads its weights at each launch
_LARGEST_BATCH_ON_A_CPU, _LARGEST_BATCH = 64, 1024
_ENOUGH_ROWS_ON_A_CPU = 16
_PATCHES_IN_FLIGHT = 4


class NetworkScorer:
    """Keeps shots packed into batch rows, so that scoring them again costs only the network.

    The patches stay on the devices, or in a file if the inputs name a scratch folder. Each is an
    array of its own, so the compiled program depends on the batch size and not on the shots.
    Shots that are scored only `once` are sent a patch at a time, which saves a copy of them all.
    Those that a device packed itself stay there in one array, from which each patch is cut.
    """

    def __init__(
        self, model: NetworkModel, inputs: ShotInputs, devices: Devices, once: bool = False
    ) -> None:
        batch = _batch_size(inputs.lengths, devices)
        length = patch_length(model.backend)
        layout = BatchLayout.assign(inputs.lengths, len(devices), batch, length)
        self._model, self._layout, self._devices = model, layout, devices
        self._begin, self._score_patch = _compiled(model, batch, tuple(devices))
        self._schedules = [layout.schedule(worker) for worker in range(len(devices))]
        self._packed = [
            layout.pack_by_patch(schedule, inputs_for(device, inputs), model.backend.dtype)
            for schedule, device in zip(self._schedules, devices, strict=True)
        ]
        self._resident: list[PackedShots] | None = None
        self._on_host = isinstance(self._packed[0].inputs, np.ndarray)
        if self._on_host and not (inputs.scratch or once):
            self._resident, self._packed = list(self._patches()), []

    def __call__(self, weights: Weights) -> tuple[list[np.ndarray], float]:
        """Give each shot's (time steps, outputs), and the loss summed over all time steps."""
        if not self._layout.lengths:
            return [], 0.0
        outputs, loss = self.run(replicate(weights, self._devices, split=True))
        by_shot = {}
        for own, schedule in zip(outputs, self._schedules, strict=True):
            for shot, row, begins, steps, _ in zip(*schedule, strict=True):
                by_shot[shot] = own[row, begins : begins + steps]
        return [by_shot[shot] for shot in sorted(by_shot)], loss

    def compile(self) -> None:
        """Compile now what the first call would, without taking the memory that it does."""
        zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self._model.weight_shapes)
        weights = replicate(zeros, self._devices, split=True)
        for patch in islice(self._resident or self._patches(), 1):
            compile_ahead(self._score_patch, weights, *self._begin(weights), patch)

    def run(self, weights: Weights) -> tuple[np.ndarray, float]:
        """From weights on the devices, give (devices, batch, time, outputs) and the summed loss.

        Outputs are copied to the host while later patches are computed.
        """
        layout, columns = self._layout, self._model.objective.outputs
        rows = len(self._devices), layout.batch
        outputs = np.empty((*rows, layout.patches, layout.patch_length, columns), np.float32)
        state, loss = self._begin(weights)
        in_flight: deque[tuple[int, jax.Array]] = deque()
        for number, patch in enumerate(self._resident or self._patches()):
            state, loss, result = self._score_patch(weights, state, loss, patch)
            result.copy_to_host_async()
            in_flight.append((number, result))
            if len(in_flight) > _PATCHES_IN_FLIGHT:
                earlier, result = in_flight.popleft()
                outputs[:, :, earlier] = result
        for number, result in in_flight:
            outputs[:, :, number] = result
        return outputs.reshape(*rows, -1, columns), float(np.sum(np.asarray(loss)))

    def _patches(self) -> Iterator[PackedShots]:
        """Yield each patch on the devices, with arrays that begin (devices, batch, time)."""
        if self._on_host:
            yield from self._send_patches()
            return
        layout, devices = self._layout, tuple(self._devices)
        cut = _cutting(layout.batch, layout.patch_length, devices)
        packed, start = on_devices(self._packed, devices), replicate(np.int32(0), devices)
        for _ in range(layout.patches):
            patch, start = cut(packed, start)
            yield patch

    def _send_patches(self) -> Iterator[PackedShots]:
        size = self._layout.batch * self._layout.patch_length

        def send(number: int) -> PackedShots:
            def patch(column: np.ndarray) -> np.ndarray:
                steps = column[number * size : (number + 1) * size]
                return steps.reshape(self._layout.batch, -1, *column.shape[1:])

            sent = jax.block_until_ready(
                distribute(jax.tree.map(patch, self._packed), self._devices)
            )
            release(*jax.tree.leaves(self._packed))
            return sent

        return in_threads(send, range(self._layout.patches), threads=2)


def patch_length(backend: RnnBackend) -> int:
    """Give the number of time steps that one call of the network scores."""
    in_half = backend.kind == "fused" and backend.dtype != jnp.float32
    return _FUSED_PATCH_LENGTH if in_half else PATCH_LENGTH


def _batch_size(lengths: Sequence[int], devices: Devices) -> int:
    """Choose about as many batch rows as the shots fill: a power of two, so that shapes recur."""
    fillable = sum(lengths) // (max(lengths, default=1) * len(devices))
    rows = 1 << fillable.bit_length() if fillable > 1 else 1
    if devices[0].platform != "cpu":
        return min(rows, _LARGEST_BATCH)
    # Padding costs a CPU as much as shots do, and rows of several shots end more nearly together.
    return min(rows, max(rows // 4, _ENOUGH_ROWS_ON_A_CPU), _LARGEST_BATCH_ON_A_CPU)


@functools.lru_cache(maxsize=8)
def _cutting(batch: int, length: int, devices: tuple[jax.Device, ...]) -> Callable[..., Any]:
    def cut(packed: PackedShots, start: jax.Array) -> tuple[PackedShots, jax.Array]:
        """Give the patch at `start` among shots that are packed by patch, and the next start."""

        def patch(column: jax.Array) -> jax.Array:
            steps = jax.lax.dynamic_slice_in_dim(column, start, batch * length)
            return steps.reshape(batch, length, *column.shape[1:])

        return jax.tree.map(patch, packed), start + batch * length

    return spread(cut, devices)


@functools.lru_cache(maxsize=8)
def _compiled(
    model: NetworkModel, batch: int, devices: tuple[jax.Device, ...]
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def begin(weights: Weights) -> tuple[State, jax.Array]:
        return model.init_state(weights, batch), jnp.zeros((), jnp.float32)

    def score_patch(
        weights: Weights, state: State, loss: jax.Array, patch: PackedShots
    ) -> tuple[State, jax.Array, jax.Array]:
        x, lead, first, shot = (jnp.swapaxes(column, 0, 1) for column in patch)
        weight = (shot != MASKED).astype(jnp.float32)
        truth = Truth(lead, first, weight, jnp.full(lead.shape, UNKNOWN_CAUSE))
        # A GPU would otherwise round float32 products to ten bits.
        precision = "highest" if model.backend.dtype == jnp.float32 else "default"
        with jax.default_matmul_precision(precision):
            state, outputs = model.apply(weights, state, x, first)
        loss += jax.vmap(model.objective.loss, (0, None))(outputs, truth).mean()
        return state, loss, model.objective.readings(outputs).mean(axis=0).swapaxes(0, 1)

    return spread(begin, devices), spread(score_patch, devices)
