"""Moving pytrees to and from the leading device axis that `jax.pmap` expects.

Where devices of several ranks share gradients, the axis spans them all, and a rank gives and gets
only the parts on its own.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec

AXIS = "devices"

Devices = Sequence[jax.Device]

# A time loop's products are so small that each costs one launch, and XLA would split each into
# three. It ignores the name of a pass that it lacks.
_GPU_OPTIONS = {"xla_disable_hlo_passes": "splitk-rewriter"}


def spread(
    function: Callable[..., Any], devices: Devices, consumed: tuple[int, ...] = ()
) -> Callable[..., Any]:
    """Map a function over the device axis. The arguments at `consumed` are given up to it."""
    options, sharding = _GPU_OPTIONS if devices[0].platform == "gpu" else None, _sharding(devices)
    if len(_own(devices)) == len(devices):
        if options is None or jax.process_count() > 1:
            return jax.pmap(function, AXIS, devices=devices, donate_argnums=consumed)
        # pmap takes no options. Given to jit directly, its `lower` would replace jit's own.
        return jax.jit(
            lambda *arguments: jax.pmap(function, AXIS, devices=devices)(*arguments),
            in_shardings=sharding,
            out_shardings=sharding,
            donate_argnums=consumed,
            compiler_options=options,
        )

    # Across ranks, pmap would copy and rewrap every array in Python at each call.
    def on_one(*arguments: Any) -> Any:
        results = function(*jax.tree.map(lambda x: x[0], arguments))
        return jax.tree.map(lambda x: x[None], results)

    mesh, spec = sharding.mesh, PartitionSpec(AXIS)
    mapped = jax.shard_map(on_one, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return jax.jit(
        mapped, donate_argnums=consumed, out_shardings=sharding, compiler_options=options
    )


def total(tree: Any, devices: Devices) -> Any:
    """In a function that is spread over the devices: the sum of their trees."""
    if devices[0].platform != "cpu" or len(_own(devices)) == len(devices):
        return jax.lax.psum(tree, AXIS)
    flat, unravel = ravel_pytree(tree)  # gloo would make a round trip for each array
    return unravel(jax.lax.psum(flat, AXIS))


def shard(trees: Sequence[Any], devices: Devices) -> Any:
    """Put one tree on each of this rank's devices, as a single tree with a leading device axis."""
    sharding, own = _sharding(devices), _own(devices)

    def join(*leaves: Any) -> jax.Array:
        # Never the same buffer twice, since a step may consume it. A CPU may still read NumPy's
        # own memory, so the leaves must not be changed afterwards.
        parts = [
            jax.device_put(np.asarray(leaf)[None], device, may_alias=False)
            for leaf, device in zip(leaves, own, strict=True)
        ]
        shape = (len(devices), *parts[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, sharding, parts)

    return jax.tree.map(join, *trees)


def replicate(tree: Any, devices: Devices) -> Any:
    return shard([tree] * len(_own(devices)), devices)


def first_replica(tree: Any) -> Any:
    """A NumPy copy of what this rank's first device holds."""
    return jax.tree.map(lambda x: np.array(x.addressable_data(0)).reshape(x.shape[1:]), tree)


def own_parts(tree: Any) -> Any:
    """A NumPy copy of what this rank's devices hold, along the first axis."""

    def collect(x: jax.Array) -> np.ndarray:
        parts = sorted(x.addressable_shards, key=lambda part: part.index[0].start or 0)
        return np.stack([np.reshape(part.data, x.shape[1:]) for part in parts])

    return jax.tree.map(collect, tree)


def _own(devices: Devices) -> list[jax.Device]:
    return [device for device in devices if device.process_index == jax.process_index()]


def _sharding(devices: Devices) -> NamedSharding:
    return NamedSharding(Mesh(np.array(devices), (AXIS,)), PartitionSpec(AXIS))
