"""What fits in memory. Shots that do not go to disk, and a network that does not is refused."""

import math
import os
import socket
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from frnn.config import Config
from frnn.hardware.binding import gpus_are_shared, memory_limits, physical_memory
from frnn.hardware.devices import Devices
from frnn.hardware.shards import bytes_on_a_device, device_bytes, devices_of, shards_of
from frnn.hardware.world import World
from frnn.models.kernels.cells import CELLS
from frnn.models.model import NetworkModel
from frnn.models.settings import NETWORKS, ModelSettings
from frnn.predictor import scoring
from frnn.primitives.errors import InputError
from frnn.train.samplers.random import STATE_BYTES, state_bytes
from frnn.train.setup import JobSpec
from frnn.train.step import DTYPES, resolve_precision

_BYTES_BESIDE_INPUTS = 9  # of a packed time step: its lead, its shot and whether it is the first
_MOST_STEPS_AT_ONCE = 2**22  # some tenths of a second of training: ample to prepare the next
_TRANSFERS_HELD = 8  # one is in use, two are being read, and each of those has copies on its way
_SCORER_PADDING = 2  # a scorer's batch rows may be half empty
_MOST_GPUS_ON_A_HOST = 8  # in the usual servers


class MemoryBudget(NamedTuple):
    scratch: Path | None = None
    """The folder for the shots, if they do not fit in memory."""
    steps_at_once: int = _MOST_STEPS_AT_ONCE
    """How many time steps a device is sent in one transfer."""


def memory_budget(job: JobSpec, dtype: DTypeLike, world: World, devices: Devices) -> MemoryBudget:
    """Decide where shots are kept during training. All ranks call this, and get the same answer."""
    size, allowed = _step_bytes(job, dtype), _bytes_for_shots(job, world, devices)
    if size * _steps_in_training(job) <= allowed * world.size:
        return MemoryBudget()
    at_once = int(allowed / (_TRANSFERS_HELD * size * len(devices)))
    return MemoryBudget(_scratch(job), min(at_once, _MOST_STEPS_AT_ONCE))


def scratch_for_scoring(job: JobSpec, world: World, devices: Devices) -> Path | None:
    """Decide the same for the final scores, during which two groups of shots are held."""
    largest = max(sum(shot.steps for shot in shots) for shots in job.splits.values())
    in_a_group = scoring.VALUES_AT_ONCE / sum(job.spec.normaliser.channels)
    steps = _SCORER_PADDING * min(largest / world.size, 2 * in_a_group)
    fits = steps * _step_bytes(job, np.float32) <= _bytes_for_shots(job, world, devices)
    return None if fits else _scratch(job)


def steps_beside_training(job: JobSpec, world: World, devices: Devices) -> float:
    """Count the time steps that each rank may pack for the final scores while it still trains."""
    dtype = DTYPES[resolve_precision(job.config.training.precision, devices[0])]
    taken = _step_bytes(job, dtype) * _steps_in_training(job) / world.size
    free = _bytes_for_shots(job, world, devices) - taken
    return free / (_SCORER_PADDING * _step_bytes(job, np.float32))


def ranks_on_this_host(world: World) -> int:
    """All ranks call this."""
    return world.allgather(socket.gethostname()).count(socket.gethostname())


def _steps_in_training(job: JobSpec) -> int:
    """Count the time steps that all ranks hold for updates and for validation, with padding."""
    steps = {name: sum(shot.steps for shot in shots) for name, shots in job.splits.items()}
    scored = steps.get("validation", steps["train"])  # Cross-fitting validates on training shots.
    scored += steps["train"] if job.config.training.hard_shots > 1 else 0
    return steps["train"] + _SCORER_PADDING * scored


def _step_bytes(job: JobSpec, dtype: DTypeLike) -> int:
    return job.spec.normaliser.features * np.dtype(dtype).itemsize + _BYTES_BESIDE_INPUTS


def _scratch(job: JobSpec) -> Path:
    return Path(os.environ.get("TMPDIR") or job.config.out)


def _bytes_for_shots(job: JobSpec, world: World, devices: Devices) -> float:
    """Shots pass through the host, for a moment twice, and share a device with the network."""
    if given := job.config.training.memory_gb:
        return 1e9 * given
    neighbours = ranks_on_this_host(world)
    on_host = min([physical_memory(), *memory_limits()]) / neighbours
    if devices[0].platform == "cpu":
        on_host /= shards_of(devices[0])  # since each shard has a copy of its worker's shots
    on_devices = len(devices) * device_bytes(devices[0])
    sharers = neighbours if gpus_are_shared(world) else 1
    return min(world.allgather(min(on_host / 3, on_devices / sharers / 2)))


def training_bytes(
    config: Config, model: NetworkModel, batch: int, shards: int = 1
) -> dict[str, int]:
    """Give the least that each device must hold during an update, in bytes, by what it is for.

    It is worked out from shapes alone, and counts only the activations that are sure to be kept:
    four values for an LSTM's or GRU's unit and one for any other, in one layer if it is a user's.
    The random sampler's stored states are counted at their cap. Shards divide the weights, their
    gradients and their moments, and each holds all of the rest.
    """
    settings, recurrent = config.model, batch * state_bytes(model)
    weights = bytes_on_a_device(model.weight_shapes, shards)
    layers = settings.layers if settings.type in NETWORKS else 1
    units = settings.ensemble * settings.width * layers
    unit_bytes = np.dtype(model.backend.dtype).itemsize * (4 if settings.type in CELLS else 1)
    needs = {
        "weights": weights,
        "gradients": weights,
        "optimiser moments": weights * (2 if config.optimiser.type == "adam" else 1),
        "activations": units * unit_bytes * batch * config.training.length + recurrent,
    }
    if config.training.sampler == "random":
        needs["stored states"] = max(STATE_BYTES, recurrent)
    return needs


def require_memory(
    config: Config, model: NetworkModel, batch: int, devices: Devices, neighbours: int
) -> None:
    """Refuse a network that cannot fit, or be split as asked, before anything is allocated for it.

    `neighbours` is the number of ranks that share this host's memory.
    """
    shards, count = shards_of(devices[0]), len(devices_of(*devices))
    if config.model.width % shards:
        raise InputError(
            f"parallel.shards={shards} must divide model.width, which is {config.model.width:,}; "
            f"the next width that it divides is {shards * math.ceil(config.model.width / shards)}"
        )
    needs = training_bytes(config, model, batch, shards)
    whole = training_bytes(config, model, batch)
    on_host = {"best weights": whole["weights"]}
    if devices[0].platform == "cpu":
        on_host = {name: size * count for name, size in needs.items()} | on_host
    else:
        if sum(needs.values()) > (available := device_bytes(devices[0])):
            advice = _shards_that_fit(config, model, batch, available, count)
            place = f"{'each' if shards > 1 else 'the'} {devices[0].device_kind}"
            raise _too_large(config.model, needs, available, place, advice)
        on_host["optimiser moments for checkpoints"] = whole["optimiser moments"]
    available = min([physical_memory() / neighbours, *memory_limits()])
    if sum(on_host.values()) > available:
        place = "this host" if neighbours == 1 else "each rank on this host"
        raise _too_large(config.model, on_host, available, place)


def _shards_that_fit(
    config: Config, model: NetworkModel, batch: int, available: float, devices: int
) -> str:
    """Suggest the fewest shards that pass, and if possible that this rank's devices allow."""
    enough = [
        shards
        for shards in range(2, max(devices, _MOST_GPUS_ON_A_HOST) + 1)
        if config.model.width % shards == 0
        and sum(training_bytes(config, model, batch, shards).values()) <= available
    ]
    if here := [shards for shards in enough if devices % shards == 0]:
        return f"split it with parallel.shards={here[0]} or more, or "
    if enough:
        return f"give each rank {enough[0]} or more devices and split it with parallel.shards, or "
    return ""


def _too_large(
    model: ModelSettings, needs: dict[str, int], available: float, place: str, advice: str = ""
) -> InputError:
    parts = ", ".join(f"{name} {size / 1e9:,.1f}" for name, size in needs.items())
    keys = "model.width, model.layers" + (", model.ensemble" if model.ensemble > 1 else "")
    return InputError(
        f"model: training this {model.layers} x {model.width:,} {model.type} needs at least "
        f"{sum(needs.values()) / 1e9:,.1f} GB of memory ({parts}), and {place} has "
        f"{available / 1e9:,.1f} GB; {advice}lower {keys}, training.batch or training.length"
    )
