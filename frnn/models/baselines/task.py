"""What a baseline is told of its job, and what it learns from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from frnn.models.baselines.settings import BaselineSettings
from frnn.primitives.shot import ShotId, Signal

Arrays = dict[str, np.ndarray]
"""All that a baseline has learnt. Runs store these names, so renaming one needs a migration."""


@dataclass(frozen=True)
class Task:
    type: str
    settings: BaselineSettings
    signals: tuple[Signal, ...]
    """The inputs are their normalised channels in this order, then any flags for gaps."""
    dt: float
    warning: float
    """Steps less than this many seconds before a disruption are positive."""
    min_warning: float


class Example(NamedTuple):
    """One training shot."""

    id: ShotId
    time: np.ndarray
    inputs: np.ndarray
    """(steps, features) float32, normalised and finite."""
    lead: np.ndarray
    """(steps,) seconds to the disruption; infinite in a clean shot."""


Describe = Callable[[Task, np.ndarray, np.ndarray], np.ndarray]
"""From a shot's inputs and some of its steps to one row for each, which uses no later step."""
