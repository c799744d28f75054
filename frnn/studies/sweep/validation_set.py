"""The shots on which all trials are judged, and the configurations that keep to them."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from frnn.config import Config
from frnn.predictor.folder import digest
from frnn.preprocess.layers import expand
from frnn.preprocess.pipeline import open_as_store
from frnn.preprocess.recipe import Recipe
from frnn.preprocess.splits import Splits, split_shots
from frnn.primitives.errors import InputError
from frnn.primitives.settings import Settings


def with_data(config: Config, **keys: Any) -> Config:
    return config.but(data=config.data.but(**keys))


def reading(config: Config, recipe: Recipe, store: Path) -> Config:
    """With a store that follows `recipe`, in place of the sources that it was made from."""
    keys = {name: getattr(recipe, name) for name in Recipe.model_fields}
    if store != recipe.source:
        keys["staged"] = None  # a copy of the source, so not of this store
    return with_data(config, **keys | {"source": store, "others": ()})


def on_the_sweeps_shots(config: Config, data: str | None, validation: str) -> Config:
    """A trial's configuration, reading a store whose shots have proved to be the sweep's.

    `data` is None if the trial has a recipe of its own, and so a store of its own.
    """
    recipe, own = expand(config.data), config.out / "shots.h5"
    own.unlink(missing_ok=True)
    with open_as_store(recipe, own, config.data.others) as store:
        splits = split_shots(store.entries, config.data.split, config.seed)
        if data not in (None, digest(splits)):
            raise InputError(f"{recipe.source}: its shots have changed since the sweep began")
        if validation != labels_digest(splits):
            raise InputError(
                "its recipe leaves out or relabels some of the sweep's validation shots, "
                "so it could not be compared with the other trials"
            )
        return reading(config, store.recipe.but(source=recipe.source), store.path)


def labels_digest(splits: Splits) -> str:
    labels = [(*shot.id, shot.label and shot.label.disruption) for shot in splits["validation"]]
    return hashlib.sha256(repr(sorted(labels)).encode()).hexdigest()


def files_digest(config: Config) -> str:
    """Of what preprocessing starts from, without reading it."""
    content = hashlib.sha256()
    others = (Recipe(source=other) for other in config.data.others)
    for recipe in map(expand, (config.data, *others)):
        keys = set(Recipe.model_fields) - {"workers"}
        content.update(recipe.model_dump_json(include=keys, exclude_unset=True).encode())
        for path in _paths([getattr(recipe, key) for key in sorted(keys)]):
            for file in filter(Path.is_file, [path, *sorted(path.rglob("*"))]):
                status = file.stat()
                content.update(repr((file, status.st_size, status.st_mtime_ns)).encode())
    return content.hexdigest()


def _paths(value: Any) -> Iterator[Path]:
    if isinstance(value, Path):
        yield value
    elif isinstance(value, list | tuple | Settings):
        for part in value:
            yield from _paths(part)
