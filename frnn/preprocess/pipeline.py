"""From any SOURCE (a store, a recipe, or data in a known format) to shots on the grid."""

import contextlib
import itertools
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from frnn.preprocess.infer import resolve, wanted_names
from frnn.preprocess.layers import Data, expand, overlay
from frnn.preprocess.prepare import Exclusion, class_of, prepare
from frnn.preprocess.recipe import Recipe, ResolvedRecipe
from frnn.preprocess.store import STORE, Provenance, Store, write_store
from frnn.preprocess.store_source import StoreSource, held_as_wanted, overall, remaining
from frnn.preprocess.transfer import follows, transfer
from frnn.primitives.errors import InputError
from frnn.primitives.shot import RawShot, Shot, ShotId
from frnn.primitives.threads import in_threads
from frnn.sources import labelled, open_memory, open_source
from frnn.sources.source import MemorySource, Source

_SHOTS_PER_TASK, _TASKS_PER_ROUND = 8, 4
_SHOTS_WORTH_A_WORKER, _MOST_WORKERS = 100, 16


def prepare_all(
    source: Source, recipe: ResolvedRecipe, place: str, workers: int | None = None
) -> Iterator[Shot | Exclusion]:
    """Only a few shots a worker are in memory at once, however many there are.

    A source that is already in memory, such as a table, gains nothing from workers and gets none.
    """
    if not getattr(source, "per_shot", False) or workers == 1:
        return (_prepare_one(source, shot, recipe, place) for shot in source.shots)
    return _in_parallel(source, recipe, place, workers)


def _in_parallel(
    source: Source, recipe: ResolvedRecipe, place: str, workers: int | None
) -> Iterator[Shot | Exclusion]:
    import joblib

    shots = source.shots
    worthwhile = min(len(shots) // _SHOTS_WORTH_A_WORKER, joblib.cpu_count(), _MOST_WORKERS)
    workers = workers or max(1, worthwhile)
    tasks = [shots[at : at + _SHOTS_PER_TASK] for at in range(0, len(shots), _SHOTS_PER_TASK)]
    size = workers * _TASKS_PER_ROUND
    with joblib.Parallel(workers, return_as="generator", batch_size=1, max_nbytes=None) as pool:
        # In rounds, since the pool would otherwise run ahead of a slow writer without limit.
        for at in range(0, len(tasks), size):
            work = joblib.delayed(_prepare_some)
            done = pool(work(source, some, recipe, place) for some in tasks[at : at + size])
            for shot in [shot for some in done for shot in some]:
                if isinstance(shot, InputError):
                    raise shot
                yield shot


def _prepare_some(
    source: Source, shots: Sequence[ShotId], recipe: ResolvedRecipe, place: str
) -> list[Shot | Exclusion | InputError]:
    """An error is handed back in its turn, so that the same one is reported for any workers."""
    try:
        return [_prepare_one(source, shot, recipe, place) for shot in shots]
    except InputError as error:
        return [error]


def _prepare_one(
    source: Source, shot: ShotId, recipe: ResolvedRecipe, place: str
) -> Shot | Exclusion:
    raw = None
    try:
        raw = source.read(shot, wanted_names(recipe.signals))
        return prepare(raw, recipe)
    except InputError as error:
        if recipe.unreadable == "skip":
            kind = class_of(raw.label) if raw else "unknown"
            return Exclusion(shot, kind, "unreadable", str(error))
        cause = f"{place}, {shot}: {error}" if raw else error  # a reader names the place itself
        raise InputError(f"{cause} (unreadable=skip would leave this shot out)") from error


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
            part = stack.enter_context(open_shots(transfer(first.recipe, given, first.machines)))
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
