"""Finding recipes, and laying one over another."""

import contextlib
import re
from os import PathLike
from pathlib import Path
from typing import Any

from frnn.preprocess.recipe import Recipe, ResolvedRecipe, SignalRecipe
from frnn.preprocess.store import STORE, Store
from frnn.preprocess.store_source import is_transformed
from frnn.primitives.errors import InputError, suggest
from frnn.primitives.settings import Overrides, as_changes, load_settings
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
    if not isinstance(data, str | PathLike):
        return load_settings(Recipe, {}, changes)
    path = Path(data)
    return load_settings(Recipe, path if _is_recipe(path) else {"source": path}, changes)


def expand(recipe: Recipe) -> Recipe:
    """One recipe that names no other: those in `source` and `recipe`, with its own keys on top."""
    for _ in range(_LONGEST_CHAIN):
        if recipe.recipe:
            base, rest = _find(recipe.recipe), recipe.model_copy(update={"recipe": None})
        elif recipe.source and _is_recipe(recipe.source):
            base, rest = recipe.source, recipe.model_copy(update={"source": None})
        else:
            paths = {"source": recipe.source and recipe.source.resolve()}
            return recipe.model_copy(update=paths)
        recipe = load_settings(Recipe, base).updated(rest)
    raise InputError(f"{base}: recipes start from each other in a circle")


def adapt(trained: ResolvedRecipe, given: Recipe) -> Recipe:
    """A predictor's signals, units and time step, made from another source as `given` says.

    Where that source is a store, its own recipe knows best how it made its signals.
    """
    theirs = dict(given.signals or {})
    if given.source and STORE.describes(given.source):
        with Store(given.source) as store:
            made = store.recipe.signals
        theirs = {name: how for name, how in made.items() if is_transformed(how)} | theirs
    foreign = given.machine not in (None, trained.machine)
    signals = {name: how.model_copy(update={"keep": False}) for name, how in theirs.items()}
    for name, ours in trained.signals.items():
        inherited = ours.model_copy(update={"max_age": None}) if foreign else ours
        how = theirs[name] if theirs.get(name, SignalRecipe()) != SignalRecipe() else inherited
        fixed = {"unit": ours.unit or how.unit, "channels": ours.channels, "keep": ours.keep}
        signals[name] = how.model_copy(update=fixed)
    # Labels are those of the shots that training used, and ways of reading those of their machine.
    base = Recipe() if foreign else trained.model_copy(update={"source": None, "labels": ()})
    recipe = base.updated(given)
    whole = recipe.model_copy(update={"signals": signals, "dt": trained.dt})
    return whole.updated(Recipe(signals=trained.kept))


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
