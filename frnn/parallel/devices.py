"""Moving pytrees to and from the leading device axis that `jax.pmap` expects."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

AXIS = "devices"


def shard(trees: Sequence[Any], devices: Sequence[jax.Device]) -> Any:
    """Put one tree on each device, as a single tree of arrays with a leading device axis."""
    sharding = NamedSharding(Mesh(np.array(devices), (AXIS,)), PartitionSpec(AXIS))

    def join(*leaves: Any) -> jax.Array:
        # Copied, since a step may consume its arguments and the CPU would share their memory.
        parts = [
            jax.device_put(np.asarray(leaf)[None], device, may_alias=False)
            for leaf, device in zip(leaves, devices, strict=True)
        ]
        shape = (len(parts), *parts[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, sharding, parts)

    return jax.tree.map(join, *trees)


def replicate(tree: Any, devices: Sequence[jax.Device]) -> Any:
    return shard([tree] * len(devices), devices)


def first_replica(tree: Any) -> Any:
    """A NumPy copy of what the first device holds."""
    return jax.tree.map(lambda x: np.array(x.addressable_data(0)).reshape(x.shape[1:]), tree)
