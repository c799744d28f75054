"""From any SOURCE (a store, a recipe, or data in a known format) to shots on the grid."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from frnn.preprocess.prepare import Exclusion, prepare
from frnn.preprocess.recipe import Recipe, ResolvedRecipe
from frnn.preprocess.recipe_files import Data, adapt, expand
from frnn.preprocess.starter import write_starting_recipe
from frnn.preprocess.store import STORE, Provenance, Store, write_store
from frnn.preprocess.store_source import StoreSource, holds, overall, remaining
from frnn.preprocess.summary import summarise, summarise_store
from frnn.preprocess.survey import resolve
from frnn.preprocess.workers import prepare_all
from frnn.primitives.errors import InputError
from frnn.primitives.shot import RawShot, Shot, ShotId
from frnn.sources import open_memory, open_source
from frnn.sources.memory import MemorySource
from frnn.sources.source import Source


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


@contextlib.contextmanager
def open_shots(recipe: Recipe, data: Data | None = None) -> Iterator[Prepared]:
    """The shots of `data` if that is in memory, and else of the recipe's source."""
    recipe = expand(recipe)
    if recipe.source and STORE.describes(recipe.source):
        with Store(recipe.source) as store:
            yield _from_store(store, recipe)
    else:
        yield _from_source(*_open(recipe, data), recipe)


@contextlib.contextmanager
def open_joined(recipe: Recipe, others: Sequence[Path]) -> Iterator[Prepared]:
    """The recipe's shots, then those of other sources made into the same signals."""
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(open_shots(recipe))
        # Nothing that is particular to the first machine carries over to the others.
        common = ResolvedRecipe(dt=first.recipe.dt, signals=first.recipe.signals)
        adapted = (adapt(common, expand(Recipe(source=other))) for other in others)
        parts = [first, *(stack.enter_context(open_shots(other)) for other in adapted)]
        origins = [part.provenance for part in parts]
        provenance = Provenance(
            source=" and ".join(origin.source for origin in origins),
            format=" and ".join(origin.format for origin in origins),
            simulated=any(origin.simulated for origin in origins),
            notes=[note for origin in origins for note in origin.notes],
        )
        yield Prepared(first.recipe, provenance, _each_once(parts))


def _each_once(parts: Sequence[Prepared]) -> Iterator[Shot | Exclusion]:
    homes: dict[ShotId, Prepared] = {}
    for part in parts:
        for shot in part.shots:
            if (home := homes.setdefault(shot.id, part)) is not part:
                raise InputError(
                    f"{part.provenance.source}: holds {shot.id}, as does {home.provenance.source}; "
                    "name each source's machine in a recipe"
                )
            yield shot


@contextlib.contextmanager
def temporary_store(recipe: Recipe, data: Data | None = None) -> Iterator[Store]:
    """For work that needs shots in any order. A store that follows the recipe is not copied."""
    recipe = expand(recipe)
    with tempfile.TemporaryDirectory(prefix="frnn-") as scratch:
        path = ready_store(recipe)
        if path is None:
            with open_shots(recipe, data) as prepared:
                prepared.save(path := Path(scratch, "store.h5"))
        with Store(path, recipe.kept) as store:
            yield store


def ready_store(recipe: Recipe) -> Path | None:
    """The recipe's source, if that is a store with nothing left to do."""
    if recipe.source and STORE.describes(recipe.source):
        with Store(recipe.source) as store:
            return recipe.source if holds(store, recipe) else None
    return None


def inspect_source(recipe: Recipe, data: Data, starter: Path | None = None) -> dict[str, Any]:
    """A summary of what is there: a store's shots, or all of a source's before any is left out."""
    recipe = expand(recipe)
    if recipe.source and STORE.describes(recipe.source):
        with Store(recipe.source) as store:
            if starter:
                write_starting_recipe(starter, recipe, store.recipe)
            return summarise_store(store)
    source, name = _open(recipe, data)
    prepared = _from_source(source, name, recipe)
    if starter:
        write_starting_recipe(starter, recipe, prepared.recipe)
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


def _open(recipe: Recipe, data: Data | None) -> tuple[Source, str]:
    """The source, and what messages call it."""
    if recipe.source is not None:
        return open_source(recipe.source, recipe), str(recipe.source)
    if data is None or isinstance(data, str | PathLike):
        raise InputError("no source of shots is given; set data.source, or source in a recipe")
    return open_memory(data, recipe), "the data"


def _from_source(source: Source, name: str, recipe: Recipe) -> Prepared:
    resolved = resolve(recipe, source, name)
    provenance = Provenance(name, source.format, notes=list(source.notes))
    return Prepared(resolved, provenance, prepare_all(source, resolved, name, recipe.workers))


def _from_store(store: Store, recipe: Recipe) -> Prepared:
    source, name = StoreSource(store, recipe.machine), str(store.path)
    recipe = store.recipe.updated(recipe)
    rest = resolve(remaining(recipe, store), source, name)
    shots = itertools.chain(prepare_all(source, rest, name), store.excluded)
    return Prepared(overall(recipe, rest), store.provenance, shots)
