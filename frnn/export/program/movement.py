"""JAX's primitives that move elements about. Each rule takes the primitive's own parameters."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from frnn.export.program.builder import Addresses, Builder, Unsupported

Rule = Callable[..., Any]


def _broadcast(x: Addresses, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Addresses:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _slice(x: Addresses, *, start_indices: Any, limit_indices: Any, strides: Any) -> Addresses:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _reshape(x: Addresses, *, new_sizes: Any, dimensions: Any, **_: Any) -> Addresses:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def pad(x: Addresses, fill: Addresses, *, padding_config: Any) -> Addresses:
    for axis, (low, high, between) in enumerate(padding_config):
        places = low + np.arange(x.shape[axis]) * (between + 1)
        length = low + high + x.shape[axis] + max(x.shape[axis] - 1, 0) * between
        inside, x = (places >= 0) & (places < length), np.moveaxis(x, axis, 0)
        padded = np.full((length, *x.shape[1:]), fill)
        padded[places[inside]] = x[inside]
        x = np.moveaxis(padded, 0, axis)
    return x


REARRANGEMENTS: dict[str, Rule] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "pad": pad,
    "reshape": _reshape,
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "slice": _slice,
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "tile": lambda x, reps: np.tile(x, reps),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
    **dict.fromkeys(("copy", "name", "stop_gradient"), lambda x, **_: x),
}


def _window(
    b: Builder, shape: Sequence[int], sizes: Sequence[int], starts: dict[int, Addresses], at: Any
) -> tuple[Addresses, Addresses]:
    """Give flat places in an array of `shape`, and whether no start had to be moved to fit.

    `at` holds the fixed part of each axis's index, and `starts` what is added to it.
    """
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    places = b.constant(sum(map(np.multiply, at, strides)), np.int32)
    fits = b.constant(True)
    for axis, start in starts.items():
        last = b.like(start, shape[axis] - sizes[axis])
        moved = b.apply("min", b.apply("max", start, b.like(start, 0)), last)
        fits = b.apply("and", fits, b.apply("eq", moved, start))
        moved = b.apply("convert", moved, dtype=np.int32)
        places = b.apply("add", places, b.apply("mul", moved, b.like(moved, strides[axis])))
    return places, fits


def _indexed(
    b: Builder, shape: Sequence[int], indices: Addresses, sizes: Sequence[int], numbers: Any
) -> tuple[Addresses, Addresses]:
    """As `_window`, for a gather or scatter, whose dimension numbers come in the same order."""
    window_axes, collapsed, indexed, batched, batched_by = numbers
    kept = [axis for axis in range(len(shape)) if axis not in (*collapsed, *batched)]
    result = list(indices.shape[:-1])
    for position, axis in zip(window_axes, kept, strict=True):
        result.insert(position, sizes[axis])
    grid, at = np.indices(result), [np.zeros(result, int)] * len(shape)
    batch_axes = [axis for axis in range(len(result)) if axis not in window_axes]
    positions = (*window_axes, *(batch_axes[axis] for axis in batched_by))
    for axis, position in zip((*kept, *batched), positions, strict=True):
        at[axis] = grid[position]
    starts = {axis: np.expand_dims(indices[..., k], window_axes) for k, axis in enumerate(indexed)}
    return _window(b, shape, sizes, starts, at)


def _gather(
    b: Builder, x: Addresses, indices: Addresses, *, dimension_numbers: Any, **given: Any
) -> Addresses:
    places, fits = _indexed(b, x.shape, indices, given["slice_sizes"], dimension_numbers)
    found = b.lookup(x, places)
    if given["mode"].name != "FILL_OR_DROP":
        return found
    return b.apply("select", fits, found, b.like(x, given["fill_value"]))


def _scatter(
    op: str | None, b: Builder, x: Addresses, indices: Addresses, new: Addresses, **given: Any
) -> Addresses:
    window_axes, inserted, _, batched, _ = numbers = given["dimension_numbers"]
    lengths = iter(new.shape[axis] for axis in window_axes)
    sizes = [1 if axis in (*inserted, *batched) else next(lengths) for axis in range(x.ndim)]
    places, fits = _indexed(b, x.shape, indices, sizes, numbers)
    fits = np.broadcast_to(b.constant(True) if given["mode"].name == "CLIP" else fits, new.shape)
    return _written(b, op, x, places.ravel(), fits.ravel(), new.ravel())


def _written(
    b: Builder, op: str | None, x: Addresses, places: Addresses, fits: Addresses, new: Addresses
) -> Addresses:
    """Write `new` into x at the `places` that fit, or there combine old and new by `op`."""
    fixed, kept, result = b.known(places), b.known(fits), x.flatten()
    if fixed is not None and kept is not None and len(np.unique(fixed)) == len(fixed):
        fixed, new = fixed[kept], new[kept]
        result[fixed] = b.apply(op, result[fixed], new) if op and len(new) else new
        return result.reshape(x.shape)
    if x.size * new.size > 2**22:
        raise Unsupported("writing to a large array at places that vary")
    for place, fit, value in zip(*(part[:, None] for part in (places, fits, new)), strict=True):
        hit = b.apply("and", fit, b.apply("eq", place, b.like(place, np.arange(x.size))))
        result = b.apply("select", hit, b.apply(op, result, value) if op else value, result)
    return result.reshape(x.shape)


def _dynamic_slice(b: Builder, x: Addresses, *starts: Addresses, slice_sizes: Any) -> Addresses:
    at = np.indices(slice_sizes)
    return b.lookup(x, _window(b, x.shape, slice_sizes, dict(enumerate(starts)), at)[0])


def _dynamic_update(b: Builder, x: Addresses, new: Addresses, *starts: Addresses) -> Addresses:
    """Each element looks for its place in `new`, and keeps its value if that lies outside."""
    places, inside = b.constant(0, np.int32), b.constant(True)
    for start, at, whole, part in zip(starts, np.indices(x.shape), x.shape, new.shape, strict=True):
        start, _ = _window(b, [whole], [part], {0: start}, [0])
        place, fits = _window(b, [part], [1], {0: b.apply("sub", b.like(start, at), start)}, [0])
        places = b.apply("add", b.apply("mul", places, b.like(places, part)), place)
        inside = b.apply("and", inside, fits)
    return b.apply("select", inside, b.lookup(new, places), x)


INDEXING: dict[str, Rule] = {
    "gather": _gather,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "scatter": functools.partial(_scatter, None),
    **{f"scatter-{op}": functools.partial(_scatter, op) for op in ("add", "mul", "min", "max")},
}
