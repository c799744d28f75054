"""What each of two trial ranks runs. It loads no JAX, and so starts quickly."""

import json
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from frnn.hardware.world import World, join_world
from frnn.primitives.errors import InputError
from frnn.tools.doctor.placement import place

MESSAGE_BYTES = 2**21
"""About the float32 weights of the default network, two layers of 200 units."""

_FEWEST, _MOST = 5, 1000


@dataclass(frozen=True)
class Allreduce:
    ranks: int
    latency: float
    """Seconds to sum one number."""
    message_bytes: int
    seconds: float
    """To sum the message."""
    bandwidth: float
    """The message's bytes over its seconds, with no factor for the algorithm's traffic."""


def measure_allreduce(world: World, message_bytes: int = MESSAGE_BYTES) -> Allreduce:
    """Collective, and the same on every rank. Takes about half a second."""
    if world.size < 2:
        raise ValueError("one rank has nobody to sum with")
    latency, seconds = (time_allreduce(world, size) for size in (4, message_bytes))
    return Allreduce(world.size, latency, message_bytes, seconds, message_bytes / seconds)


def time_allreduce(world: World, message_bytes: int, budget: float = 0.2) -> float:
    """Median seconds of a float32 sum, on the slowest rank, over about `budget` seconds."""
    message = np.ones(max(1, message_bytes // 4), np.float32)

    def median(repeats: int) -> float:
        times = []
        for _ in range(repeats):
            start = time.perf_counter()
            world.sum(message)
            times.append(time.perf_counter() - start)
        return max(world.allgather(float(np.median(times))))

    # The first sums open the connections, and give all ranks one number of repeats.
    return median(int(np.clip(budget / median(_FEWEST), _FEWEST, _MOST)))


def main(result: Path) -> None:
    try:
        with join_world() as world:
            if world.size != 2:
                raise InputError("each rank believes that it is alone")
            ranks, allreduce = world.gather(place(world)), measure_allreduce(world)
            if world.is_root:
                result.write_text(json.dumps([ranks, allreduce], default=asdict))
    except InputError as error:
        sys.stderr.write(f"error: {error}\n")
        sys.exit(2)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
