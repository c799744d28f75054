"""Arguments that several commands share."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

from frnn.primitives.errors import InputError


def is_override(argument: str | Path) -> bool:
    """If a path is left out, the parser puts the first override in its place."""
    return bool(re.match(r"[^/.=]+(\.[^=]*)?=", str(argument))) and not os.path.lexists(argument)


def config_and_overrides(first: str, rest: list[str] | None) -> tuple[Path | None, list[str]]:
    """Return the path and the overrides as they were meant. Keys alone do, if they name shots."""
    if not is_override(first):
        return Path(first), rest or []
    overrides = [first, *(rest or ())]
    if not any(text.removeprefix("set.").startswith(("data", "base")) for text in overrides):
        raise InputError(f"'{first}' is an override; name the shots or a configuration file first")
    return None, overrides


def _refuse_override(config: Path) -> Path:
    if is_override(config):
        raise InputError(f"'{config}' is an override; name a configuration file first")
    return config


ConfigFile = Annotated[
    Path, typer.Argument(metavar="CONF", help="A YAML configuration.", callback=_refuse_override)
]
ConfigOrSource = Annotated[
    str,
    typer.Argument(
        metavar="SOURCE|CONF",
        help="Shots, a store or a recipe, which means preset=auto; or a YAML configuration.",
    ),
]
Source = Annotated[Path, typer.Argument(help="A store, a recipe, or shots in a known format.")]
Overrides = Annotated[list[str] | None, typer.Argument(help="Keys to set, as dotted.key=value.")]
StoreOut = Annotated[Path, typer.Option(help="The store to write.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON.")]
