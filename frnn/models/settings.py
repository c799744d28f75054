"""The `model` and `target` sections of a configuration."""

from typing import Literal

from pydantic import Field

from frnn.primitives.settings import Settings


class ModelSettings(Settings):
    """The defaults are FRNN's network."""

    type: Literal["lstm"] = "lstm"
    layers: int = Field(2, ge=1, le=64)
    width: int = Field(200, ge=1, le=16384)
    dropout: float = Field(0.1, ge=0, lt=1)


class TargetSettings(Settings):
    type: Literal["hinge", "binary"] = "binary"
    warning: float | None = Field(None, gt=0)
    """Steps less than this many seconds before a disruption are positive.

    None means `alarm.max_warning`.
    """
    positive_weight: float = Field(1.0, gt=0)
