"""A recipe to start from, written from what a source holds."""

import os
from pathlib import Path

import yaml

from frnn.preprocess.recipe import Recipe, ResolvedRecipe
from frnn.primitives.errors import InputError
from frnn.primitives.files import write_text

_ADVICE = """\
# Remove the signals that you do not want. Each of the rest may be given, for example,
#   {aliases: [Ip], unit: A, absolute: true, valid: [0, 5e6], latency: 0.002}
# and new ones derived:
#   ip_change: {derive: {op: difference, of: ip, over: 0.01}}
# To cut shots to the time that the plasma lasts:
#   window: {signal: ip, threshold: 1e5}
"""


def write_starting_recipe(path: Path, given: Recipe, found: ResolvedRecipe) -> None:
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
