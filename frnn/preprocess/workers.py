"""Reading and preparing a source's shots, in order, in this process or in several."""

from collections.abc import Iterator, Sequence

from frnn.preprocess.prepare import Exclusion, class_of, prepare
from frnn.preprocess.recipe import ResolvedRecipe
from frnn.preprocess.survey import wanted_names
from frnn.primitives.errors import InputError
from frnn.primitives.shot import Shot, ShotId
from frnn.sources.source import Source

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
