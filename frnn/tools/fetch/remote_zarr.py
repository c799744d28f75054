"""Copying part of one remote Zarr store, so that no reader ever sees half of it.

Chunks gather in a hidden folder, where they outlast an interruption. Metadata joins them only once
all have come, and then the store is moved into place.
"""

import hashlib
import itertools
import json
import math
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Executor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from frnn.primitives.files import write_text
from frnn.tools.fetch.client import Absent, Client, FetchError, Refused

STAGING = ".partial"
MAX_CHUNKS = 100_000
PLAIN_NAME = re.compile(r"[\w-]{1,200}(/[\w-]{1,200})?", re.ASCII)
"""A group, or an array in one. Only such names become paths, so none can lead out of the folder."""

Documents = dict[str, Any]
"""A node's metadata, by the names of the files that hold it."""


@dataclass(frozen=True)
class Array:
    path: str
    documents: Documents
    dimensions: tuple[str, ...]
    chunks: tuple[str, ...]
    """The chunks' keys, relative to the array."""


@dataclass(frozen=True)
class Catalogue:
    url: str
    groups: dict[str, Documents]
    """The root is named ""."""
    arrays: dict[str, Documents]

    def array(self, path: str) -> Array:
        if not PLAIN_NAME.fullmatch(path):
            raise FetchError(f"{self.url}: {path!r:.80} is not a safe name for a file")
        documents = self.arrays[path]
        try:
            return _describe(path, documents)
        except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise FetchError(f"{self.url}: '{path}' has bad metadata: {error!r:.80}") from None

    def with_coordinates(self, paths: Iterable[str]) -> list[Array]:
        """These arrays, after those that hold their times and positions."""
        chosen = [self.array(path) for path in paths]
        axes = [f"{one.path.partition('/')[0]}/{axis}" for one in chosen for axis in one.dimensions]
        ordered = [*(path for path in axes if path in self.arrays), *(one.path for one in chosen)]
        return [self.array(path) for path in dict.fromkeys(ordered)]


def read_catalogue(client: Client, url: str, groups: Iterable[str]) -> Catalogue:
    """Read a store's metadata, or raise Absent.

    `groups` are those to look for if the store's metadata is consolidated group by group.
    """
    errors: list[FetchError] = []
    for name in ("zarr.json", ".zmetadata", ".zgroup"):
        try:
            root = _document(client, f"{url}/{name}")
        except (Absent, Refused) as error:
            errors.append(error)
            continue
        try:
            if name == "zarr.json":
                return _format_3(url, root)
            files = root["metadata"] if name == ".zmetadata" else _by_group(client, url, groups)
            return _format_2(url, files)
        except (KeyError, TypeError, AttributeError):
            raise FetchError(f"{url}: has no consolidated metadata that can be read") from None
    raise next((error for error in errors if isinstance(error, Refused)), errors[0])


def _document(client: Client, url: str) -> Any:
    try:
        return json.loads(client.read(url))
    except (ValueError, RecursionError):
        raise FetchError(f"{url}: is not JSON; is this the archive's address?") from None


def _by_group(client: Client, url: str, groups: Iterable[str]) -> dict[str, Any]:
    files = {".zgroup": {"zarr_format": 2}}
    for group in groups:
        with suppress(Absent):
            listed = _document(client, f"{url}/{group}/.zmetadata")["metadata"]
            files |= {f"{group}/{key}": document for key, document in listed.items()}
    return files


def _format_2(url: str, files: Mapping[str, Any]) -> Catalogue:
    nodes: dict[str, Documents] = {"": {".zgroup": {"zarr_format": 2}}}
    for key, document in files.items():
        path, _, name = key.rpartition("/")
        if name in (".zgroup", ".zarray", ".zattrs"):
            nodes.setdefault(path, {})[name] = _own(document)
    groups = {path: node for path, node in nodes.items() if ".zgroup" in node}
    return Catalogue(url, groups, {path: node for path, node in nodes.items() if ".zarray" in node})


def _format_3(url: str, root: Mapping[str, Any]) -> Catalogue:
    kinds: dict[str, dict[str, Documents]] = {"group": {}, "array": {}}
    for path, node in {**root["consolidated_metadata"]["metadata"], "": root}.items():
        kinds[node["node_type"]][path] = {"zarr.json": _own(node)}
    return Catalogue(url, kinds["group"], kinds["array"])


def _own(document: Mapping[str, Any]) -> dict[str, Any]:
    """The metadata without a group's list of members, since only some of those are fetched."""
    return {key: value for key, value in document.items() if key != "consolidated_metadata"}


def _describe(path: str, documents: Documents) -> Array:
    """An array's dimensions and chunks, from its metadata in format 2 or 3."""
    if ".zarray" in documents:
        array = documents[".zarray"]
        dimensions = documents.get(".zattrs", {}).get("_ARRAY_DIMENSIONS", ())
        chunk, separator = array["chunks"], array.get("dimension_separator") or "."
        prefix: tuple[str, ...] = ()
    else:
        array = documents["zarr.json"]
        dimensions = array.get("dimension_names") or ()
        encoding = array["chunk_key_encoding"]
        prefix, usual = {"default": (("c",), "/"), "v2": ((), ".")}[encoding["name"]]
        separator = encoding.get("configuration", {}).get("separator", usual)
        chunk = array["chunk_grid"]["configuration"]["chunk_shape"]
    if separator not in (".", "/"):
        raise ValueError(f"separator {separator!r}")
    counts = [size and -(-size // step) for size, step in zip(array["shape"], chunk, strict=True)]
    if min(counts, default=0) < 0 or math.prod(count or 1 for count in counts) > MAX_CHUNKS:
        raise ValueError(f"should have at most {MAX_CHUNKS:,} chunks")
    places = itertools.product(*map(range, counts))
    keys = tuple(separator.join([*prefix, *map(str, place)]) or "0" for place in places)
    return Array(path, documents, tuple(map(str, dimensions)), keys)


def copy_arrays(
    client: Client, pool: Executor, catalogue: Catalogue, arrays: Sequence[Array], store: Path
) -> tuple[int, list[str]]:
    """Add `arrays` to `store`, which need not exist. Those already there are left as they are.

    Gives the bytes downloaded, and the arrays of which the server lacks some chunk. In Zarr such a
    chunk is all fill value.
    """
    _check_unchanged(catalogue, arrays, store)
    needed = [array for array in arrays if not (store / array.path).exists()]
    if not needed:
        return 0, []
    # The hidden folder is named by the metadata, so that two releases of a shot are never mixed.
    described = json.dumps([catalogue.groups, catalogue.arrays], sort_keys=True)
    digest = hashlib.sha256(described.encode()).hexdigest()[:12]
    staging = store.parent / STAGING / f"{store.stem}-{digest}"
    jobs = {
        pool.submit(_chunk, client, catalogue.url, array, key, staging): array.path
        for array in needed
        for key in array.chunks
    }
    _, unfinished = wait(jobs, return_when=FIRST_EXCEPTION)
    wait([job for job in unfinished if not job.cancel()])
    sizes = {job: job.result() for job in jobs if not job.cancelled()}  # raises the failure
    groups = ["", *(array.path.partition("/")[0] for array in needed)]
    nodes = {group: catalogue.groups.get(group, {}) for group in groups}
    _move_in(staging, store, nodes | {array.path: array.documents for array in needed})
    for leftover in staging.parent.glob(f"{store.stem}-*"):
        shutil.rmtree(leftover)
    sparse = dict.fromkeys(jobs[job] for job, size in sizes.items() if size is None)
    return sum(size or 0 for size in sizes.values()), list(sparse)


def _chunk(client: Client, url: str, array: Array, key: str, staging: Path) -> int | None:
    """Download a chunk and give the bytes that took, or None if the server does not have it."""
    path = staging / array.path / key
    if path.exists():
        return 0
    try:
        return client.save(f"{url}/{array.path}/{key}", path)
    except Absent as error:
        if array.path.partition("/")[2].startswith("time"):
            raise FetchError(f"{error}, and times are never all fill value") from None
        return None


def _check_unchanged(catalogue: Catalogue, arrays: Iterable[Array], store: Path) -> None:
    """Refuse a store from an earlier release, whose times may not suit the new signals."""
    nodes = {"": catalogue.groups[""]} | {array.path: array.documents for array in arrays}
    for path, documents in nodes.items():
        same = (_holds(store / path / name, document) for name, document in documents.items())
        if (store / path).exists() and not all(same):
            cure = "move it away to fetch anew"
            raise FetchError(f"{store}: differs from the archive's copy; {cure}")


def _holds(path: Path, document: object) -> bool:
    try:
        written = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return False
    return json.dumps(written, sort_keys=True) == json.dumps(document, sort_keys=True)


def _move_in(staging: Path, store: Path, nodes: Mapping[str, Documents]) -> None:
    """Add metadata, and rename a new store into place. An old one gains whole nodes, axes first."""
    for path, documents in reversed(list(nodes.items())):
        for name, document in documents.items():
            write_text(staging / path / name, json.dumps(document, indent=2))
    for scratch in list(staging.rglob(".*.partial")):  # left by a kill
        scratch.unlink()
    for path in nodes:
        if not (store / path).exists():
            (staging / path).rename(store / path)
