"""Commands that cross-validate, compare, explain, sweep and learn a controller."""

import json
from pathlib import Path
from typing import Annotated

import typer

import frnn
from frnn.cli.arguments import (
    ConfigFile,
    Json,
    OptionalSource,
    Overrides,
    RunFolder,
    echo_on_root,
    optional_source,
)
from frnn.primitives.interruption import stop_at_once


def crossval(
    config: ConfigFile,
    overrides: Overrides = None,
    folds: Annotated[
        int | None, typer.Option(help="The number of folds: 5, or those of data.split.file.")
    ] = None,
    seeds: Annotated[int, typer.Option(help="Runs per fold, with seeds from `seed` up.")] = 1,
    as_json: Json = False,
) -> None:
    """Cross-validate, or resume doing so. Under mpirun, it uses every rank."""
    summary = frnn.crossval(config, overrides or (), folds=folds, seeds=seeds)
    from frnn.studies.crossval_folder import describe

    echo_on_root(json.dumps(summary, indent=2) if as_json else describe(summary))


def compare(
    runs: Annotated[list[Path], typer.Argument(help="Folders of runs or cross-validations.")],
    out: Annotated[
        list[Path] | None,
        typer.Option(help="A .csv, .md, .pdf, .svg, .png or .html file; may be repeated."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Compare predictors on the same test shots, with differences from the first."""
    from frnn.studies.compare import describe_comparison

    table = frnn.compare(*runs, out=out or ())
    if as_json:
        typer.echo(json.dumps(table.to_dict("records"), indent=2))
        return
    typer.echo(describe_comparison(table) + _written(out))


def explain(
    run: RunFolder,
    source: OptionalSource = None,
    overrides: Overrides = None,
    shot: Annotated[
        str | None, typer.Option(help="Explain this shot's alarm: NUMBER or MACHINE:NUMBER.")
    ] = None,
    out: Annotated[
        list[Path] | None, typer.Option(help="A .csv, .pdf, .svg or .png file; may be repeated.")
    ] = None,
) -> None:
    """Rank signals by permutation importance, or by occlusion before one shot's alarm."""
    source, overrides = optional_source(source, overrides)
    loaded = frnn.load_run(run)
    table = loaded.explain(source, overrides, shot=shot, out=out or ())
    kind = "simulated " if loaded.metrics["simulated"] else ""
    if shot is None:
        where = source or f"{kind}validation shots"
        title = f"permutation importance on {where}, as the area lost without each signal:"
    else:
        first = table.iloc[0]
        moment = "the alarm" if first["alarm"] else "no alarm; the peak"
        title = f"{kind}shot {shot}: {moment} at {first['time']:g} s, score {first['score']:.3f}"
        table = table[["signal", "drop", "since"]]
    text = table.to_string(index=False, float_format="{:.3f}".format, na_rep="")
    typer.echo(f"{title}\n{text}{_written(out)}")


def sweep(config: ConfigFile, overrides: Overrides = None, as_json: Json = False) -> None:
    """Search for hyperparameters, or resume or join a search."""
    with stop_at_once():
        result = frnn.run_sweep(config, overrides or ())
        trials = json.loads(result.table.to_json(orient="records", double_precision=15))
        summary = {"best": result.best and str(result.best), "trials": trials}
        echo_on_root(json.dumps(summary, indent=2) if as_json else repr(result))


def control(config: ConfigFile, overrides: Overrides = None, as_json: Json = False) -> None:
    """Train a policy that avoids simulated disruptions, and compare it with three references."""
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


def _written(paths: list[Path] | None) -> str:
    return "".join(f"\nwritten: {path}" for path in paths or ())
