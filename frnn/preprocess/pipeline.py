"""From any SOURCE (a store, a recipe, or data in a known format) to shots on the grid."""

import contextlib
import itertools
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from frnn.preprocess.adapt import adapt, follows
from frnn.preprocess.overlay import overlay
from frnn.preprocess.prepare import Exclusion, prepare
from frnn.preprocess.recipe import Recipe, ResolvedRecipe
from frnn.preprocess.recipe_files import Data, expand
from frnn.preprocess.store import STORE, Provenance, Store, write_store
from frnn.preprocess.store_source import StoreSource, held_as_wanted, overall, remaining
from frnn.preprocess.survey import resolve
from frnn.preprocess.workers import prepare_all
from frnn.primitives.errors import InputError
from frnn.primitives.shot import RawShot, Shot, ShotId
from frnn.primitives.threads import in_threads
from frnn.sources import labelled, open_memory, open_source
from frnn.sources.memory import MemorySource
from frnn.sources.source import Source


@dataclass(frozen=True)
class Prepared:
    """Shots that are resampled as they are iterated over, once."""

    recipe: ResolvedRecipe
    provenance: Provenance
    shots: Iterable[Shot | Exclusion]
    machines: Collection[str] = ()
    home: Collection[str] | None = None
    """As in `Store`."""

    def save(self, path: Path) -> None:
        """Replaces only a store that could be made again: of this source, or of a simulation."""
        source = self.recipe.source
        if source and path.exists() and path.samefile(source):
            raise InputError(f"{path}: is the source, which is never written to")
        if STORE.describes(path):
            with Store(path) as store:
                earlier, origin = store.recipe.source, store.provenance
            if earlier != source and not origin.simulated:
                made_of = earlier or origin.source
                raise InputError(f"{path}: holds the shots of {made_of}; it was left alone")
        write_store(path, self.shots, self.recipe, self.provenance, self.home)


@contextlib.contextmanager
def open_shots(recipe: Recipe, data: Data | None = None) -> Iterator[Prepared]:
    """The shots of the recipe's source, or if it has none, of `data` in memory."""
    recipe = expand(recipe)
    if recipe.source and STORE.describes(recipe.source):
        with Store(recipe.source) as store:
            yield _from_store(store, recipe)
    else:
        yield from_source(*open_raw(recipe, data), recipe)


def open_as_store(
    recipe: Recipe, scratch: Path, others: Sequence[Path] = (), data: Data | None = None
) -> Store:
    """The recipe's source if that is a store with nothing left to do, else a new one at `scratch`.

    The shots of `others` are made into the same signals, and follow.
    """
    recipe = expand(recipe)
    if recipe.source and STORE.describes(recipe.source) and not others:
        with Store(recipe.source) as store:
            names = held_as_wanted(store, overlay(store.recipe, recipe))
        if names:
            return Store(recipe.source, names)
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(open_shots(recipe, data))
        parts, home = [first], set(first.machines)
        for given in (expand(Recipe(source=other)) for other in others):
            part = stack.enter_context(open_shots(adapt(first.recipe, given, first.machines)))
            parts.append(part)
            if follows(first.recipe, given, first.machines, part.recipe):
                home.update(part.machines)
        replace(_joined(*parts), home=home if others else None).save(scratch)
    return Store(scratch)


@contextlib.contextmanager
def temporary_store(recipe: Recipe, data: Data | None = None) -> Iterator[Store]:
    """For work that needs shots in any order."""
    with (
        tempfile.TemporaryDirectory(prefix="frnn-") as scratch,
        open_as_store(recipe, Path(scratch, "store.h5"), data=data) as store,
    ):
        yield store


def open_raw(recipe: Recipe, data: Data | None) -> tuple[Source, str]:
    """A source that is no store, and what messages call it."""
    if recipe.source is not None:
        return open_source(recipe.source, recipe), str(recipe.source)
    if data is None or isinstance(data, str | PathLike):
        raise InputError("no source of shots is given; set data.source, or source in a recipe")
    return open_memory(data, recipe), "the data"


def from_source(source: Source, name: str, recipe: Recipe) -> Prepared:
    resolved = resolve(recipe, source, name)
    provenance = Provenance(name, source.format, notes=list(source.notes))
    shots = prepare_all(source, resolved, name, recipe.workers)
    return Prepared(resolved, provenance, shots, {shot.machine for shot in source.shots})


def from_simulation(shots: Iterator[RawShot], dt: float, description: str) -> Prepared:
    """Simulated shots are alike, so the first one shows what the rest hold."""
    first = next(shots)
    recipe = resolve(Recipe(dt=dt), MemorySource([first]), description)
    prepared = in_threads(lambda shot: prepare(shot, recipe), itertools.chain([first], shots))
    return Prepared(recipe, Provenance(description, "simulation", simulated=True), prepared)


def _from_store(store: Store, asked: Recipe) -> Prepared:
    recipe = overlay(store.recipe, asked)
    rest = remaining(recipe, store)
    again = from_source(labelled(StoreSource(store, rest), rest), str(store.path), rest)
    provenance = replace(store.provenance, notes=again.provenance.notes)
    shots = itertools.chain(again.shots, store.excluded)
    return Prepared(overall(recipe, again.recipe), provenance, shots, again.machines)


def _joined(*parts: Prepared) -> Prepared:
    origins = [part.provenance for part in parts]
    provenance = Provenance(
        source=" and ".join(origin.source for origin in origins),
        format=" and ".join(origin.format for origin in origins),
        simulated=any(origin.simulated for origin in origins),
        notes=[note for origin in origins for note in origin.notes],
    )
    return Prepared(parts[0].recipe, provenance, _each_once(parts))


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
