"""Loading recipes, and laying one over another."""

import contextlib
import re
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from frnn.preprocess.recipe import Recipe, ResolvedRecipe, SignalRecipe
from frnn.primitives.errors import InputError, suggest
from frnn.primitives.settings import Overrides, as_changes, load_settings, with_absolute_paths
from frnn.primitives.yaml_file import read_yaml

Signals = dict[str, SignalRecipe]

_OPEN_WHEN_NULL = ("source", "recipe", "machine", "dt", "signals", "workers")
_SECTIONS = ("window", "columns", "quench")
_KEY_OF_A_SIGNAL = re.compile(r"^(data\.)?signals\.")


def overlay(base: Recipe, top: Recipe, **changes: Any) -> Recipe:
    """`base` with whatever was set in `top`, key by key, and then with `changes`.

    Where `top` names signals, those are kept; the others stay defined, in case they are needed.
    """
    below, above = _given(base), _given(top)
    keys = below | above
    for section in _SECTIONS:
        if below.get(section) and above.get(section):
            keys[section] = below[section] | above[section]
    keys["adjust"] = merged(base.adjust, top.adjust)
    if top.signals:
        known = _adjusted(base.signals or {}, base.adjust)
        keys["signals"], keys["adjust"] = _selected(known, top.signals), top.adjust
    return Recipe.model_validate(keys | changes)


def merged(below: Mapping[str, SignalRecipe], above: Mapping[str, SignalRecipe]) -> Signals:
    """The signals of both. One that is in both has the keys of each, with `above` winning."""
    signals = dict(below)
    for name, how in above.items():
        name = spelling(name, signals)
        under = signals.get(name, how).model_dump(exclude_unset=True)
        signals[name] = SignalRecipe.model_validate(under | how.model_dump(exclude_unset=True))
    return signals


def in_use(recipe: Recipe, offered: Iterable[str] = ()) -> Signals:
    """The signals that are kept, in order, then those that they or the window rest on.

    A recipe that names none is about all that are `offered`. A name that nothing defines is a
    signal to be read as it is. Operands are respelt as their signals are.
    """
    chosen = recipe.signals or dict.fromkeys(offered, SignalRecipe())
    known = _adjusted(chosen, recipe.adjust)
    names = [name for name, how in known.items() if how.keep]
    names += [spelling(recipe.window.signal, known)] if recipe.window else []
    signals: Signals = {}
    for name in names:  # grows as operands are met
        if name not in signals:
            how = known.setdefault(name, SignalRecipe(keep=False))
            if how.derive:
                operands = tuple(spelling(operand, known) for operand in how.derive.of)
                how = how.but(derive=how.derive.but(of=operands))
                names += operands
            signals[name] = how
    for name, how in recipe.adjust.items():
        if spelling(name, signals) not in signals and (
            how.keep or spelling(name, chosen) not in chosen
        ):
            hint = suggest(name, chosen) or "; keep: true would add it"
            raise InputError(f"'{name}' is adjusted, but is not among the signals{hint}")
    return signals


def keeping(recipe: ResolvedRecipe, names: Iterable[str]) -> ResolvedRecipe:
    """The recipe of just these signals, in this order."""
    chosen = _selected(recipe.signals, dict.fromkeys(names, SignalRecipe()))
    return recipe.but(signals=in_use(recipe.but(signals=chosen)))


def spelling(name: str, signals: Iterable[str]) -> str:
    """How a signal is already spelt, since case never matters."""
    return next((known for known in signals if known.casefold() == name.casefold()), name)


def as_adjustments(changes: Mapping[str, Any]) -> dict[str, Any]:
    """An override of one signal, `signals.ip.latency=0.01`, must not unselect all the others."""
    return {_KEY_OF_A_SIGNAL.sub(r"\1adjust.", key): value for key, value in changes.items()}


def _given(recipe: Recipe) -> dict[str, Any]:
    keys = recipe.model_dump(include=set(Recipe.model_fields), exclude_unset=True)
    return {k: value for k, value in keys.items() if value is not None or k not in _OPEN_WHEN_NULL}


def _adjusted(known: Signals, changes: Signals) -> Signals:
    """Changing a signal does not make it an input. A new one is, if it is derived or says so."""
    new = {name: how for name, how in changes.items() if spelling(name, known) not in known}
    defaults = {name: SignalRecipe(keep=bool(how.derive)) for name, how in new.items()}
    return merged(known | defaults, changes)


def _selected(known: Signals, named: Signals) -> Signals:
    wanted = dict.fromkeys(named, SignalRecipe(keep=True, optional=False))
    unkept = {name: how.but(keep=False) for name, how in known.items()}
    signals = merged(merged(unkept, wanted), named)
    return {name: signals[name] for name in (spelling(key, signals) for key in named)} | signals


Data = str | PathLike[str] | Any
"""A path, or shots in memory: a pandas table, an xarray dataset or a mapping of arrays."""

_BUNDLED = Path(__file__).parent / "recipes"
_RECIPE_KEY = re.compile(rb"^(source|signals|recipe)\s*:", re.MULTILINE)
_LONGEST_CHAIN = 8


def load_recipe(data: Data, overrides: Overrides = ()) -> Recipe:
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
