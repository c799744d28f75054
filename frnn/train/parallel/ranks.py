"""Choosing a rank's devices, and its way of synchronising with the other ranks."""

from typing import Any, Literal

import jax

from frnn.hardware.binding import bind, gpus_are_shared
from frnn.hardware.startup import start_jax
from frnn.hardware.world import World
from frnn.primitives.errors import InputError
from frnn.train.parallel.asynchronous import Asynchronous
from frnn.train.parallel.average import Average
from frnn.train.parallel.gradient import Gradient, link
from frnn.train.parallel.sync import Sync, SyncSpec

_SYNCS = {"average": Average, "gradient": Gradient, "async": Asynchronous}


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
        link(world)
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


def make_sync(spec: SyncSpec, weights: Any) -> Sync:
    return (_SYNCS[spec.settings.sync] if spec.world.size > 1 else Sync)(spec, weights)
