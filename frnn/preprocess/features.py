"""What the normaliser makes of every signal before it scales them: bands, and recent changes.

These know no physics. Quantities that do are the derived signals of a recipe, in derive.py.
"""

from collections.abc import Sequence
from types import ModuleType

import numpy as np

from frnn.primitives.step import Array, Stage, pushed


def banded(channels: Sequence[int], bands: int | None) -> tuple[int, ...]:
    """Give the number of channels of each signal after `in_bands`."""
    return tuple(min(width, bands or width) for width in channels)


def in_bands(xp: ModuleType, values: Array, channels: Sequence[int], bands: int | None) -> Array:
    """Average each wider signal of (..., channels) values down to `bands`, leaving out NaN.

    The sums are in float64, so that their order does not show in the float32 result.
    """
    if not bands or max(channels) <= bands:
        return values
    parts = xp.split(values, np.cumsum(channels)[:-1], axis=-1)
    for k, width in enumerate(channels):
        if width > bands:
            member, known = np.eye(bands)[np.arange(width) * bands // width], xp.isfinite(parts[k])
            with np.errstate(invalid="ignore"):
                total = xp.where(known, parts[k], 0).astype(np.float64) @ member
                parts[k] = (total / (known.astype(np.float64) @ member)).astype(np.float32)
    return xp.concatenate(parts, axis=-1)


def with_changes(values: np.ndarray, spans: Sequence[int]) -> np.ndarray:
    """Give (steps, channels) values, and beside them their change over each span.

    Spans are in time steps. A change is NaN until its span has passed. Without spans, the result is
    `values` itself.
    """
    if not spans:
        return values
    # With time along the last axis, NumPy's loops are long, and so several times faster.
    parts = np.empty((1 + len(spans), *values.T.shape), values.dtype)
    parts[0] = values.T
    for span, change in zip(spans, parts[1:], strict=True):
        change[:, :span] = np.nan
        with np.errstate(over="ignore", invalid="ignore"):
            np.subtract(parts[0, :, span:], parts[0, :, :-span], out=change[:, span:])
    return parts.reshape(len(parts) * values.shape[1], len(values)).T


def with_changes_at(values: np.ndarray, spans: Sequence[int], steps: np.ndarray) -> np.ndarray:
    """Give `with_changes(values, spans)[steps]`, at a cost that grows only with those steps."""
    earlier = steps[:, None] - np.array([[0, *spans]])
    parts = values.take(earlier, axis=0, mode="clip")
    parts[earlier < 0] = np.nan
    with np.errstate(over="ignore", invalid="ignore"):
        parts[:, 1:] = parts[:, :1] - parts[:, 1:]
    return parts.reshape(len(steps), -1)


def changes_stage(xp: ModuleType, spans: Sequence[int], channels: int) -> Stage:
    """The one-step form of `with_changes`. Its row of values is NaN until the shot has begun."""
    if not spans:
        return Stage((), lambda state, x: (state, x))

    def advance(past: Array, x: Array) -> tuple[Array, Array]:
        changes = [x - past[len(past) - span] for span in spans]
        return pushed(past, x), xp.concatenate([x, *changes])

    return Stage(np.full((max(spans), channels), np.nan, np.float32), advance)
