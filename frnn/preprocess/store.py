"""The store: one HDF5 file with all shots end to end. docs/formats.md gives its layout."""

import hashlib
import json
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np

from frnn.preprocess.layers import keeping
from frnn.preprocess.prepare import Exclusion
from frnn.preprocess.recipe import ResolvedRecipe
from frnn.primitives.errors import InputError
from frnn.primitives.hdf5 import Format, damage_named
from frnn.primitives.shot import Label, Shot, ShotId

STORE = Format("frnn store", version=1)

_TEXT = h5py.string_dtype()
_SHOT_COLUMNS = {
    "machine": _TEXT,
    "number": np.int64,
    "offset": np.int64,
    "steps": np.int64,
    "labelled": np.bool_,
    "disruption": np.float64,
    "cause": _TEXT,
    "date": _TEXT,
    "digest": _TEXT,
}
_EXCLUDED_COLUMNS = {
    "machine": _TEXT,
    "number": np.int64,
    "kind": _TEXT,
    "reason": _TEXT,
    "detail": _TEXT,
}
_CHUNK_BYTES = 2**17


@dataclass(frozen=True)
class Provenance:
    source: str
    format: str
    simulated: bool = False
    notes: Sequence[str] = ()
    """What the reader set right or passed over."""


@dataclass(frozen=True)
class Entry:
    """What is known of a stored shot without reading its signals."""

    id: ShotId
    label: Label | None
    date: str
    offset: int
    steps: int
    digest: str
    """Of the shot's times, values and gaps."""
    cadence: np.ndarray = field(compare=False)
    """As in `Shot`."""


class Store:
    """An open store, or a view of some of its signals."""

    def __init__(self, path: Path, signals: Sequence[str] | None = None) -> None:
        self.path = path
        self._file = STORE.open(path)
        with damage_named(path):
            self._read_index(signals)

    def _read_index(self, signals: Sequence[str] | None) -> None:
        self.provenance = Provenance(**json.loads(self._file["provenance"][()]))
        home = self._file.get("home")
        self.home: list[str] | None = None if home is None else json.loads(home[()])
        """If it is known to join several sources: the machines that its recipe was followed for."""
        self.excluded = [
            Exclusion(ShotId(machine, number), *why)
            for machine, number, *why in _read_table(self._file["excluded"], _EXCLUDED_COLUMNS)
        ]
        whole = ResolvedRecipe.model_validate_json(self._file["recipe"][()])
        stored = whole.kept
        self.recipe = keeping(whole, signals or stored)
        self._signals = [stored.index(name) for name in signals or stored]
        owner = np.repeat(range(len(whole.layout)), [signal.channels for signal in whole.layout])
        self._channels = np.concatenate([np.flatnonzero(owner == k) for k in self._signals])
        rows = _read_table(self._file["shots"], _SHOT_COLUMNS)
        cadences = self._file["cadence"][:].take(self._signals, 1)
        self.entries = [_entry(*row, cadence) for row, cadence in zip(rows, cadences, strict=True)]
        self._datasets = [self._file[name] for name in ("time", "values", "missing")]

    def read(self, entry: Entry) -> Shot:
        rows = slice(entry.offset, entry.offset + entry.steps)
        with damage_named(self.path):
            time, values, missing = (dataset[rows] for dataset in self._datasets)
        if self._signals != list(range(missing.shape[1])):
            values, missing = values.take(self._channels, 1), missing.take(self._signals, 1)
        return Shot(entry.id, entry.label, time, values, missing, entry.date, entry.cadence)

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def write_store(
    path: Path,
    shots: Iterable[Shot | Exclusion],
    recipe: ResolvedRecipe,
    provenance: Provenance,
    home: Collection[str] | None = None,
) -> None:
    """Stream shots into a store, holding one at a time. It appears whole or not at all."""
    kept: list[tuple[Any, ...]] = []
    cadences = []
    excluded: list[Exclusion] = []
    with STORE.create(path) as file:
        time = _growing(file, "time", (), np.float64)
        values = _growing(file, "values", (sum(s.channels for s in recipe.layout),), np.float32)
        missing = _growing(file, "missing", (len(recipe.layout),), np.bool_)
        offset = 0
        for shot in shots:
            if isinstance(shot, Exclusion):
                excluded.append(shot)
                continue
            kept.append(_row(shot, offset))
            cadences.append(shot.cadence)
            for dataset, rows in (time, shot.time), (values, shot.values), (missing, shot.missing):
                dataset.resize(offset + len(rows), axis=0)
                dataset[offset:] = rows
            offset += len(shot.time)
        if not kept:
            first = excluded[0]
            limit = f", where min_duration is {recipe.min_duration:g} s"
            raise InputError(
                f"all {len(excluded)} shots were left out, "
                f"such as {first.id}: {first.reason} {first.detail}"
                + limit
                * (first.reason == "too short")
            )
        _write_table(file.create_group("shots"), _SHOT_COLUMNS, kept)
        left_out = [(*shot.id, shot.kind, shot.reason, shot.detail) for shot in excluded]
        _write_table(file.create_group("excluded"), _EXCLUDED_COLUMNS, left_out)
        file["cadence"] = np.stack(cadences)
        file["recipe"] = recipe.model_dump_json()
        file["provenance"] = json.dumps(asdict(provenance))
        if home is not None:
            file["home"] = json.dumps(sorted(home))


def _growing(file: h5py.File, name: str, row: tuple[int, ...], dtype: type) -> h5py.Dataset:
    rows = max(1, _CHUNK_BYTES // (math.prod(row) * np.dtype(dtype).itemsize))
    shapes = {"shape": (0, *row), "maxshape": (None, *row), "chunks": (rows, *row)}
    return file.create_dataset(name, dtype=dtype, fletcher32=True, **shapes)


def _row(shot: Shot, offset: int) -> tuple[Any, ...]:
    digest = hashlib.sha256()
    for rows in shot.time, shot.values, shot.missing:
        digest.update(np.ascontiguousarray(rows).data)
    label = shot.label or Label()
    disruption = math.nan if label.disruption is None else label.disruption
    ending = (shot.label is not None, disruption, label.cause)
    return (*shot.id, offset, len(shot.time), *ending, shot.date, digest.hexdigest()[:32])


def _entry(*row: Any) -> Entry:
    machine, number, offset, steps, labelled, disruption, cause, date, digest, cadence = row
    label = Label(None if math.isnan(disruption) else disruption, cause) if labelled else None
    return Entry(ShotId(machine, number), label, date, offset, steps, digest, cadence)


def _write_table(group: h5py.Group, columns: dict[str, Any], rows: list[tuple[Any, ...]]) -> None:
    for place, (name, dtype) in enumerate(columns.items()):
        group[name] = np.array([row[place] for row in rows], dtype)


def _read_table(group: h5py.Group, columns: dict[str, Any]) -> Iterable[tuple[Any, ...]]:
    def column(name: str) -> list[Any]:
        return (group[name].asstr() if columns[name] is _TEXT else group[name])[:].tolist()

    return zip(*map(column, columns), strict=True)
