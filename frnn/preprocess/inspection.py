"""Looking at what a source holds, and writing a recipe to start from."""

import os
from pathlib import Path
from typing import Any

import yaml

from frnn.preprocess.pipeline import from_source, open_raw, temporary_store
from frnn.preprocess.prepare import Exclusion
from frnn.preprocess.recipe import Recipe, ResolvedRecipe
from frnn.preprocess.recipe_files import Data, expand
from frnn.preprocess.store import STORE
from frnn.preprocess.summary import summarise, summarise_store
from frnn.primitives.errors import InputError
from frnn.primitives.files import write_text
from frnn.primitives.shot import Label, ShotId
from frnn.sources import Source

_ADVICE = """\
# Remove the signals that you do not want. Each of the rest may be given, for example,
#   {aliases: [Ip], unit: A, absolute: true, valid: [0, 5e6], latency: 0.002}
# and new ones derived:
#   ip_change: {derive: {op: difference, of: ip, over: 0.01}}
# To cut shots to the time that the plasma lasts:
#   window: {signal: ip, threshold: 1e5}
"""


def inspect_source(recipe: Recipe, data: Data, starter: Path | None = None) -> dict[str, Any]:
    """A summary of what is there: a store's shots, or all of a source's before any is left out."""
    recipe = expand(recipe)
    if recipe.source and STORE.describes(recipe.source):
        with temporary_store(recipe) as store:
            found, summary = store.recipe, summarise_store(store)
    else:
        source, name = open_raw(recipe, data)
        prepared = from_source(source, name, recipe)
        found = prepared.recipe
        summary = summarise(*_labels(source, recipe), found, prepared.provenance)
    if starter:
        _write_starting_recipe(starter, recipe, found)
    return summary


def _labels(source: Source, recipe: Recipe) -> tuple[dict[ShotId, Label | None], list[Exclusion]]:
    labels, unreadable = {}, []
    for shot in source.shots:
        try:
            labels[shot] = source.read(shot, wanted=()).label
        except InputError as error:
            if recipe.unreadable == "refuse":
                raise
            unreadable.append(Exclusion(shot, "unknown", "unreadable", str(error)))
    return labels, unreadable


def _write_starting_recipe(path: Path, given: Recipe, found: ResolvedRecipe) -> None:
    """What the user `given` set, with the time step, signals and units that were `found`."""
    if path.exists():
        raise InputError(f"{path}: exists; it was left alone")
    keys = given.model_dump(mode="json", exclude_defaults=True) | {"dt": found.dt}
    if given.source:
        keys["source"] = os.path.relpath(given.source, path.resolve().parent)
    if given.labels:
        keys["labels"] = [os.path.relpath(file, path.resolve().parent) for file in given.labels]
    keys["signals"] = keys.pop("signals", None) or {
        signal.name: {"unit": signal.unit} if signal.unit else {} for signal in found.layout
    }
    text = yaml.safe_dump(keys, sort_keys=False, allow_unicode=True, default_flow_style=None)
    write_text(path, _ADVICE + text)
