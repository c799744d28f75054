"""One rank of a timed training: `python -m frnn.tools.bench.scaling.rank CONF TARGET`."""

import json
import socket
import sys
from pathlib import Path

from frnn.config import load_config
from frnn.hardware.binding import gpus_are_shared, own_gpus
from frnn.hardware.startup import settle_platform
from frnn.hardware.world import World, join_world
from frnn.models.lookup import approve_import
from frnn.primitives.errors import InputError
from frnn.primitives.files import write_text
from frnn.tools.bench.scaling.launch import pin, share_of_core
from frnn.train.stopping import History

FEWEST_EPOCHS = 6
"""The first is not timed, and the rest give a median."""
CONDITIONS = "conditions.json"


def train_timed(path: Path, target: float, world: World) -> None:
    """Train to the target area. The run's folder keeps the times and their conditions."""
    config = load_config(path)
    approve_import(config.model.type, path)
    settle_platform(config.training.device)
    if not own_gpus(world):
        pin(world)
    elif gpus_are_shared(world):
        raise InputError("ranks would share a GPU, which says nothing of scaling; launch fewer")

    from frnn.train.job import try_config
    from frnn.train.parallel.ranks import claim_devices  # only now, so that JAX sees the one core

    devices = claim_devices(world, config.training.device, config.parallel.sync)
    if len(devices) > 1:
        raise InputError(
            f"each rank has {len(devices)} devices and should have one; "
            "add --gpus-per-task=1 or its like to the launcher"
        )
    shares = [share_of_core(world)]

    def is_enough(history: History) -> bool:
        reached = any(row["validation_auc"] >= target for row in history)
        return reached and len(history) >= FEWEST_EPOCHS

    try_config(config, world, is_enough)
    shares.append(share_of_core(world))
    conditions = {
        "ranks": world.size,
        "hosts": len(set(world.allgather(socket.gethostname()))),
        "device": devices[0].device_kind,
        "share_of_core": min(shares),
    }
    if world.is_root:
        write_text(config.out / CONDITIONS, json.dumps(conditions))


if __name__ == "__main__":
    try:
        with join_world() as joined:
            train_timed(Path(sys.argv[1]), float(sys.argv[2]), joined)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
