"""Builds the fused kernels and tries each on the device, while the scan can still take over."""

import ctypes
import functools
import logging
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from frnn.models.kernels.build import GET_NVCC, BuildError, Variant, build, find_compilers
from frnn.models.kernels.cells import SUMS, LayerState, LayerWeights
from frnn.models.kernels.fused import SPAN, slices
from frnn.models.kernels.library import TILE, Kernels, forward, reverse

log = logging.getLogger(__name__)

HANDLERS = ("score", "solo", "record", "reverse", "record_two", "reverse_two")
"""An exact library has only the first."""

_registered: set[str] = set()  # XLA keeps a target for the life of the process
_registering = threading.Lock()


def prepare(variant: Variant, device: jax.Device) -> Kernels:
    """Build and try every kernel that the fused backend may call, or raise BuildError.

    A site's nvcc may be too old for the card or too new for the driver, so each gets its turn.
    """
    failures: list[str] = []
    for nvcc in find_compilers():
        try:
            kernels = _tried_on(device, Kernels(variant, build(variant, nvcc), nvcc))
        except BuildError as error:
            failures.append(str(error))
            continue
        if failures:
            log.info("The fused kernel is from %s, because %s", nvcc, failures[0])
        return kernels
    raise BuildError(", and ".join(dict.fromkeys(failures)) or f"nvcc was not found; {GET_NVCC}")


@functools.cache
def _tried_on(device: jax.Device, kernels: Kernels) -> Kernels:
    """Without the kernels for one layer nothing runs. The others only save time."""
    library, variant = _register(kernels), kernels.variant

    def lack(needed: int) -> str | None:
        limit = variant.card.shared_bytes
        words = f"it needs {needed:,} bytes of shared memory, and a block has {limit:,}"
        return words if needed > limit else None

    if obstacle := lack(library.frnn_layer_bytes()):
        raise BuildError(f"the fused kernel cannot hold {variant.width} units here: {obstacle}")
    kernels = replace(kernels, scratch_bytes=library.frnn_scratch_bytes())
    # More tiles than teams bring in the kernels that serve two abreast.
    crowd = 2 * (library.frnn_layer_teams(device.local_hardware_id) // 2 + 1)
    if failure := _failure_of(lambda: [_try_layer(kernels, n) for n in (1, crowd)], device):
        raise BuildError(f"the kernel from {kernels.nvcc} does not run here: {failure}")
    if variant.is_exact:
        return kernels
    if kernels.has_solo:
        obstacle = lack(library.frnn_solo_bytes())
        obstacle = obstacle or _failure_of(lambda: _try_solo(kernels), device)
    teams = library.frnn_wavefront_teams(device.local_hardware_id)
    if teams and (failure := _failure_of(lambda: _try_wavefront(kernels), device)):
        log.info("The layers will run one after another, since together they do not: %s", failure)
        teams = 0
    return replace(kernels, solo_obstacle=obstacle, wavefront_batch=teams * TILE)


def _register(kernels: Kernels) -> ctypes.CDLL:
    library = _load(kernels.library)
    with _registering:
        for handler in HANDLERS[:1] if kernels.variant.is_exact else HANDLERS:
            if (target := kernels.target(handler)) not in _registered:
                capsule = jax.ffi.pycapsule(getattr(library, f"frnn_{handler}"))
                jax.ffi.register_ffi_target(target, capsule, platform="CUDA")
                _registered.add(target)
    return library


def _load(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(f"the kernel does not load ({error}); delete it to rebuild") from error


def _failure_of(trial: Callable[[], Any], device: jax.Device) -> str | None:
    """Run a trial, and give the first line of any error."""
    try:
        with jax.default_device(device):
            jax.block_until_ready(jax.jit(trial)())
    except jax.errors.JaxRuntimeError as error:
        return str(error).splitlines()[0]
    return None


def _zeros(kernels: Kernels, tiles: int) -> tuple[jax.Array, LayerWeights, LayerState, jax.Array]:
    """Give the input's sums, the weights, the state and the resets for one time step."""
    width, batch = kernels.variant.width, tiles * kernels.least_batch
    matrix, state = (
        jnp.zeros(shape, "float32") for shape in [(width, SUMS * width), (batch, width)]
    )
    return (
        jnp.zeros((1, batch, SUMS * width), kernels.variant.dtype),
        LayerWeights(matrix, matrix, matrix[0]),
        LayerState(state, state),
        jnp.zeros((1, batch), jnp.int32),
    )


def _try_layer(kernels: Kernels, tiles: int) -> Any:
    sums, weights, state, clear = _zeros(kernels, tiles)
    scored = forward(kernels, "score", sums, [weights], [state], clear)
    if kernels.variant.is_exact:
        return scored
    ((output, *_, slopes),) = forward(kernels, "record", sums, [weights], [state], clear)
    return scored, reverse(kernels, [output], [state], [weights], [slopes])


def _try_solo(kernels: Kernels) -> Any:
    sums, weights, state, clear = _zeros(kernels, 1)
    results, weights = [], weights._replace(input=weights.input[:1])
    for folded, inputs in (False, sums), (True, sums[..., :SPAN]):
        sliced = weights._replace(hidden=slices(weights, folded).astype(sums.dtype))
        results.append(forward(kernels, "solo", inputs, [sliced], [state], clear))
    return results


def _try_wavefront(kernels: Kernels) -> Any:
    sums, weights, state, clear = _zeros(kernels, 1)
    mask = sums[..., : kernels.variant.width]
    both, states = [weights] * 2, [state] * 2
    _, (output, *_, slopes) = forward(kernels, "record_two", sums, both, states, clear, mask)
    return reverse(kernels, [mask, output], states, both, [slopes] * 2)
