"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from frnn.primitives.errors import InputError


def is_override(argument: Path) -> bool:
    """If a path is left out, the parser puts the first override in its place."""
    return "=" in str(argument) and not argument.exists()


def _refuse_override(config: Path) -> Path:
    if is_override(config):
        raise InputError(f"'{config}' is an override; name a configuration file first")
    return config


ConfigFile = Annotated[
    Path, typer.Argument(metavar="CONF", help="A YAML configuration.", callback=_refuse_override)
]
Source = Annotated[Path, typer.Argument(help="A store, a recipe, or shots in a known format.")]
Overrides = Annotated[list[str] | None, typer.Argument(help="Keys to set, as dotted.key=value.")]
StoreOut = Annotated[Path, typer.Option(help="The store to write.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON.")]
