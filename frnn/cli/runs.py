"""Commands that train a run, apply it to shots and export it."""

import json
import logging
import math
import shlex
from importlib import resources
from pathlib import Path
from typing import Annotated, Literal

import typer

import frnn
from frnn.cli.arguments import (
    ConfigFile,
    Json,
    OptionalSource,
    Overrides,
    RunFolder,
    Source,
    echo_on_root,
    optional_source,
)
from frnn.primitives.errors import InputError

log = logging.getLogger(__name__)

_DEMO_SHOTS = 1000
_REPLAY_LINES = 20


def demo(out: Annotated[Path, typer.Option(help="The run folder.")] = Path("runs/demo")) -> None:
    """Simulate shots, train on them and write a report."""
    store = out / "simulated.h5"
    if not store.exists():
        log.info("simulating %s shots", f"{_DEMO_SHOTS:,}")
        frnn.simulate(_DEMO_SHOTS, store, profiles=False)
    with resources.as_file(resources.files(__package__) / "demo.yaml") as config:
        train(config, [f"data.source={store.absolute()}", f"out={out.absolute()}"])


def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train a predictor, or resume its training. Under mpirun, it uses every rank."""
    run = frnn.fit(config, overrides or ())
    echo_on_root(f"{run.describe()}\nreport: {run.report}")


def predict(
    run: RunFolder,
    source: Source,
    out: Annotated[Path, typer.Option(help="A .csv or .parquet file to write.")],
    overrides: Overrides = None,
) -> None:
    """Write the score and the alarm at every time step of every shot."""
    from frnn.primitives.outputs import TABLE_SUFFIXES, Outputs

    outputs = Outputs("frnn predict", ("shot", "time", "score", "alarm"), TABLE_SUFFIXES)
    paths = outputs.check(out)
    table = frnn.load_run(run).predict(source, overrides or ())
    outputs.write_table(paths, table)
    alarms = table.groupby([name for name in ("machine", "shot") if name in table]).alarm.any()
    typer.echo(f"alarms in {alarms.sum():,} of {len(alarms):,} shots\nscores: {out}")


def evaluate(
    run: RunFolder,
    source: OptionalSource = None,
    overrides: Overrides = None,
    report: Annotated[Path | None, typer.Option(help="A new .html report on SOURCE.")] = None,
    as_json: Json = False,
) -> None:
    """Evaluate a run on labelled shots, at its tuned threshold."""
    source, overrides = optional_source(source, overrides)
    loaded = frnn.load_run(run)
    metrics = loaded.evaluate(source, overrides, report)
    if as_json:
        typer.echo(json.dumps(metrics, indent=2))
        return
    typer.echo(loaded.describe(metrics))
    if report or source is None:
        typer.echo(f"report: {report or loaded.report}")


def export(
    run: RunFolder,
    out: Annotated[Path, typer.Option(help="The folder to write.")],
    overrides: Overrides = None,
    format: Literal["c", "onnx"] = "c",
    name: Annotated[str, typer.Option(help="The prefix of file names and C symbols.")] = "frnn",
    machine: Annotated[str | None, typer.Option(help="The machine that it will run on.")] = None,
    delay: Annotated[
        bool, typer.Option("--delay", help="Delay samples by their latency, for recorded shots.")
    ] = False,
) -> None:
    """Write a run's predictor, or the controller of `frnn control`, as C or ONNX."""
    if (run / "control.json").exists():
        from frnn.control.export import export_control

        if overrides or machine or delay:
            raise InputError(f"{run}: a controller takes no overrides, --machine or --delay")
        written = export_control(run, out, format, name)
    else:
        written = frnn.load_run(run).export(
            out, overrides or (), format=format, name=name, machine=machine, delay=delay
        )
    if format == "c":
        typer.echo(f"header: {written}\ncheck it: make -C {shlex.quote(str(out))} test bench")
    else:
        typer.echo(f"model: {written}")


def replay(
    run: RunFolder,
    shot: Annotated[str, typer.Option(help="The shot: NUMBER or MACHINE:NUMBER.")],
    source: OptionalSource = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Stream one shot sample by sample, and show its score and alarm."""
    from frnn.evaluate.rules import UNARMED

    source, overrides = optional_source(source, overrides)
    loaded = frnn.load_run(run)
    table = loaded.replay(shot, source, overrides)
    if as_json:
        typer.echo(table.to_json(orient="records", indent=2))
        return
    alarm = table.alarm.idxmax() if table.alarm.any() else None
    shown = {*range(0, len(table), math.ceil(len(table) / _REPLAY_LINES)), len(table) - 1, alarm}
    typer.echo(f"{'time (s)':>10} {'score':>10}")
    for step, row in table[table.index.isin(shown)].iterrows():
        score = "unarmed" if row.score == UNARMED else f"{row.score:.4f}"
        state = "  on" if row.alarm else ""
        mark = "  <- alarm" if step == alarm else state
        typer.echo(f"{row.time:10g} {score:>10}{mark}")
    outcome = "no alarm" if alarm is None else f"alarm at {table.time[alarm]:g} s"
    typer.echo(f"{outcome}; threshold {loaded.threshold:.4g}, last step {table.time.iloc[-1]:g} s")
