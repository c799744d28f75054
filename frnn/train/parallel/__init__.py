"""Ways to keep MPI ranks in step during training, one file each."""

from typing import Any

from frnn.train.parallel.asynchronous import Asynchronous
from frnn.train.parallel.average import Average
from frnn.train.parallel.gradient import Gradient
from frnn.train.parallel.sync import Sync, SyncSpec

_SYNCS = {"average": Average, "gradient": Gradient, "async": Asynchronous}


def make_sync(spec: SyncSpec, weights: Any) -> Sync:
    return (_SYNCS[spec.settings.sync] if spec.world.size > 1 else Sync)(spec, weights)
