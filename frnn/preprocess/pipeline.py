"""From any SOURCE (a store, a recipe, or data in a known format) to shots on the grid."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from frnn.preprocess.prepare import Exclusion, prepare, read_and_prepare
from frnn.preprocess.recipe import Recipe, ResolvedRecipe
from frnn.preprocess.store import STORE, Provenance, Store, write_store
from frnn.preprocess.store_source import StoreSource, remaining
from frnn.preprocess.summary import summarise, summarise_store
from frnn.preprocess.survey import resolve
from frnn.primitives.errors import InputError
from frnn.primitives.settings import Overrides, as_changes, load_settings
from frnn.primitives.shot import RawShot, Shot
from frnn.primitives.yaml_file import read_yaml
from frnn.sources import open_frame, open_source
from frnn.sources.memory import MemorySource
from frnn.sources.source import Source

Data = str | PathLike[str] | pd.DataFrame

_RECIPE_KEY = re.compile(rb"^(source|signals)\s*:", re.MULTILINE)


@dataclass(frozen=True)
class Prepared:
    """Shots that are resampled as they are iterated over, once."""

    recipe: ResolvedRecipe
    provenance: Provenance
    shots: Iterable[Shot | Exclusion]

    def save(self, path: Path) -> None:
        source = self.recipe.source
        if source and path.exists() and path.samefile(source):
            raise InputError(f"{path}: is the source, which is never written to")
        write_store(path, self.shots, self.recipe, self.provenance)


def recipe_for(data: Data, overrides: Overrides = ()) -> Recipe:
    """The recipe that `data` is, or else the default one pointed at it.

    Keys may be written as in a training configuration, after `data.`.
    """
    changes = {key.removeprefix("data."): value for key, value in as_changes(overrides).items()}
    if isinstance(data, pd.DataFrame):
        return load_settings(Recipe, {}, changes)
    path = Path(data)
    return load_settings(Recipe, path if _is_recipe(path) else {"source": path}, changes)


def expand(recipe: Recipe) -> Recipe:
    """Where the source is a recipe file, that recipe, with what is set here on top."""
    if recipe.source is None:
        raise InputError("no source of shots is given; set data.source, or source in a recipe")
    base = recipe_for(recipe.source)
    if base.source is None:
        raise InputError(f"{recipe.source}: names no source")
    return base.updated(recipe.model_copy(update={"source": base.source.absolute()}))


@contextlib.contextmanager
def open_shots(recipe: Recipe, data: Data | None = None) -> Iterator[Prepared]:
    """The shots of `data` if that is in memory, and else of the recipe's source."""
    if isinstance(data, pd.DataFrame):
        yield _from_source(open_frame(data, recipe), recipe, "the data frame")
        return
    recipe = expand(recipe)
    assert recipe.source is not None
    if STORE.describes(recipe.source):
        with Store(recipe.source) as store:
            yield _from_store(store, recipe)
    else:
        yield _from_source(open_source(recipe.source, recipe), recipe, str(recipe.source))


def inspect_source(recipe: Recipe, data: Data) -> dict[str, Any]:
    """A summary of what is there: a store's shots, or all of a source's before any is left out."""
    if not isinstance(data, pd.DataFrame):
        recipe = expand(recipe)
        assert recipe.source is not None
        if STORE.describes(recipe.source):
            with Store(recipe.source) as store:
                return summarise_store(store)
        source, name = open_source(recipe.source, recipe), str(recipe.source)
    else:
        source, name = open_frame(data, recipe), "the data frame"
    prepared = _from_source(source, recipe, name)
    labels, excluded = {}, []
    for shot in source.shots:
        try:
            labels[shot] = source.read(shot, wanted=()).label
        except InputError as error:
            if recipe.unreadable == "refuse":
                raise
            excluded.append(Exclusion(shot, "unknown", "unreadable", str(error)))
    return summarise(labels, excluded, prepared.recipe, prepared.provenance)


def from_simulation(shots: Iterator[RawShot], dt: float, description: str) -> Prepared:
    """Simulated shots are alike, so the first one shows what the rest hold."""
    first = next(shots)
    recipe = resolve(Recipe(dt=dt), MemorySource([first]), description)
    prepared = (prepare(shot, recipe) for shot in itertools.chain([first], shots))
    return Prepared(recipe, Provenance(description, "simulation", simulated=True), prepared)


def _from_source(source: Source, recipe: Recipe, name: str) -> Prepared:
    resolved = resolve(recipe, source, name)
    provenance = Provenance(name, source.format, notes=list(source.notes))
    return Prepared(resolved, provenance, _prepare_all(source, resolved, name))


def _from_store(store: Store, recipe: Recipe) -> Prepared:
    source, name = StoreSource(store, recipe.machine), str(store.path)
    resolved = resolve(store.recipe.updated(recipe), source, name)
    shots = _prepare_all(source, remaining(resolved, store.recipe), name)
    return Prepared(resolved, store.provenance, itertools.chain(shots, store.excluded))


def _prepare_all(source: Source, recipe: ResolvedRecipe, name: str) -> Iterator[Shot | Exclusion]:
    return (read_and_prepare(source, shot, recipe, name) for shot in source.shots)


def _is_recipe(path: Path) -> bool:
    if path.suffix in (".yaml", ".yml"):
        return True
    with contextlib.suppress(InputError, OSError), path.open("rb") as file:
        # A table's title may read "source: MAST" too, but then its rows are not YAML.
        return bool(_RECIPE_KEY.search(file.read(2**14)) and read_yaml(path))
    return False
