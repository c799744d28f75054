"""The `model.baseline` section of a configuration."""

from typing import Annotated, Literal

from pydantic import Field

from frnn.primitives.settings import Settings

BASELINES = ("threshold", "svm", "forest", "boosting", "mlp", "neighbours")


class BaselineSettings(Settings):
    samples: int | None = Field(None, ge=100)
    """The most training steps to learn from. None means what the baseline can fit briskly."""
    differences: tuple[Annotated[float, Field(gt=0, le=1000)], ...] = Field(
        (0.010, 0.030), max_length=16
    )
    """Seconds over which each signal's change is an input too, except to `threshold` and `svm`."""
    trees: int = Field(200, ge=1, le=10_000)
    """Of `forest` and `boosting`."""
    neighbours: int = Field(100, ge=1, le=1000)
    window: float = Field(0.032, gt=0, le=10)
    """Seconds in each of the three windows of `svm`."""
    signal: str | None = None
    """That `threshold` watches. None chooses the best on the training shots."""
    direction: Literal["above", "below"] | None = None
    """The dangerous side of the threshold. None chooses likewise."""
