"""A recorded shot played through a stream, as its samples would have arrived."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from frnn.predictor.folder import RunFolder, digest
from frnn.predictor.predictor import Predictor
from frnn.predictor.step import StepSpec
from frnn.predictor.stream import Stream
from frnn.preprocess.calibrate import calibrate_series, find
from frnn.preprocess.infer import wanted_names
from frnn.preprocess.layers import Data
from frnn.preprocess.prepare import Exclusion, prepare
from frnn.preprocess.recipe import ResolvedRecipe, SignalRecipe
from frnn.preprocess.resample import grid, hold
from frnn.preprocess.store import Store
from frnn.primitives.errors import InputError
from frnn.primitives.settings import Overrides
from frnn.primitives.shot import RawShot, Series, ShotId
from frnn.sources.tables.table import bare


def own_store(folder: RunFolder) -> Store:
    """The store that the run was trained on: its own, its cross-validation's, or the user's."""
    record = folder.read_record()
    places = (folder.store, record.config.data.source, folder.path.parent / folder.store.name)
    path = next((place for place in places if place and place.is_file()), None)
    if path is None:
        raise InputError(
            f"{record.config.data.source}: held the shots of {folder.path} and is gone"
        )
    store, splits = Store(path, record.design.recipe.kept), folder.read_splits()
    members: dict[str, list] = {split: [] for split, _ in splits.values()}
    for entry in store.entries:
        if entry.id in splits:
            members[splits[entry.id][0]].append(entry)
    if digest(members) != record.data:
        store.close()
        raise InputError(f"{path}: no longer holds the shots that {folder.path} was trained on")
    return store


def choose_shot(shot: int | str, among: Iterable[ShotId], place: str) -> ShotId:
    """By its number, or as MACHINE:NUMBER where machines share numbers."""
    machine, _, number = str(shot).rpartition(":")
    if not number.removeprefix("-").isdecimal():
        raise InputError(f"'{shot}' is not a shot; write its number, or MACHINE:NUMBER")
    found = [one for one in among if one.number == int(number)]
    found = [one for one in found if one.machine == machine] or [
        one for one in found if not machine or bare(machine) == bare(one.machine)
    ]
    if not found:
        raise InputError(f"{place}: has no shot {shot}")
    if len(found) > 1:
        names = " or ".join(f"{one.machine}:{one.number}" for one in found)
        raise InputError(f"{place}: several machines have that shot; write {names}")
    return found[0]


def replay(predictor: Predictor, data: Data, overrides: Overrides, name: int | str) -> pd.DataFrame:
    """The columns of `predict`, from when the stream sees the shot begin to where it ends."""
    raw, recipe = _read(predictor, data, overrides, name)
    shot = prepare(raw, recipe)
    if isinstance(shot, Exclusion):
        raise InputError(f"{raw.id}: cannot be replayed: {shot.reason}")
    [shot] = predictor.checked([shot])
    # Ranges and radial grids apply on each signal's own time base, so before the stream.
    series = {
        name: calibrate_series(found, name, how)
        for name, how in recipe.signals.items()
        if not how.derive and (found := find(raw, name, how))
    }
    plain = {
        name: SignalRecipe(**how.model_dump(include={"max_age", "channels", "keep"}))
        for name, how in recipe.signals.items()
        if not how.derive
    }
    wiring = StepSpec(predictor, recipe.but(signals=recipe.signals | plain), raw.id.machine)
    time = grid(min(one.time[0] for one in series.values()), shot.time[-1], recipe.dt)
    samples, ages = zip(
        *(_arrivals(series.get(name), recipe.signals[name], time, recipe.dt) for name in plain),
        strict=True,
    )
    stream = Stream(wiring)
    readings = map(stream.step, time, np.hstack(samples), np.column_stack(ages))
    rows = [
        {"shot": raw.id.number, "time": now, "score": score, "alarm": alarm, **extras}
        for now, (score, alarm, begun, extras) in zip(time, readings, strict=True)
        if begun
    ]
    if not rows:
        raise InputError(f"{raw.id}: never begins for a stream, which sees one sample a step")
    return pd.DataFrame(rows).astype({"score": np.float32})


def own_source(folder: RunFolder) -> Path:
    with own_store(folder) as store:
        return store.path


def _read(
    predictor: Predictor, data: Data, overrides: Overrides, name: int | str
) -> tuple[RawShot, ResolvedRecipe]:
    """Return the shot as its source has it, and what is left to be done to it."""
    with predictor.read(data, overrides, whole=True) as prepared:
        parts = {shot: part for part in prepared.parts for shot in part.source.shots}
        shot = choose_shot(name, parts, prepared.parts[0].place)
        recipe = parts[shot].remaining
        return parts[shot].source.read(shot, wanted_names(recipe.signals)), recipe


def _arrivals(
    series: Series | None, how: SignalRecipe, time: np.ndarray, dt: float
) -> tuple[np.ndarray, np.ndarray]:
    """At each step the newest good sample, and its age: infinite if a store has it as missing."""
    if series is None:
        return np.full((len(time), how.channels or 1), np.nan), np.zeros(len(time))
    series = replace(series, time=series.time + how.latency)
    stamps = np.where(np.isfinite(series.values).any(axis=1), series.time, np.nan)
    arrived, stale = hold(replace(series, values=stamps), time, dt, np.inf)
    return hold(series, time, dt, np.inf)[0], np.where(stale, np.inf, time - arrived[:, 0])
