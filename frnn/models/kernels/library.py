"""A compiled library of the fused kernels, and its calls as cuda/layer.cu takes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp

from frnn.models.kernels.build import Variant
from frnn.models.kernels.cells import SUMS, LayerState, LayerWeights

TILE = 8
"""The kernels take sequences and units in multiples of this."""
SOLO_WIDEST = 200

_SLOPES = 6  # float16 derivatives that the forward kernel keeps of each unit and step
_COUNT_BYTES = 128  # for each tile, in which the leading layer of a wavefront counts its steps
_WIDE = 512  # as kIsWide in cuda/layout.cuh


@dataclass(frozen=True)
class Kernels:
    """A library that XLA can call. Those of several compilers may be registered side by side."""

    variant: Variant
    library: Path
    nvcc: str
    scratch_bytes: int = 0
    """The global memory, for each tile, through which a team outside a cluster exchanges."""
    solo_obstacle: str | None = None
    """Why this card cannot run cuda/solo.cuh, so that teams score large batches too."""
    wavefront_batch: int = 0
    """The most sequences for which the card holds two layers at once."""

    def target(self, handler: str) -> str:
        return f"frnn_{handler}_{self.library.stem.replace('-', '_')}"

    @property
    def least_batch(self) -> int:
        """Batches are multiples of this. A wide layer serves two tiles at a time."""
        is_wide = self.variant.width * (2 if self.variant.is_exact else 1) > _WIDE
        return 2 * TILE if is_wide else TILE

    @property
    def has_solo(self) -> bool:
        fits = self.variant.width <= SOLO_WIDEST and not self.variant.is_exact
        return fits and not self.solo_obstacle


def forward(
    kernels: Kernels,
    handler: str,
    inputs: jax.Array,
    weights: Sequence[LayerWeights],
    states: Sequence[LayerState],
    clear: jax.Array,
    mask: jax.Array | None = None,
) -> list[list[jax.Array]]:
    """Call a kernel on one layer, or two with a `mask`. Results are as in cuda/forward.cuh."""
    width = kernels.variant.width
    output = jax.ShapeDtypeStruct((*clear.shape, width), kernels.variant.dtype)
    results = [output, *[jax.ShapeDtypeStruct(output.shape[1:], jnp.float32)] * 2]
    if handler.startswith("record"):
        results += [output, jax.ShapeDtypeStruct((*clear.shape, width * _SLOPES), jnp.float16)]
    arguments = [inputs]
    for own, state in zip(weights, states, strict=True):
        arguments += [clear, own.hidden, own.bias, *state]
    if mask is not None:
        arguments += [mask, weights[1].input]
    return _call(kernels, handler, arguments, [results] * len(weights))


def reverse(
    kernels: Kernels,
    outputs: Sequence[jax.Array],
    lasts: Sequence[LayerState],
    weights: Sequence[LayerWeights],
    slopes: Sequence[jax.Array],
) -> list[list[jax.Array]]:
    """Call the kernel for one layer or two. Results are as in cuda/backward.cuh.

    Of two, the lower layer has its mask in `outputs`, where the others have their gradient.
    """
    (steps, batch, width), dtype = outputs[0].shape, outputs[0].dtype
    results = [
        jax.ShapeDtypeStruct((steps, batch, width * SUMS), dtype),
        jax.ShapeDtypeStruct((batch // TILE, SUMS * width), jnp.float32),
        *[jax.ShapeDtypeStruct((batch, width), jnp.float32)] * 2,
    ]
    arguments = []
    for output, last, own, kept in zip(outputs, lasts, weights, slopes, strict=True):
        arguments += [output, *last, own.hidden, kept]
    if len(weights) == 1:
        return _call(kernels, "reverse", arguments, [results])
    between = jax.ShapeDtypeStruct((steps, batch, width), dtype)
    wanted = [results, results, [between]]
    return _call(kernels, "reverse_two", [*arguments, weights[1].input], wanted)[:2]


def _call(
    kernels: Kernels,
    handler: str,
    arguments: Sequence[jax.Array],
    results: Sequence[Sequence[jax.ShapeDtypeStruct]],
) -> list[list[jax.Array]]:
    """Add the scratch memory as a last result, and group the others as they were asked for."""
    assert all(array.dtype.itemsize <= 4 for array in arguments), "the kernels check no types"
    wanted = [result for group in results for result in group]
    scratch = _COUNT_BYTES if handler.endswith("_two") else kernels.scratch_bytes
    if scratch and handler != "solo":
        wanted.append(jax.ShapeDtypeStruct((wanted[0].shape[1] // TILE, scratch), jnp.uint8))
    call = jax.ffi.ffi_call(kernels.target(handler), wanted, vmap_method="broadcast_all")
    found = iter(call(*arguments))
    return [[next(found) for _ in group] for group in results]
