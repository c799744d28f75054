"""What a remote Zarr store holds, from its consolidated metadata alone: nothing is ever listed."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from frnn.fetch.client import Absent, Client, FetchError, Refused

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
    """Their keys, relative to the array."""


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
            describe = _describe_2 if ".zarray" in documents else _describe_3
            return Array(path, documents, *describe(documents))
        except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise FetchError(f"{self.url}: '{path}' has bad metadata: {error!r:.80}") from None

    def with_coordinates(self, paths: Iterable[str]) -> list[Array]:
        """These arrays, after those that hold their times and positions."""
        chosen = [self.array(path) for path in paths]
        axes = [f"{one.path.partition('/')[0]}/{axis}" for one in chosen for axis in one.dimensions]
        ordered = [*(path for path in axes if path in self.arrays), *(one.path for one in chosen)]
        return [self.array(path) for path in dict.fromkeys(ordered)]


def read_catalogue(client: Client, url: str, groups: Iterable[str]) -> Catalogue:
    """Raises Absent if there is no store. `groups` serves stores consolidated group by group."""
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
    """Without a group's list of members, since only some of those will be fetched."""
    return {key: value for key, value in document.items() if key != "consolidated_metadata"}


def _describe_2(documents: Documents) -> tuple[tuple[str, ...], tuple[str, ...]]:
    array = documents[".zarray"]
    dimensions = documents.get(".zattrs", {}).get("_ARRAY_DIMENSIONS", ())
    separator = array.get("dimension_separator") or "."
    return tuple(map(str, dimensions)), _keys(array["shape"], array["chunks"], (), separator)


def _describe_3(documents: Documents) -> tuple[tuple[str, ...], tuple[str, ...]]:
    array = documents["zarr.json"]
    encoding = array["chunk_key_encoding"]
    prefix, usual = {"default": (("c",), "/"), "v2": ((), ".")}[encoding["name"]]
    separator = encoding.get("configuration", {}).get("separator", usual)
    chunk = array["chunk_grid"]["configuration"]["chunk_shape"]
    dimensions = array.get("dimension_names") or ()
    return tuple(map(str, dimensions)), _keys(array["shape"], chunk, prefix, separator)


def _keys(
    shape: list[int], chunk: list[int], prefix: tuple[str, ...], separator: str
) -> tuple[str, ...]:
    if separator not in (".", "/"):
        raise ValueError(f"separator {separator!r}")
    counts = [size and -(-size // step) for size, step in zip(shape, chunk, strict=True)]
    if min(counts, default=0) < 0 or math.prod(count or 1 for count in counts) > MAX_CHUNKS:
        raise ValueError(f"should have at most {MAX_CHUNKS:,} chunks")
    places = itertools.product(*map(range, counts))
    return tuple(separator.join([*prefix, *map(str, place)]) or "0" for place in places)
