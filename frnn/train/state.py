"""The state of training between two steps. docs/formats.md gives the file's layout."""

import hashlib
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import h5py
import jax
import numpy as np

from frnn.hardware.world import World
from frnn.models.model import Weights
from frnn.predictor.folder import RunFolder
from frnn.primitives.errors import InputError
from frnn.primitives.hdf5 import Format, read_arrays, write_arrays

log = logging.getLogger(__name__)


CHECKPOINT = Format("frnn checkpoint", version=2)

_KEPT = 2

Arrays = dict[str, np.ndarray]
Rows = list[dict[str, float]]


@dataclass(frozen=True)
class Checkpoint:
    """Shuffling and dropout follow from the seed and the position: that is the random state."""

    history: Rows
    """Of the finished epochs."""
    weights: Weights
    """That all ranks last had in common."""
    best_weights: Weights
    optimisers: list[Arrays]
    """Each rank's moments and loss scale; just one where ranks share them."""
    positions: list[Arrays] = field(default_factory=list)
    """Each rank's place in its shots, its lanes' state, and how its weights differ."""
    layout: list[int] = field(default_factory=list)
    """Ranks, devices each, lanes each and steps an epoch: positions hold for these alone."""
    step: int = 0
    """Of the epoch under way."""
    peaks: Arrays = field(default_factory=dict)
    """By which that epoch weighs hard shots."""
    timings: Rows = field(default_factory=list)
    spent: dict[str, float] = field(default_factory=dict)
    """Seconds of the epoch under way."""

    @property
    def place(self) -> str:
        epochs = len(self.history)
        return (
            f"at step {self.step:,} of epoch {epochs + 1}" if self.step else f"after epoch {epochs}"
        )

    def save(self, folder: Path) -> None:
        name = f"epoch-{len(self.history):06d}" + f"-step-{self.step:09d}" * bool(self.step)
        path, groups = folder / f"{name}.h5", self._groups()
        texts = {key: json.dumps(getattr(self, key)) for key in _TEXTS}
        with CHECKPOINT.create(path, in_memory=True) as file:
            for key, text in texts.items():
                file[key] = text
            for key, arrays in groups.items():
                write_arrays(file.create_group(key), arrays)
            file.attrs["digest"] = _digest(texts, groups)
        # Any that look later belong to an epoch that has since been restarted.
        for old in _newest_first(folder):
            if old.stem > name:
                old.unlink()
        for old in _newest_first(folder)[_KEPT:]:
            old.unlink()

    def _groups(self) -> dict[str, Mapping[str, Any]]:
        groups = {key: getattr(self, key) for key in _ARRAYS}
        for key in _BY_RANK:
            groups |= {f"{key}/{rank}": own for rank, own in enumerate(getattr(self, key))}
        return groups


_TEXTS = ("history", "layout", "step", "timings", "spent")
_ARRAYS = ("weights", "best_weights", "peaks")
_BY_RANK = ("optimisers", "positions")


def latest_checkpoint(folder: Path) -> Checkpoint | None:
    """The newest that reads whole. A damaged one is set aside, not deleted."""
    for path in _newest_first(folder):
        if CHECKPOINT.describes(path):
            CHECKPOINT.open(path).close()  # one from a later release is refused, not passed over
        try:
            with CHECKPOINT.read(path) as file:
                return _load(file)
        except InputError as error:
            log.warning("%s; setting it aside", error)
            path.rename(path.with_suffix(".damaged"))
    return None


def by_name(tree: Any) -> Arrays:
    def storable(leaf: Any) -> np.ndarray:
        leaf = np.asarray(leaf)
        return leaf.astype(np.float32) if leaf.dtype.name == "bfloat16" else leaf  # HDF5 lacks it

    return {_name(path): storable(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def from_names(arrays: Arrays, like: Any) -> Any:
    return jax.tree.map_with_path(lambda path, x: arrays[_name(path)].astype(x.dtype), like)


def under(prefix: str, arrays: Arrays) -> Arrays:
    """The part of `by_name`'s result that came from one key."""
    split = ((name.partition("."), array) for name, array in arrays.items())
    return {rest: array for (first, _, rest), array in split if first == prefix}


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("epoch-*.h5"), key=lambda path: path.stem, reverse=True)


def _load(file: h5py.File) -> Checkpoint:
    """Version 1 was written between epochs only, and lacks every field that has a default."""
    texts = {key: file[key].asstr()[()] for key in _TEXTS if key in file}
    parts: dict[str, Any] = {key: json.loads(text) for key, text in texts.items()}
    parts |= {key: read_arrays(file[key]) for key in _ARRAYS if key in file}
    for key in filter(file.__contains__, _BY_RANK):
        parts[key] = [read_arrays(file[key][str(rank)]) for rank in range(len(file[key]))]
    checkpoint = Checkpoint(**parts)
    if file.attrs["version"] > 1 and file.attrs["digest"] != _digest(texts, checkpoint._groups()):
        raise ValueError("its content does not match its digest")
    return checkpoint


def _digest(texts: dict[str, str], groups: dict[str, Mapping[str, Any]]) -> str:
    """HDF5's own checksums leave out text, scalars and names."""
    content = hashlib.sha256(json.dumps(texts).encode())
    for key, arrays in groups.items():
        for name in sorted(arrays):
            array = np.asarray(arrays[name])
            content.update(f"{key}/{name} {array.dtype} {array.shape}".encode())
            content.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return content.hexdigest()


def resume(folder: RunFolder, world: World, layout: list[int]) -> tuple[Checkpoint, Arrays, Arrays]:
    """What all ranks share, and this rank's optimiser and position. All are empty for a new run."""

    def deal() -> list[tuple[Checkpoint, Arrays, Arrays]]:
        last = _last(folder, layout)
        shared = replace(last, optimisers=[], positions=[])
        # On another number of ranks, each takes over some earlier rank's moments.
        optimisers, positions = last.optimisers or [{}], last.positions or [{}]
        return [
            (shared, optimisers[rank % len(optimisers)], positions[rank % len(positions)])
            for rank in range(world.size)
        ]

    return world.scatter(deal)


def _last(folder: RunFolder, layout: list[int]) -> Checkpoint:
    last = latest_checkpoint(folder.checkpoints)
    if not last:
        if folder.metrics.exists():
            raise InputError(f"{folder.checkpoints}: holds no checkpoint to train further from")
        return Checkpoint([], {}, {}, [], layout=layout)
    if last.layout != layout:
        if last.step:
            log.info("on other ranks or devices, epoch %d starts again", len(last.history) + 1)
        last = replace(last, positions=[], layout=layout, step=0)
    log.info("resuming %s", last.place)
    return last
