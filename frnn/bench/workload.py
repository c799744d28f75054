"""The training problem that the product and its peers all time, and the stopwatch."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from frnn.config.schema import OptimiserSettings
from frnn.models.settings import ModelSettings
from frnn.preprocess.lanes import Tape

FEATURES = 14  # as in FRNN's default network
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
    tape: Tape
    rows: np.ndarray
    """(time, batch) rows of the tape, negative where masked."""

    @classmethod
    def draw(cls, model: ModelSettings, batch: int, length: int) -> "Workload":
        random, size = np.random.default_rng(0), batch * length
        first = random.random(size) < 1 / _MEAN_SHOT_LENGTH
        tape = Tape(
            inputs=random.standard_normal((size, FEATURES), np.float32),
            lead=random.uniform(0, 4 * WARNING, size).astype(np.float32),
            first=first,
            shot=np.cumsum(first, dtype=np.int32),
        )
        rows = np.arange(size, dtype=np.int32).reshape(batch, length).T.copy()
        rows[random.random(rows.shape) < _MASKED_SHARE] = -1
        return cls(model, OptimiserSettings(), tape, rows)

    def patch(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For a peer: inputs (time, batch, features), and each step's sign and loss weight."""
        sign = np.where(self.tape.lead[self.rows] < WARNING, 1, -1).astype(np.float32)
        weight = ((self.rows >= 0) / self.rows.size).astype(np.float32)
        return self.tape.inputs[self.rows], sign, weight


def milliseconds(step: Callable[[], object], wait: Callable[[], object]) -> float:
    """The median wall time of a step after warm-up; `wait` returns once the device is idle.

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
