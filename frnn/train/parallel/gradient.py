"""Summing gradients on the devices, by NCCL between GPUs and by gloo between CPUs."""

import ipaddress
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax

from frnn.hardware.devices import replicate, spread, total
from frnn.hardware.world import World
from frnn.primitives.errors import InputError
from frnn.train.parallel.sync import Status, Sync, SyncSpec

_ADDRESS = "JAX_COORDINATOR_ADDRESS"
_TRIALS = 5


class Gradient(Sync):
    """The step itself sums gradients over the group, which here is every rank's devices."""

    shares_gradients = True

    def __init__(self, spec: SyncSpec, weights: Any) -> None:
        super().__init__(spec, weights)
        by_id = {device.id: device for device in jax.devices()}
        everyone = spec.world.allgather([device.id for device in spec.devices])
        self.group = [by_id[number] for own in everyone for number in own]
        self._seconds_a_sum = self._time_a_sum(weights)

    def after_update(self, weights: Any, done: float, pause: bool) -> tuple[Any, float, Status]:
        self.spec.clock.move(self._seconds_a_sum, "compute", "synchronisation")
        return super().after_update(weights, done, pause)

    def _time_a_sum(self, weights: Any) -> float:
        """Time the sum on its own, since inside the step it cannot be told from computing."""
        add_up = spread(lambda tree: total(tree, self.group), self.group)
        weights, seconds = replicate(weights, self.group), []
        with _without_standard_output():  # on which gloo announces its connections
            jax.block_until_ready(add_up(weights))
        for _ in range(_TRIALS):
            began = time.perf_counter()
            jax.block_until_ready(add_up(weights))
            seconds.append(time.perf_counter() - began)
        return min(seconds)


def link(world: World) -> None:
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


@contextmanager
def _without_standard_output() -> Iterator[None]:
    sys.stdout.flush()
    kept = os.dup(1)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
