"""The store: one HDF5 file with all shots end to end. docs/formats.md gives its layout."""

import hashlib
import json
import logging
import math
import platform
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import h5py
import numpy as np

from frnn.preprocess.layers import keeping
from frnn.preprocess.prepare import Exclusion
from frnn.preprocess.recipe import Recording, ResolvedRecipe
from frnn.primitives.errors import InputError
from frnn.primitives.files import atomic
from frnn.primitives.hdf5 import Format, damage_named
from frnn.primitives.hdf5_rows import RowReader, VerifiedChunks
from frnn.primitives.outputs import keep_aside
from frnn.primitives.shot import Label, Shot, ShotId
from frnn.primitives.threads import in_threads, reading_threads
from frnn.sources.corrections import Correction

log = logging.getLogger(__name__)

STORE = Format("frnn store", version=3)

T = TypeVar("T")

_CHUNK_BYTES = 2**17
_VALUES_FOR_THREADS = 2**15
"""With fewer values than this in a typical shot, threads would only wait for the GIL."""
_ROWS = ("time", "values", "missing")
"""The datasets that have a row for each time step."""
_WHY = ("kind", "reason", "detail")
"""The columns that say why a shot was left out, as in `Exclusion`."""

Parts = Sequence[tuple[Recording, Iterable[Shot | Exclusion]]]
"""The shots of each source, with the recording that made them."""


@dataclass(frozen=True)
class Provenance:
    source: str
    format: str
    simulated: bool = False
    notes: Sequence[str] = ()
    """Sentences on what the reader corrected or skipped."""
    corrections: Sequence[Correction] = ()
    """All that `exclude` and `corrections` asked for, in the order that it was applied."""


@dataclass(frozen=True)
class Entry:
    """What is known of a stored shot without reading its signals."""

    id: ShotId
    label: Label | None
    date: str
    offset: int
    """The shot's first row."""
    steps: int
    digest: str
    """A hash of the shot's times, values and gaps."""
    recording: int = field(compare=False)
    """The shot's place in `Store.recordings`."""
    cadence: np.ndarray = field(compare=False)
    on_grid: bool = field(compare=False)
    """This and `cadence` are as in `Shot`."""

    @property
    def disrupts(self) -> bool:
        return bool(self.label and self.label.disruptive)


class Verified(NamedTuple):
    """The checksums that a `Store` has verified, which a later one need not repeat."""

    file: tuple[Any, ...]
    """This differs for a copy of the file, and after the file has been written to."""
    chunks: Mapping[str, VerifiedChunks]


class Store:
    """An open store, or a view of some of its `signals`."""

    def __init__(
        self, path: Path, signals: Sequence[str] | None = None, verified: Verified | None = None
    ) -> None:
        self.path, self._file, self._view = path, STORE.open(path), signals
        status = path.stat()
        self._identity = platform.node(), status.st_dev, status.st_ino, status.st_mtime_ns
        chunks = verified.chunks if verified and verified.file == self._identity else {}
        with damage_named(path):
            self._read_index(signals)
            self._readers = {name: RowReader(self._file[name], chunks.get(name)) for name in _ROWS}

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process opens the file for itself."""
        return Store, (self.path, self._view, self.verified)

    @property
    def verified(self) -> Verified:
        chunks = {name: reader.verified.copy() for name, reader in self._readers.items()}
        return Verified(self._identity, chunks)

    @property
    def recipe(self) -> ResolvedRecipe:
        """The first source's recipe, which gives the signals and time step of every shot."""
        return self.recordings[0].recipe

    @property
    def occupied_recordings(self) -> list[int]:
        """The places in `recordings` of those from which some shot was kept."""
        return sorted({entry.recording for entry in self.entries})

    def read(self, entry: Entry) -> Shot:
        """Several threads may read at once."""
        start, stop = entry.offset, entry.offset + entry.steps
        with damage_named(self.path):
            time, values, missing = (self._readers[name].read(start, stop) for name in _ROWS)
        if self._signals != list(range(missing.shape[1])):
            values, missing = values.take(self._channels, 1), missing.take(self._signals, 1)
        return Shot(
            entry.id, entry.label, time, values, missing, entry.date, entry.cadence, entry.on_grid
        )

    def map(self, work: Callable[[Shot], T], entries: Sequence[Entry]) -> Iterator[T]:
        """Give the work's result for each shot in order, from threads if the shots are long."""
        values = sum(entry.steps for entry in entries) * len(self._channels)
        if values < _VALUES_FOR_THREADS * len(entries):
            return map(work, map(self.read, entries))
        return in_threads(lambda entry: work(self.read(entry)), entries, reading_threads())

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read_index(self, signals: Sequence[str] | None) -> None:
        file = self._file
        origin = json.loads(file["provenance"][()])
        corrections = [Correction(**keys) for keys in origin.pop("corrections", ())]
        self.provenance = Provenance(**origin, corrections=corrections)
        self.excluded = [
            Exclusion(ShotId(row["machine"], row["number"]), **{key: row[key] for key in _WHY})
            for row in _read_table(file["excluded"])
        ]
        rows, cadences = _read_table(file["shots"]), file["cadence"][:]
        if file.attrs["version"] == 1:
            recordings = _upgrade_format_1(file, rows, cadences)
        else:
            recordings = tuple(map(Recording.model_validate, json.loads(file["recordings"][()])))

        layout = recordings[0].recipe.layout
        places = {signal.name: place for place, signal in enumerate(layout)}
        names = signals or list(places)
        starts = np.cumsum([0, *(signal.channels for signal in layout)])
        self._signals = [places[name] for name in names]
        self._channels = np.concatenate([np.arange(*starts[k : k + 2]) for k in self._signals])
        self.recordings = tuple(one.but(recipe=keeping(one.recipe, names)) for one in recordings)
        self.entries = list(map(_entry, rows, cadences.take(self._signals, 1)))


def write_store(
    path: Path, parts: Parts, provenance: Provenance, excluded: Sequence[Exclusion] = ()
) -> None:
    """Write a store, holding one shot in memory at a time. It appears whole or not at all.

    An earlier store at `path` must be of the same source, or simulated. If it holds shots that
    could not be made again, it is kept beside the new one.
    """
    source = parts[0][0].recipe.source
    if source and path.exists() and path.samefile(source):
        raise InputError(f"{path}: is the source, which is never written to")
    earlier = Store(path) if STORE.describes(path) else None
    if earlier:
        earlier.close()  # Only its index is needed.
    if not earlier or earlier.provenance.simulated:
        _write(path, parts, provenance, excluded)
        return
    if earlier.recipe.source != source:
        made_of = earlier.recipe.source or earlier.provenance.source
        raise InputError(f"{path}: holds the shots of {made_of}; it was left alone")
    with atomic(path) as scratch:
        _write(scratch, parts, provenance, excluded)
        with Store(scratch) as new:
            lost = _would_lose_shots(earlier, new)
        if lost:
            log.warning("%s: held other shots, which are now in %s", path, keep_aside(path).name)


def _would_lose_shots(old: Store, new: Store) -> bool:
    if old.recipe.source is None:  # It was made from memory, and so may be the only copy.
        held = {(entry.id, entry.label, entry.digest) for entry in new.entries}
        return any((entry.id, entry.label, entry.digest) not in held for entry in old.entries)
    numbers = {entry.id.number for entry in new.entries} | {s.id.number for s in new.excluded}
    return any(entry.id.number not in numbers for entry in old.entries)


def _write(path: Path, parts: Parts, provenance: Provenance, excluded: Sequence[Exclusion]) -> None:
    recipe = parts[0][0].recipe
    rows: list[dict[str, Any]] = []
    cadences, left_out = [], []
    with STORE.create(path) as file:
        time = _growing(file, "time", (), np.float64)
        values = _growing(file, "values", (sum(s.channels for s in recipe.layout),), np.float32)
        missing = _growing(file, "missing", (len(recipe.layout),), np.bool_)
        offset, datasets = 0, (time, values, missing)
        for recording, (_, shots) in enumerate(parts):
            for shot in file.interruptible(shots):
                if isinstance(shot, Exclusion):
                    left_out.append(shot)
                    continue
                rows.append(_row(shot) | {"offset": offset, "recording": recording})
                cadences.append(shot.cadence)
                for data, new in zip(datasets, (shot.time, shot.values, shot.missing), strict=True):
                    data.resize(offset + len(new), axis=0)
                    data[offset:] = new
                offset += len(shot.time)
        left_out += excluded
        if not rows:
            cause = f"{left_out[0].id}: {left_out[0].reason} {left_out[0].detail}"
            if left_out[0].reason == "too short":
                cause += f", where min_duration is {recipe.min_duration:g} s"
            raise InputError(f"all {len(left_out)} shots were left out, such as {cause}")
        _write_table(file.create_group("shots"), rows)
        reasons = [s.id._asdict() | {key: getattr(s, key) for key in _WHY} for s in left_out]
        _write_table(file.create_group("excluded"), reasons)
        file["cadence"] = np.stack(cadences)
        file["recipe"] = recipe.model_dump_json()
        file["recordings"] = json.dumps([one.model_dump(mode="json") for one, _ in parts])
        file["provenance"] = json.dumps(asdict(provenance))


def _growing(file: h5py.File, name: str, row: tuple[int, ...], dtype: type) -> h5py.Dataset:
    rows = max(1, _CHUNK_BYTES // (math.prod(row) * np.dtype(dtype).itemsize))
    shapes = {"shape": (0, *row), "maxshape": (None, *row), "chunks": (rows, *row)}
    return file.create_dataset(name, dtype=dtype, fletcher32=True, **shapes)


def _row(shot: Shot) -> dict[str, Any]:
    digest = hashlib.sha256()
    for rows in shot.time, shot.values, shot.missing:
        digest.update(np.ascontiguousarray(rows).data)
    label = shot.label or Label()
    return {
        **shot.id._asdict(),
        "steps": len(shot.time),
        "labelled": shot.label is not None,
        "disruption": math.nan if label.disruption is None else float(label.disruption),
        "cause": label.cause,
        "date": shot.date,
        "digest": digest.hexdigest()[:32],
        "on_grid": shot.on_grid,
    }


def _entry(row: dict[str, Any], cadence: np.ndarray) -> Entry:
    disruption = None if math.isnan(row["disruption"]) else row["disruption"]
    return Entry(
        id=ShotId(row["machine"], row["number"]),
        label=Label(disruption, row["cause"]) if row["labelled"] else None,
        cadence=cadence,
        **{key: row[key] for key in ("date", "offset", "steps", "digest", "recording", "on_grid")},
    )


def _write_table(group: h5py.Group, rows: Sequence[dict[str, Any]]) -> None:
    for name, first in (rows[0] if rows else {}).items():
        dtype = h5py.string_dtype() if isinstance(first, str) else None
        group[name] = np.array([row[name] for row in rows], dtype)


def _read_table(group: h5py.Group) -> list[dict[str, Any]]:
    columns = [
        (data.asstr() if data.dtype == object else data)[:].tolist() for data in group.values()
    ]
    names = list(group)
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def _upgrade_format_1(
    file: h5py.File, rows: list[dict[str, Any]], cadences: np.ndarray
) -> tuple[Recording, ...]:
    """Add the columns that format 1 lacks to `rows`, and return the store's recordings."""
    recipe = ResolvedRecipe.model_validate_json(file["recipe"][()])
    machines = {row["machine"] for row in rows}
    home = json.loads(file["home"][()]) if "home" in file else machines
    for row, cadence in zip(rows, cadences, strict=True):
        row["recording"] = 0 if row["machine"] in home else 1
        # A source that was sampled once a step is taken to have been sampled on the steps.
        row["on_grid"] = not (np.abs(cadence[:, :2] / recipe.dt - 1) > 1e-3).any()
    return Recording.from_format_1(recipe, machines, home)
