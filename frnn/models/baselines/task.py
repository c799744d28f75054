"""What a baseline is told of its job, and what it learns from."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from frnn.models.baselines.settings import BaselineSettings
from frnn.primitives.shot import ShotId, Signal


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
