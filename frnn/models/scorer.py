"""Running a network over many whole shots, which are packed into batch rows as for training."""

import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from frnn.hardware.devices import Devices, replicate, shard, spread
from frnn.models.kernels import RnnBackend
from frnn.models.network import State
from frnn.models.targets import UNKNOWN_CAUSE, Truth
from frnn.preprocess.batches import MASKED, BatchLayout, PackedShots, ShotInputs
from frnn.primitives.scratch import release
from frnn.primitives.threads import in_threads

if TYPE_CHECKING:
    from frnn.models.model import NetworkModel, Weights

PATCH_LENGTH = 128
_FUSED_PATCH_LENGTH = 256  # longer, because the kernel loads its weights at each launch
_LARGEST_BATCH_ON_A_CPU, _LARGEST_BATCH = 64, 1024
_PATCHES_IN_FLIGHT = 4


class NetworkScorer:
    """Keeps shots packed, so that scoring them after every epoch costs only the network's time.

    The patches stay on the devices, or in a file if the inputs name a scratch folder. Each is an
    array of its own, so the compiled program depends on the batch size and not on the shots.
    """

    def __init__(self, model: "NetworkModel", inputs: ShotInputs, devices: Devices) -> None:
        batch = _batch_size(inputs.lengths, devices)
        length = patch_length(model.backend)
        layout = BatchLayout.assign(inputs.lengths, len(devices), batch, length)
        self._model, self._layout, self._devices = model, layout, devices
        self._begin, self._score_patch = _compiled(model, batch, tuple(devices))
        self._schedules = [layout.schedule(worker) for worker in range(len(devices))]
        self._packed = [
            layout.pack_by_patch(schedule, inputs, model.backend.dtype)
            for schedule in self._schedules
        ]
        self._resident: list[PackedShots] | None = None
        if not inputs.scratch:
            self._resident, self._packed = list(self._send_patches()), []

    def __call__(self, weights: "Weights") -> tuple[list[np.ndarray], float]:
        """Give each shot's (time steps, outputs), and the loss summed over all time steps."""
        if not self._layout.lengths:
            return [], 0.0
        outputs, loss = self.run(replicate(weights, self._devices))
        by_shot = {}
        for own, schedule in zip(outputs, self._schedules, strict=True):
            for shot, row, begins, steps, _ in zip(*schedule, strict=True):
                by_shot[shot] = own[row, begins : begins + steps]
        return [by_shot[shot] for shot in sorted(by_shot)], loss

    def run(self, weights: "Weights") -> tuple[np.ndarray, float]:
        """From weights on the devices, give (devices, batch, time, outputs) and the summed loss.

        Outputs are copied to the host while later patches are computed.
        """
        layout, columns = self._layout, self._model.objective.outputs
        rows = len(self._devices), layout.batch
        outputs = np.empty((*rows, layout.patches, layout.patch_length, columns), np.float32)
        state, loss = self._begin(weights)
        in_flight: deque[tuple[int, jax.Array]] = deque()
        for number, patch in enumerate(self._resident or self._send_patches()):
            state, loss, result = self._score_patch(weights, state, loss, patch)
            result.copy_to_host_async()
            in_flight.append((number, result))
            if len(in_flight) > _PATCHES_IN_FLIGHT:
                earlier, result = in_flight.popleft()
                outputs[:, :, earlier] = result
        for number, result in in_flight:
            outputs[:, :, number] = result
        return outputs.reshape(*rows, -1, columns), float(np.sum(np.asarray(loss)))

    def _send_patches(self) -> Iterator[PackedShots]:
        size = self._layout.batch * self._layout.patch_length

        def send(number: int) -> PackedShots:
            def patch(column: np.ndarray) -> np.ndarray:
                steps = column[number * size : (number + 1) * size]
                return steps.reshape(self._layout.batch, -1, *column.shape[1:])

            sent = jax.block_until_ready(shard(jax.tree.map(patch, self._packed), self._devices))
            release(*jax.tree.leaves(self._packed))
            return sent

        return in_threads(send, range(self._layout.patches), threads=2)


def patch_length(backend: RnnBackend) -> int:
    """Give the number of time steps that one call of the network scores."""
    return _FUSED_PATCH_LENGTH if backend.kind == "fused" else PATCH_LENGTH


def _batch_size(lengths: Sequence[int], devices: Devices) -> int:
    """Choose about as many batch rows as the shots fill: a power of two, so that shapes recur."""
    fillable = sum(lengths) // (max(lengths, default=1) * len(devices))
    largest = _LARGEST_BATCH_ON_A_CPU if devices[0].platform == "cpu" else _LARGEST_BATCH
    return min(1 << fillable.bit_length(), largest) if fillable > 1 else 1


@functools.lru_cache(maxsize=8)
def _compiled(
    model: "NetworkModel", batch: int, devices: tuple[jax.Device, ...]
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def begin(weights: "Weights") -> tuple[State, jax.Array]:
        return model.init_state(weights, batch), jnp.zeros((), jnp.float32)

    def score_patch(
        weights: "Weights", state: State, loss: jax.Array, patch: PackedShots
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
