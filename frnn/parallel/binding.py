"""Sharing a host's GPUs and cores among its ranks, before JAX claims them all."""

import os
import socket
import subprocess

import jax

from frnn.parallel.world import World


def claim_devices(world: World) -> list[jax.Device]:
    """This rank's devices; every rank gets equally many."""
    if world.size > 1:
        _bind(world)
    devices = jax.local_devices()
    return devices[: min(world.allgather(len(devices)))]


def share_of_gpus(gpus: int, place: int, ranks: int) -> list[int]:
    """The GPUs of the rank at `place` among `ranks`: its own where there are enough."""
    each = gpus // ranks
    return list(range(place * each, (place + 1) * each)) if each else [place % gpus]


def _bind(world: World) -> None:
    """Ranks that a scheduler has already set apart see different GPUs or cores, and keep them."""
    gpus = _visible_gpus()
    place, ranks = _among_equals(world, gpus)
    if gpus and ranks > 1:
        mine = share_of_gpus(len(gpus), place, ranks)
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, mine)))
        if ranks > len(gpus):
            os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    affinity = getattr(os, "sched_getaffinity", lambda _: range(os.cpu_count() or 1))
    cores = sorted(affinity(0))
    _, ranks = _among_equals(world, cores)
    os.environ.setdefault("PJRT_NPROC", str(max(1, len(cores) // ranks)))


def _among_equals(world: World, resources: object) -> tuple[int, int]:
    """This rank's place among, and the number of, the ranks of its host that see the same."""
    everyone = world.allgather((socket.gethostname(), resources))
    mine = everyone[world.rank]
    return everyone[: world.rank].count(mine), everyone.count(mine)


def _visible_gpus() -> list[str]:
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in chosen.split(",") if gpu.strip() not in ("", "-1")]
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return []
    return listing.stdout.split()
