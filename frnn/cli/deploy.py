"""Commands that take a run towards a control system."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

import frnn
from frnn.cli.arguments import Json, Overrides, RunFolder, optional_source
from frnn.primitives.errors import InputError

_LINES = 20


def export(
    run: RunFolder,
    out: Annotated[Path, typer.Option(help="The folder to write.")],
    overrides: Overrides = None,
    format: Literal["c", "onnx"] = "c",
    name: Annotated[str, typer.Option(help="Begins every file's name and C symbol.")] = "frnn",
    machine: Annotated[str | None, typer.Option(help="Whose statistics to use.")] = None,
    delay: Annotated[
        bool, typer.Option("--delay", help="Hold samples back by their latency, as for recordings.")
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
    shot: Annotated[str, typer.Option(help="Its number, or MACHINE:NUMBER.")],
    source: Annotated[Path | None, typer.Argument(help="Shots; else the run's own.")] = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Feed one shot sample by sample, and show the score and the alarm as they come."""
    from frnn.evaluate.alarms import UNARMED

    source, overrides = optional_source(source, overrides)
    loaded = frnn.load_run(run)
    table = loaded.replay(shot, source, overrides)
    if as_json:
        typer.echo(table.to_json(orient="records", indent=2))
        return
    alarm = table.alarm.idxmax() if table.alarm.any() else None
    shown = {*range(0, len(table), -(-len(table) // _LINES)), len(table) - 1, alarm}
    typer.echo(f"{'time (s)':>10} {'score':>10}")
    for step, row in table[table.index.isin(shown)].iterrows():
        score = "unarmed" if row.score == UNARMED else f"{row.score:.4f}"
        mark = "  <- alarm" if step == alarm else "  on" * row.alarm
        typer.echo(f"{row.time:10g} {score:>10}{mark}")
    outcome = "no alarm" if alarm is None else f"alarm at {table.time[alarm]:g} s"
    typer.echo(f"{outcome}; threshold {loaded.threshold:.4g}, last step {table.time.iloc[-1]:g} s")
