"""Copying part of one remote Zarr store, so that no reader ever sees half of it.

Chunks gather in a hidden folder, where they outlast an interruption. Metadata joins them only once
all have come, and then the store is moved into place.
"""

import hashlib
import json
import shutil
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Executor, wait
from dataclasses import dataclass
from pathlib import Path

from frnn.fetch.catalogue import Array, Catalogue, Documents
from frnn.fetch.client import Absent, Client, FetchError
from frnn.primitives.files import write_text

STAGING = ".partial"


@dataclass(frozen=True)
class Copied:
    size: int
    """Bytes downloaded this time."""
    sparse: list[str]
    """Arrays that lack some chunk on the server, which in Zarr means that it is all fill value."""


def copy_arrays(
    client: Client, pool: Executor, catalogue: Catalogue, arrays: Sequence[Array], store: Path
) -> Copied:
    """Add `arrays` to `store`, which need not exist. Those already there are left as they are."""
    _check_unchanged(catalogue, arrays, store)
    needed = [array for array in arrays if not (store / array.path).exists()]
    if not needed:
        return Copied(0, [])
    staging = _staging(store, catalogue)
    jobs = {
        pool.submit(_chunk, client, catalogue.url, array, key, staging): array.path
        for array in needed
        for key in array.chunks
    }
    _, unfinished = wait(jobs, return_when=FIRST_EXCEPTION)
    wait([job for job in unfinished if not job.cancel()])
    sizes = {job: job.result() for job in jobs if not job.cancelled()}  # raises the failure
    groups = dict.fromkeys(array.path.partition("/")[0] for array in needed)
    for array in needed:
        _write(staging / array.path, array.documents)
    for group in [*groups, ""]:
        _write(staging / group, catalogue.groups.get(group, {}))
    _move_in(staging, store, ["", *groups, *(array.path for array in needed)])
    for leftover in staging.parent.glob(f"{store.stem}-*"):
        shutil.rmtree(leftover)
    sparse = dict.fromkeys(jobs[job] for job, size in sizes.items() if size is None)
    return Copied(sum(size or 0 for size in sizes.values()), list(sparse))


def _staging(store: Path, catalogue: Catalogue) -> Path:
    """Named by the metadata, so that chunks of two releases of a shot are never mixed."""
    described = json.dumps([catalogue.groups, catalogue.arrays], sort_keys=True)
    digest = hashlib.sha256(described.encode()).hexdigest()[:12]
    return store.parent / STAGING / f"{store.stem}-{digest}"


def _chunk(client: Client, url: str, array: Array, key: str, staging: Path) -> int | None:
    """Bytes downloaded, or None for a chunk that the server does not keep."""
    path = staging / array.path / key
    if path.exists():
        return 0
    try:
        return client.save(f"{url}/{array.path}/{key}", path)
    except Absent as error:
        if array.path.partition("/")[2].startswith("time"):
            raise FetchError(f"{error}, and times are never all fill value") from None
        return None


def _write(folder: Path, documents: Documents) -> None:
    for name, document in documents.items():
        write_text(folder / name, json.dumps(document, indent=2))


def _check_unchanged(catalogue: Catalogue, arrays: Iterable[Array], store: Path) -> None:
    """New signals must not be laid on the times of an earlier release."""
    nodes: Mapping[str, Documents] = {"": catalogue.groups[""]} | {
        array.path: array.documents for array in arrays
    }
    for path, documents in nodes.items():
        if (store / path).exists() and not all(
            _holds(store / path / name, document) for name, document in documents.items()
        ):
            raise FetchError(
                f"{store}: differs from the archive's copy; move it away to fetch anew"
            )


def _holds(path: Path, document: object) -> bool:
    try:
        written = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return False
    return json.dumps(written, sort_keys=True) == json.dumps(document, sort_keys=True)


def _move_in(staging: Path, store: Path, paths: Iterable[str]) -> None:
    """One rename for a new store. An old one gains whole groups and arrays, coordinates first."""
    for scratch in list(staging.rglob(".*.partial")):  # left by a kill
        scratch.unlink()
    for path in paths:
        if not (store / path).exists():
            (staging / path).rename(store / path)
