"""Finding recipes in files, and following one that starts from another."""

import contextlib
import re
from os import PathLike
from pathlib import Path
from typing import Any

from frnn.preprocess.overlay import as_adjustments, overlay
from frnn.preprocess.recipe import Recipe
from frnn.primitives.errors import InputError, suggest
from frnn.primitives.settings import Overrides, as_changes, load_settings, with_absolute_paths
from frnn.primitives.yaml_file import read_yaml

Data = str | PathLike[str] | Any
"""A path, or shots in memory: a pandas table, an xarray dataset or a mapping of arrays."""

_BUNDLED = Path(__file__).parent / "recipes"
_RECIPE_KEY = re.compile(rb"^(source|signals|recipe)\s*:", re.MULTILINE)
_LONGEST_CHAIN = 8


def recipe_for(data: Data, overrides: Overrides = ()) -> Recipe:
    """The recipe that `data` is, or else the default one pointed at it.

    Keys may be written as in a training configuration, after `data.`.
    """
    changes = {key.removeprefix("data."): value for key, value in as_changes(overrides).items()}
    changes = as_adjustments(changes)
    if not isinstance(data, str | PathLike):
        return load_settings(Recipe, {}, changes)
    path = Path(data)
    if not _is_recipe(path):
        return load_settings(Recipe, {"source": path}, changes)
    if {"data", "model", "training"} & read_yaml(path).values.keys():
        raise InputError(f"{path}: is a training configuration; give the shots, or a recipe")
    return load_settings(Recipe, path, changes)


def expand(recipe: Recipe) -> Recipe:
    """One recipe that names no other: those in `source` and `recipe`, with its own keys on top."""
    for _ in range(_LONGEST_CHAIN):
        if recipe.recipe:
            base, rest = _find(recipe.recipe), recipe.but(recipe=None)
        elif recipe.source and _is_recipe(recipe.source):
            base, rest = recipe.source, recipe.but(source=None)
        else:
            return with_absolute_paths(recipe)
        recipe = overlay(load_settings(Recipe, base), rest)
    raise InputError(f"{base}: recipes start from each other in a circle")


def _find(name: Path) -> Path:
    bundled = {path.stem: path for path in _BUNDLED.glob("*.yaml")}
    if name.is_file():
        return name
    if str(name) in bundled:
        return bundled[str(name)]
    hint = suggest(str(name), bundled) or f"; frnn comes with {', '.join(sorted(bundled))}"
    raise InputError(f"{name}: no such recipe{hint}")


def _is_recipe(path: Path) -> bool:
    if path.suffix in (".yaml", ".yml"):
        return True
    if not path.is_file():
        return False
    with contextlib.suppress(InputError, OSError), path.open("rb") as file:
        # A table's title may read "source: MAST" too, but then its rows are not YAML.
        return bool(_RECIPE_KEY.search(file.read(2**14)) and read_yaml(path))
    return False
