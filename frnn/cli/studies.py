"""Commands that cross-validate, compare, explain, sweep and learn a controller."""

import json
from pathlib import Path
from typing import Annotated

import typer

import frnn
from frnn.cli.arguments import Json, Overrides, RunFolder, optional_source
from frnn.primitives.errors import InputError
from frnn.primitives.interruption import stop_at_once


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
    from frnn.hardware.world import join_world

    if "=" in str(config) and not config.exists():
        raise InputError(f"'{config}' is an override; name a configuration file first")
    summary = frnn.crossval(config, overrides or (), folds=folds, seeds=seeds)
    from frnn.studies.crossval_folder import describe

    with join_world() as world:
        if world.is_root:
            typer.echo(json.dumps(summary, indent=2) if as_json else describe(summary))


def compare(
    runs: Annotated[list[Path], typer.Argument(help="Folders of runs or cross-validations.")],
    out: Annotated[
        list[Path] | None,
        typer.Option(help="A .csv, .md, .pdf, .svg, .png or .html file; may be repeated."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Set predictors side by side on the same test shots, each paired with the first."""
    from frnn.studies.compare import describe_comparison

    table = frnn.compare(*runs, out=out or ())
    if as_json:
        typer.echo(json.dumps(table.to_dict("records"), indent=2))
        return
    typer.echo(describe_comparison(table) + _written(out))


def explain(
    run: RunFolder,
    source: Annotated[Path | None, typer.Argument(help="Shots; else the run's own.")] = None,
    overrides: Overrides = None,
    shot: Annotated[
        str | None, typer.Option(help="Explain this shot's alarm: NUMBER or MACHINE:NUMBER.")
    ] = None,
    out: Annotated[
        list[Path] | None, typer.Option(help="A .csv, .pdf, .svg or .png file; may be repeated.")
    ] = None,
) -> None:
    """Say which signals matter overall, or which drove one shot's alarm."""
    source, overrides = optional_source(source, overrides)
    loaded = frnn.load_run(run)
    table = loaded.explain(source, overrides, shot=shot, out=out or ())
    kind = "simulated " * loaded.metrics["simulated"]
    if shot is None:
        where = source or f"{kind}validation shots"
        title = f"area lost on {where} when a signal is borrowed from a clean shot:"
    else:
        first = table.iloc[0]
        moment = "the alarm" if first["alarm"] else "no alarm; the peak"
        title = f"{kind}shot {shot}: {moment} at {first['time']:g} s, score {first['score']:.3f}"
        table = table[["signal", "drop", "since"]]
    text = table.to_string(index=False, float_format="{:.3f}".format, na_rep="")
    typer.echo(f"{title}\n{text}{_written(out)}")


def _written(paths: list[Path] | None) -> str:
    return "".join(f"\nwritten: {path}" for path in paths or ())


def sweep(
    config: Annotated[Path, typer.Argument(metavar="CONF", help="A sweep's YAML configuration.")],
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Search for hyperparameters, or resume or join a search."""
    if "=" in str(config) and not config.exists():
        raise InputError(f"'{config}' is an override; name a sweep's configuration file first")
    with stop_at_once():
        from frnn.hardware.world import join_world

        result = frnn.run_sweep(config, overrides or ())
        trials = json.loads(result.table.to_json(orient="records", double_precision=15))
        summary = {"best": result.best and str(result.best), "trials": trials}
        with join_world() as world:
            if world.is_root:
                typer.echo(json.dumps(summary, indent=2) if as_json else repr(result))


def control(
    config: Annotated[Path, typer.Argument(metavar="CONF", help="A control configuration.")],
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Train a policy that avoids simulated disruptions, and judge it beside three references."""
    if "=" in str(config) and not config.exists():
        raise InputError(f"'{config}' is an override; name a control configuration file first")
    with stop_at_once():
        from frnn.control.folder import ControlFolder
        from frnn.control.job import run_control
        from frnn.control.metrics import describe
        from frnn.control.settings import load_control
        from frnn.hardware.startup import start_jax

        settings = load_control(config, overrides or ())
        start_jax("cpu")
        metrics = run_control(settings)
    report = ControlFolder(settings.out).report
    typer.echo(
        json.dumps(metrics, indent=2) if as_json else f"{describe(metrics)}\nreport: {report}"
    )
