"""The state of training between epochs. docs/formats.md gives the file's layout."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from frnn.models.blueprint import Weights
from frnn.primitives.errors import InputError
from frnn.primitives.hdf5 import Format, read_arrays, write_arrays

log = logging.getLogger(__name__)

CHECKPOINT = Format("frnn checkpoint", version=1)

_KEPT = 2


@dataclass(frozen=True)
class Checkpoint:
    """Shuffling and dropout follow from the seed and the epoch, so there is no random state."""

    history: list[dict[str, float]]
    weights: Weights
    best_weights: Weights
    optimisers: list[dict[str, np.ndarray]]
    """Each rank's moments and loss scale, by name."""

    def save(self, folder: Path) -> None:
        path = folder / f"epoch-{len(self.history):06d}.h5"
        with CHECKPOINT.create(path) as file:
            file["history"] = json.dumps(self.history)
            write_arrays(file.create_group("weights"), self.weights)
            write_arrays(file.create_group("best_weights"), self.best_weights)
            for rank, optimiser in enumerate(self.optimisers):
                write_arrays(file.create_group(f"optimisers/{rank}"), optimiser)
        for old in _newest_first(folder)[_KEPT:]:
            old.unlink()


def latest_checkpoint(folder: Path) -> Checkpoint | None:
    """The newest that reads whole. A damaged one is set aside, not deleted."""
    for path in _newest_first(folder):
        if CHECKPOINT.describes(path):
            CHECKPOINT.open(path).close()  # one from a later release is refused, not passed over
        try:
            return _load(path)
        except InputError as error:
            log.warning("%s; going back to the checkpoint before it", error)
            path.rename(path.with_suffix(".damaged"))
    return None


def by_name(tree: Any) -> dict[str, np.ndarray]:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def from_names(arrays: dict[str, np.ndarray], like: Any) -> Any:
    return jax.tree.map_with_path(lambda path, _: arrays[_name(path)], like)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("epoch-*.h5"), reverse=True)


def _load(path: Path) -> Checkpoint:
    with CHECKPOINT.read(path) as file:
        ranks = file["optimisers"]
        return Checkpoint(
            history=json.loads(file["history"][()]),
            weights=read_arrays(file["weights"]),
            best_weights=read_arrays(file["best_weights"]),
            optimisers=[read_arrays(ranks[str(rank)]) for rank in range(len(ranks))],
        )
