"""Commands that make or look at shots."""

import json
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

import frnn
from frnn.cli.arguments import Json, Overrides, Source, StoreOut


def simulate(
    shots: Annotated[int, typer.Option(help="How many.")],
    out: StoreOut,
    machine: Annotated[str, typer.Option(help="large or small.")] = "large",
    seed: int = 0,
    dt: Annotated[float, typer.Option(help="Seconds between samples.")] = 0.005,
    profiles: bool = True,
) -> None:
    """Simulate shots of a reduced tokamak."""
    frnn.simulate(shots, out, machine=machine, seed=seed, dt=dt, profiles=profiles)
    _show(frnn.inspect(out))
    typer.echo(f"store: {out}")


def preprocess(source: Source, out: StoreOut, overrides: Overrides = None) -> None:
    """Resample shots causally into a store."""
    _show(frnn.inspect(frnn.make_store(source, out, overrides or ())))
    typer.echo(f"store: {out}")


def inspect(
    source: Source,
    overrides: Overrides = None,
    write_recipe: Annotated[Path | None, typer.Option(help="A recipe to start from.")] = None,
    as_json: Json = False,
) -> None:
    """Say what a source holds."""
    summary = frnn.inspect(source, overrides or (), write_recipe=write_recipe)
    if as_json:
        typer.echo(json.dumps(summary, indent=2))
    else:
        _show(summary)


def _show(summary: Mapping[str, Any]) -> None:
    from frnn.preprocess.summary import describe_exclusions, describe_shots

    def signal(name: str) -> str:
        channels, unit = summary["profiles"].get(name), summary["units"].get(name)
        return name + f" x{channels}" * bool(channels) + f" [{unit}]" * bool(unit)

    lines = [
        ("source", f"{summary['source']} ({summary['format']})"),
        ("data", describe_shots(summary)),
        ("machines", ", ".join(f"{name} ({n:,})" for name, n in summary["machines"].items())),
        ("signals", ", ".join(map(signal, summary["signals"]))),
        *(("note", note) for note in summary["notes"]),
        ("left out", describe_exclusions(summary["excluded"])),
    ]
    for title, text in lines:
        if text:
            wrapped = textwrap.wrap(
                f"{title}: {text}",
                100,
                subsequent_indent="  ",
                break_long_words=False,
                break_on_hyphens=False,
            )
            typer.echo("\n".join(wrapped))
