"""Claims a rank's devices, and moves pytrees to and from the device axis that `jax.pmap` expects.

When the devices of several ranks share gradients, the axis spans all of them. Each rank then
supplies and receives only the parts on its own devices.

The axis counts workers. Under `parallel.shards` each of those is a `ShardedWorker` of several
devices, which all hold the worker's arrays whole, but for those that are marked `split`.
"""

import functools
import ipaddress
import os
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, Literal

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from frnn.hardware.binding import bind, gpus_are_shared
from frnn.hardware.shards import (
    SHARD_AXIS,
    Worker,
    as_workers,
    devices_of,
    divisors,
    shards_of,
    split_axes,
)
from frnn.hardware.startup import start_jax
from frnn.hardware.world import World
from frnn.primitives.errors import InputError
from frnn.primitives.formatting import counted

AXIS = "devices"
_ADDRESS = "JAX_COORDINATOR_ADDRESS"

Devices = Sequence[Worker]

_GPU_OPTIONS = {
    # An RNN's matrix products are so small that launching one costs more than computing it, and
    # this pass would split each into three. XLA ignores the name of a pass that it does not have.
    "xla_disable_hlo_passes": "splitk-rewriter",
    # XLA would spend seconds timing Triton's kernels for each product, and they seldom beat cuBLAS.
    "xla_gpu_enable_triton_gemm": False,
}

# Shards wait for each other within a program, so all must be given programs in the same order.
_LAUNCH = threading.Lock()


def spread(
    function: Callable[..., Any],
    devices: Devices,
    consumed: tuple[int, ...] = (),
    split: Any = False,
) -> Callable[..., Any]:
    """Compile `function` to map over the device axis, donating the arguments at `consumed`.

    `split` says which results are split over shards: a bool for all, or a tuple of one for each.
    """
    options = _GPU_OPTIONS if devices[0].platform == "gpu" else None
    if shards_of(devices[0]) > 1:
        return _spread_over_shards(
            function, devices, split, donate_argnums=consumed, compiler_options=options
        )
    sharding = sharding_over(devices)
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


def _spread_over_shards(
    function: Callable[..., Any], devices: Devices, split: Any, **options: Any
) -> Callable[..., Any]:
    """Map over the workers, and leave it to XLA to partition each one's work among its devices."""

    def place(is_split: bool, tree: Any) -> Any:
        shardings = jax.tree.map(lambda x: sharding_over(devices, x.shape[1:], is_split), tree)
        return jax.lax.with_sharding_constraint(tree, shardings)

    def mapped(*arguments: Any) -> Any:
        with jax.sharding.use_abstract_mesh(sharding_over(devices).mesh.abstract_mesh):
            results = jax.vmap(function, axis_name=AXIS, spmd_axis_name=AXIS)(*arguments)
        return jax.tree.map(place, split, results)

    compiled = jax.jit(mapped, **options)

    @functools.wraps(compiled)
    def in_turn(*arguments: Any) -> Any:
        with _LAUNCH:
            results = compiled(*arguments)
            return jax.block_until_ready(results) if devices[0].platform == "cpu" else results

    return in_turn


def compile_ahead(function: Any, *arguments: Any) -> jax.stages.Compiled:
    """Compile what `spread` gave, as a call would. Arrays may be given by their shapes alone."""
    return function.lower(*arguments).compile()


def total(tree: Any, devices: Devices) -> Any:
    """Sum a tree over the workers. Call this inside a function that was passed to `spread`."""
    by_gloo = devices[0].platform == "cpu" and len(_local(devices)) < len(devices)
    if not by_gloo or shards_of(devices[0]) > 1:  # one vector could not stay split
        return jax.lax.psum(tree, AXIS)
    flat, unravel = ravel_pytree(tree)  # gloo would make a round trip for each array
    return unravel(jax.lax.psum(flat, AXIS))


def distribute(trees: Sequence[Any], devices: Devices, split: bool = False) -> Any:
    """Put one tree on each of this rank's workers, as a single tree with a leading device axis.

    Each device of a sharded worker gets all of its tree, or with `split` its part of each array.
    """
    own = _local(devices)

    def join(*leaves: Any) -> jax.Array:
        shape = (len(devices), *np.shape(leaves[0]))
        sharding = sharding_over(devices, shape[1:], split)
        places = sharding.devices_indices_map(shape)
        # Each device gets its own buffer, because a step may donate it. A CPU device may still
        # read NumPy's memory directly, so the leaves must not be changed afterwards.
        parts = [
            jax.device_put(np.asarray(leaf)[None, *places[device][1:]], device, may_alias=False)
            for leaf, worker in zip(leaves, own, strict=True)
            for device in devices_of(worker)
        ]
        return jax.make_array_from_single_device_arrays(shape, sharding, parts)

    return jax.tree.map(join, *trees)


def replicate(tree: Any, devices: Devices, split: bool = False) -> Any:
    return distribute([tree] * len(_local(devices)), devices, split)


def first_replica(tree: Any) -> Any:
    """A NumPy copy of what this rank's first worker holds."""
    return jax.tree.map(lambda x: next(_by_worker(x)), tree)


def own_parts(tree: Any) -> Any:
    """A NumPy copy of what this rank's workers hold, stacked along the first axis."""
    return jax.tree.map(lambda x: np.stack(list(_by_worker(x))), tree)


def _by_worker(x: jax.Array) -> Iterator[np.ndarray]:
    """Yield each worker's array in turn. Its parts are joined on the host, which has the room."""

    def worker(part: jax.Shard) -> int:
        return part.index[0].start or 0

    for _, parts in groupby(sorted(x.addressable_shards, key=worker), worker):
        whole = np.empty((1, *x.shape[1:]), x.dtype)
        for part in parts:
            whole[:, *part.index[1:]] = part.data
        yield whole.reshape(x.shape[1:])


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


def _local(devices: Devices) -> list[Worker]:
    return [device for device in devices if device.process_index == jax.process_index()]


def sharding_over(
    devices: Devices, shape: Sequence[int] = (), split: bool = False
) -> NamedSharding:
    """Give the sharding of an array that has this shape on each worker."""
    if (shards := shards_of(devices[0])) == 1:
        return NamedSharding(Mesh(np.array(devices), (AXIS,)), PartitionSpec(AXIS))
    mesh = Mesh(np.array(devices_of(*devices)).reshape(-1, shards), (AXIS, SHARD_AXIS))
    # The first axis of a weight counts the ensemble's members.
    within = [None, *split_axes(shape[1:], shards)] if split and shape else []
    return NamedSharding(mesh, PartitionSpec(AXIS, *within))


def claim_devices(
    world: World,
    wanted: Literal["auto", "cpu", "gpu"] = "auto",
    sync: str = "average",
    shards: int = 1,
) -> list[Worker]:
    """Give this rank's workers, of `shards` devices each. All ranks call this, and get as many."""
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
    count = min(count for _, count in kinds)
    if count % shards:
        fitting = " or ".join(map(str, divisors(count)))
        raise InputError(
            f"parallel.shards={shards} must divide the number of a rank's devices, and a rank has "
            f"{counted(count, devices[0].platform.upper() + ' device')}; set it to {fitting}, or "
            "give each rank more devices"
        )
    return as_workers(devices[:count], shards)


def _link(world: World) -> None:
    """Make the ranks one JAX program. All call this, before any has used a device."""
    if jax.distributed.is_initialized():
        return
    hosts = set(world.allgather(socket.gethostname()))
    link(world.on_root(lambda: coordinator_address(hosts)), world.size, world.rank)


def coordinator_address(hosts: set[str]) -> str:
    """Choose, on rank 0, where the ranks of these hosts are to meet."""
    return os.environ.get(_ADDRESS) or _free_address(len(hosts) == 1)


def link(address: str, size: int, rank: int) -> None:
    """Join this process to the JAX program of `size` ranks that meet at the address."""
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
            size,
            rank,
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
