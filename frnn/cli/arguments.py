"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Source = Annotated[Path, typer.Argument(help="A store, a recipe, or shots in a known format.")]
RunFolder = Annotated[Path, typer.Argument(help="The folder of a finished run.")]
Overrides = Annotated[list[str] | None, typer.Argument(help="Each as dotted.key=value.")]
StoreOut = Annotated[Path, typer.Option(help="The store to write.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON alone.")]


def optional_source(
    source: Path | None, overrides: list[str] | None
) -> tuple[Path | None, list[str]]:
    """Where SOURCE is left out, the parser puts the first override in its place."""
    if source and "=" in str(source) and not source.exists():
        return None, [str(source), *(overrides or ())]
    return source, overrides or []
