"""Claims a rank's devices, and moves pytrees to and from the device axis that `jax.pmap` expects.

When the devices of several ranks share gradients, the axis spans all of them. Each rank then
supplies and receives only the parts on its own devices.
"""

import functools
import ipaddress
import os
import socket
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from frnn.hardware.binding import bind, gpus_are_shared
from frnn.hardware.startup import start_jax
from frnn.hardware.world import World
from frnn.primitives.errors import InputError

AXIS = "devices"
_ADDRESS = "JAX_COORDINATOR_ADDRESS"

Devices = Sequence[jax.Device]

# An RNN's matrix products are so small that launching one costs more than computing it, and this
# pass would split each into three. XLA ignores the name of a pass that it does not have.
_GPU_OPTIONS = {"xla_disable_hlo_passes": "splitk-rewriter"}


def spread(
    function: Callable[..., Any], devices: Devices, consumed: tuple[int, ...] = ()
) -> Callable[..., Any]:
    """Compile `function` to map over the device axis, donating the arguments at `consumed`."""
    options = _GPU_OPTIONS if devices[0].platform == "gpu" else None
    sharding = _sharding(devices)
    if len(_local(devices)) == len(devices):
        if options is None or jax.process_count() > 1:
            pmapped = jax.pmap(function, AXIS, devices=devices, donate_argnums=consumed)
            if devices[0].platform != "cpu" or len(devices) == 1:
                return pmapped
            # Several CPU devices can deadlock in a sum while many calls are queued, so none are.
            return functools.wraps(pmapped)(lambda *each: jax.block_until_ready(pmapped(*each)))
        # Only jit takes compiler options. The lambda keeps pmap's `lower` from replacing jit's.
        return jax.jit(
            lambda *arguments: jax.pmap(function, AXIS, devices=devices)(*arguments),
            in_shardings=sharding,
            out_shardings=sharding,
            donate_argnums=consumed,
            compiler_options=options,
        )

    # Across ranks, pmap would copy and rewrap every array in Python at each call.
    def on_one_device(*arguments: Any) -> Any:
        results = function(*jax.tree.map(lambda x: x[0], arguments))
        return jax.tree.map(lambda x: x[None], results)

    mesh, spec = sharding.mesh, PartitionSpec(AXIS)
    mapped = jax.shard_map(on_one_device, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return jax.jit(
        mapped, donate_argnums=consumed, out_shardings=sharding, compiler_options=options
    )


def total(tree: Any, devices: Devices) -> Any:
    """Sum a tree over the devices. Call this inside a function that was passed to `spread`."""
    if devices[0].platform != "cpu" or len(_local(devices)) == len(devices):
        return jax.lax.psum(tree, AXIS)
    flat, unravel = ravel_pytree(tree)  # gloo would make a round trip for each array
    return unravel(jax.lax.psum(flat, AXIS))


def shard(trees: Sequence[Any], devices: Devices) -> Any:
    """Put one tree on each of this rank's devices, as a single tree with a leading device axis."""
    sharding, own = _sharding(devices), _local(devices)

    def join(*leaves: Any) -> jax.Array:
        # Each device gets its own buffer, because a step may donate it. A CPU device may still
        # read NumPy's memory directly, so the leaves must not be changed afterwards.
        parts = [
            jax.device_put(np.asarray(leaf)[None], device, may_alias=False)
            for leaf, device in zip(leaves, own, strict=True)
        ]
        shape = (len(devices), *parts[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, sharding, parts)

    return jax.tree.map(join, *trees)


def replicate(tree: Any, devices: Devices) -> Any:
    return shard([tree] * len(_local(devices)), devices)


def first_replica(tree: Any) -> Any:
    """A NumPy copy of what this rank's first device holds."""
    return jax.tree.map(lambda x: np.array(x.addressable_data(0)).reshape(x.shape[1:]), tree)


def own_parts(tree: Any) -> Any:
    """A NumPy copy of what this rank's devices hold, stacked along the first axis."""

    def collect(x: jax.Array) -> np.ndarray:
        parts = sorted(x.addressable_shards, key=lambda part: part.index[0].start or 0)
        return np.stack([np.reshape(part.data, x.shape[1:]) for part in parts])

    return jax.tree.map(collect, tree)


def cpu_device() -> jax.Device:
    """The CPU, or the first device if JAX_PLATFORMS leaves the CPU out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return jax.local_devices()[0]


def nvidia_architecture(device: jax.Device) -> int:
    """The compute capability without its point: 90 for an H100, and 0 if it is no NVIDIA GPU."""
    capability = str(getattr(device, "compute_capability", "")).replace(".", "")
    return int(capability) if capability.isdecimal() else 0


def _local(devices: Devices) -> list[jax.Device]:
    return [device for device in devices if device.process_index == jax.process_index()]


def _sharding(devices: Devices) -> NamedSharding:
    return NamedSharding(Mesh(np.array(devices), (AXIS,)), PartitionSpec(AXIS))


def claim_devices(
    world: World, wanted: Literal["auto", "cpu", "gpu"] = "auto", sync: str = "average"
) -> list[jax.Device]:
    """Give this rank's devices. Every rank gets equally many. All ranks call this."""
    start_jax(wanted)
    bind(world)
    if sync == "gradient" and world.size > 1:
        if "cpu" not in (wanted, jax.config.values["jax_platforms"]) and gpus_are_shared(world):
            raise InputError(
                "parallel.sync=gradient needs a GPU for each rank, since NCCL refuses ranks that "
                "share one; launch fewer ranks, or use parallel.sync=average"
            )
        _link(world)
    devices = jax.local_devices(backend="cpu" if wanted == "cpu" else None)
    if wanted == "gpu" and devices[0].platform != "gpu":
        raise InputError("a GPU was demanded, but JAX could not start it; `frnn doctor` says why")
    kinds = world.allgather((devices[0].platform, len(devices)))
    if len(platforms := {platform for platform, _ in kinds}) > 1:
        raise InputError(
            f"some ranks have a {' and some a '.join(sorted(platforms)).upper()}; "
            "run `frnn doctor` under the same launcher, or set training.device=cpu"
        )
    return devices[: min(count for _, count in kinds)]


def _link(world: World) -> None:
    """Make the ranks one JAX program. All call this, before any has used a device."""
    if jax.distributed.is_initialized():
        return
    hosts = set(world.allgather(socket.gethostname()))
    address = world.on_root(lambda: os.environ.get(_ADDRESS) or _free_address(len(hosts) == 1))
    # The coordinator is on the cluster, where a site's web proxy cannot reach it.
    exempt = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy")  # noqa: SIM112
    os.environ["no_grpc_proxy"] = ",".join(filter(None, [exempt, address.rpartition(":")[0]]))  # noqa: SIM112
    # Or each rank would wait for the others' share of the tuning, even of what they have cached.
    os.environ["XLA_FLAGS"] = f"--xla_gpu_shard_autotuning=false {os.environ.get('XLA_FLAGS', '')}"
    jax.config.update("jax_check_proxy_envs", False)
    jax.config.update("jax_enable_preemption_service", False)  # it would take over SIGTERM
    try:
        jax.distributed.initialize(
            address,
            world.size,
            world.rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    except RuntimeError as error:
        raise InputError(
            f"parallel.sync=gradient could not link the ranks through {address}: {error}"
        ) from error


def _free_address(one_host: bool) -> str:
    name = socket.gethostname()
    advice = f"set {_ADDRESS} to an ADDRESS:PORT of rank 0 that the other hosts can reach"
    try:
        host = "127.0.0.1" if one_host else socket.gethostbyname(name)
        with socket.create_server((host, 0)) as probe:
            port = probe.getsockname()[1]
    except OSError as error:
        raise InputError(f"rank 0 cannot listen as {name} ({error}); {advice}") from error
    if not one_host and ipaddress.ip_address(host).is_loopback:
        raise InputError(f"rank 0's host name, {name}, resolves to {host}; {advice}")
    return f"{host}:{port}"
