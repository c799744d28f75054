"""Shots in memory become a store in the job's folder, since resuming and explaining need them."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from frnn.config import Config
from frnn.predictor.job_data import with_store
from frnn.preprocess.layers import Data, expand
from frnn.preprocess.pipeline import open_as_store
from frnn.preprocess.store import Store
from frnn.primitives.job_folder import JobFolder


@contextmanager
def stored(shots: Data, config: Config, folder: JobFolder[Any]) -> Iterator[Config]:
    """Preprocess the shots, and give the configuration that reads them from the store.

    The store is named by its content, so it never replaces other shots. The job within the block
    decides whether it is the folder's job, as for any source. If it is not, the new store goes.
    """
    recipe = expand(config.data).but(source=None)  # A recipe's own source gives way to the shots.
    with folder.claim():
        scratch = folder.path.resolve() / ".candidate.h5"
        scratch.unlink(missing_ok=True)
        try:
            with open_as_store(recipe, scratch, config.data.others, shots) as store:
                path = scratch.with_name(f"shots-{_digest(store)}.h5")
                config = with_store(config, store.recipe, path)
            is_new = not path.exists()
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    try:
        yield config
    finally:
        if is_new and _recorded_source(folder) != path:
            path.unlink(missing_ok=True)


def _digest(store: Store) -> str:
    """A short digest of the store's shots, with their labels and recipes."""
    recipes = [recording.model_dump_json() for recording in store.recordings]
    shots = [(entry.id, entry.label, entry.date, entry.digest) for entry in store.entries]
    return hashlib.sha256(repr((recipes, shots)).encode()).hexdigest()[:12]


def _recorded_source(folder: JobFolder[Any]) -> Path | None:
    return folder.read_record().config.data.source if folder.record.exists() else None
