"""The training problem that the product and its peers all time, and the stopwatch."""

import importlib.util
import logging
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from frnn.config import OptimiserSettings
from frnn.models.kernels.cells import CELLS
from frnn.models.settings import ModelSettings
from frnn.preprocess.batches import PackedShots

log = logging.getLogger(__name__)

FEATURES = 14  # as in FRNN's default network
PROFILES, POINTS = 2, 64  # likewise, where profiles are asked for
WARNING = 0.2  # seconds

_MEAN_SHOT_LENGTH = 500
_MASKED_SHARE = 0.05
_WARM_UP_STEPS = 3
_ROUNDS, _ROUND_SECONDS = 5, 0.1


@dataclass(frozen=True)
class Workload:
    """One patch of random shots, to be trained on again and again."""

    model: ModelSettings
    optimiser: OptimiserSettings
    channels: tuple[int, ...]
    """The width of each input: the scalars, then any profiles."""
    shots: PackedShots
    indices: np.ndarray
    """(time, batch) indices into `shots`, negative where masked."""

    @classmethod
    def draw(cls, model: ModelSettings, batch: int, length: int, profiles: bool) -> "Workload":
        random, size = np.random.default_rng(0), batch * length
        channels = (1,) * FEATURES + ((POINTS,) * PROFILES if profiles else ())
        first = random.random(size) < 1 / _MEAN_SHOT_LENGTH
        shots = PackedShots(
            inputs=random.standard_normal((size, sum(channels)), np.float32),
            lead=random.uniform(0, 4 * WARNING, size).astype(np.float32),
            first=first,
            shot=np.cumsum(first, dtype=np.int32),
        )
        indices = np.arange(size, dtype=np.int32).reshape(batch, length).T.copy()
        indices[random.random(indices.shape) < _MASKED_SHARE] = -1
        return cls(model, OptimiserSettings(), channels, shots, indices)

    @property
    def has_profiles(self) -> bool:
        return len(self.channels) > FEATURES

    def blocks(self) -> list[tuple[int, int, int]]:
        """Give the points and channels that enter each block of the encoder, and its filters."""
        points, depth, blocks = POINTS, PROFILES, []
        for block in range(self.model.encoder.blocks):
            blocks.append((points, depth, self.model.encoder.filters >> block))
            points, depth = (points - 2) // 2, blocks[-1][-1]
        return blocks

    @property
    def pooled(self) -> int:
        """How many values the encoder's last block leaves of a time step."""
        points, _, filters = self.blocks()[-1]
        return (points - 2) // 2 * filters

    @property
    def features(self) -> int:
        """How many features enter the first recurrent layer."""
        return FEATURES + (self.model.encoder.width if self.has_profiles else 0)

    def operations(self) -> int:
        """Count the multiplications and additions of a training step's matrix products."""
        width, encoded = self.model.width, self.model.encoder.width
        columns = len(CELLS[self.model.type].fed) * width
        products = [self.features * columns, (2 * self.model.layers - 1) * width * columns, width]
        if self.has_profiles:
            for points, depth, filters in reversed(self.blocks()):
                products[:0] = (points - 2) * 3 * depth * filters, (points - 2) * filters**2
            products.append((self.pooled + encoded) * 4 * encoded)
        # Each product has two more in the backward pass, but the data need no gradient.
        return 2 * (3 * sum(products) - products[0]) * self.indices.size * self.model.ensemble

    def patch(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Give a peer the inputs (time, batch, features), and each time step's sign and weight."""
        sign = np.where(self.shots.lead[self.indices] < WARNING, 1, -1).astype(np.float32)
        weight = ((self.indices >= 0) / self.indices.size).astype(np.float32)
        return self.shots.inputs[self.indices], sign, weight


def load_pytorch() -> ModuleType | None:
    if importlib.util.find_spec("torch"):
        return importlib.import_module("frnn.tools.bench.pytorch")
    log.info("PyTorch is not installed, so its timings are left out")
    return None


def milliseconds(step: Callable[[], object], wait: Callable[[], object] = lambda: None) -> float:
    """Give the median wall time of a step after warm-up. `wait` returns once the device is idle.

    Steps are issued back to back, as in training, so the slower of host and device sets the pace.
    """

    def seconds_each(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            step()
        wait()
        return (time.perf_counter() - start) / steps

    seconds_each(_WARM_UP_STEPS)
    steps = max(1, round(_ROUND_SECONDS / seconds_each(_WARM_UP_STEPS)))
    return 1e3 * statistics.median(seconds_each(steps) for _ in range(_ROUNDS))
