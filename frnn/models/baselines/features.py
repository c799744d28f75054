"""What a baseline without memory is shown of a moment and its past.

Runs store what was learnt from these columns, so changing them needs a migration.
"""

import numpy as np

from frnn.models.baselines.base import Arrays, Task

BANDS = 6


def by_signal(task: Task, inputs: np.ndarray) -> list[np.ndarray]:
    """Each signal's (steps, channels), without the flags for gaps."""
    return np.split(inputs, np.cumsum([signal.channels for signal in task.signals]), axis=1)[:-1]


def levels(task: Task, inputs: np.ndarray) -> np.ndarray:
    """The scalars, and of each profile its mean in six radial bands and its spread."""
    columns = []
    for values in by_signal(task, inputs):
        if values.shape[1] <= BANDS:
            columns.append(values)
        else:
            columns += [band.mean(axis=1) for band in np.array_split(values, BANDS, axis=1)]
            columns.append(values.std(axis=1))
    return np.column_stack(columns)


def levels_and_changes(task: Task, inputs: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """One row for each of `steps`. Before its first step, a shot is taken to have been steady."""
    lags = sorted({max(round(seconds / task.dt), 1) for seconds in task.settings.differences})
    now = levels(task, inputs[steps])
    before = (levels(task, inputs[np.maximum(steps - lag, 0)]) for lag in lags)
    return np.hstack([now, *(now - earlier for earlier in before)])


def scaling(rows: np.ndarray) -> Arrays:
    """(x - centre) * gain has unit variance. A column that never varied is ignored."""
    spread = rows.std(axis=0, dtype=np.float64)
    gain = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 1e-6)
    centre = rows.mean(axis=0, dtype=np.float64)
    return {"centre": centre.astype(np.float32), "gain": gain.astype(np.float32)}


def scaled(rows: np.ndarray, weights: Arrays) -> np.ndarray:
    return (rows - weights["centre"][None]) * weights["gain"][None]
