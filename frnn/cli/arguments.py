"""Arguments and printing that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from frnn.primitives.errors import InputError


def _is_override(argument: Path) -> bool:
    """If a path is left out, the parser puts the first override in its place."""
    return "=" in str(argument) and not argument.exists()


def _refuse_override(config: Path) -> Path:
    if _is_override(config):
        raise InputError(f"'{config}' is an override; name a configuration file first")
    return config


ConfigFile = Annotated[
    Path, typer.Argument(metavar="CONF", help="A YAML configuration.", callback=_refuse_override)
]
Source = Annotated[Path, typer.Argument(help="A store, a recipe, or shots in a known format.")]
OptionalSource = Annotated[
    Path | None, typer.Argument(help="Shots to read; by default, the run's own.")
]
RunFolder = Annotated[Path, typer.Argument(help="The folder of a finished run.")]
Overrides = Annotated[list[str] | None, typer.Argument(help="Keys to set, as dotted.key=value.")]
StoreOut = Annotated[Path, typer.Option(help="The store to write.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON.")]


def optional_source(
    source: Path | None, overrides: list[str] | None
) -> tuple[Path | None, list[str]]:
    """Return the source and the overrides as they were meant, if SOURCE was left out."""
    if source and _is_override(source):
        return None, [str(source), *(overrides or ())]
    return source, overrides or []


def echo_on_root(text: str) -> None:
    """Print once, however many MPI ranks run the command."""
    from frnn.hardware.world import join_world

    with join_world() as world:
        if world.is_root:
            typer.echo(text)
