"""Commands that cross-validate, compare and explain."""

import json
from pathlib import Path
from typing import Annotated

import typer

import frnn
from frnn.cli.arguments import Json, Overrides
from frnn.primitives.errors import InputError


def crossval(
    config: Annotated[Path, typer.Argument(metavar="CONF", help="A YAML configuration.")],
    overrides: Overrides = None,
    folds: Annotated[
        int | None, typer.Option(help="By default 5, or those of data.split.file.")
    ] = None,
    seeds: Annotated[int, typer.Option(help="Runs a fold, counting up from `seed`.")] = 1,
    as_json: Json = False,
) -> None:
    """Train and test once for each fold and seed, or resume; on many ranks under mpirun."""
    from frnn.parallel.world import join_world

    if "=" in str(config) and not config.exists():
        raise InputError(f"'{config}' is an override; name a configuration file first")
    summary = frnn.crossval(config, overrides or (), folds=folds, seeds=seeds)
    from frnn.analysis.crossval_summary import describe

    with join_world() as world:
        if world.is_root:
            typer.echo(json.dumps(summary, indent=2) if as_json else describe(summary))
