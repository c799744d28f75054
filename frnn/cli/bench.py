"""Commands that measure speed."""

import json
from typing import Annotated, Literal

import typer

from frnn.cli.arguments import Json

app = typer.Typer(help="Measure speed beside the peers.", no_args_is_help=True)


@app.command()
def step(
    layers: Annotated[int, typer.Option(min=1)] = 2,
    width: Annotated[int, typer.Option(min=1)] = 200,
    batch: Annotated[int, typer.Option(min=1)] = 128,
    length: Annotated[int, typer.Option(min=1)] = 128,
    precision: Literal["auto", "fp32", "fp16", "bf16"] = "auto",
    loop: Literal["auto", "fused", "scan"] = "auto",
    as_json: Json = False,
) -> None:
    """Time one training step beside PyTorch and stock Flax."""
    from frnn.bench.step import bench_step

    result = bench_step(
        layers=layers, width=width, batch=batch, length=length, precision=precision, loop=loop
    )
    if as_json:
        typer.echo(json.dumps(result, indent=2))
        return
    typer.echo(f"{layers} x {width} LSTM, batch {batch}, length {length}, on {result['device']}")
    for name, ms in {"frnn": result["ms"], **result["peers"]}.items():
        typer.echo(f"  {name:32} {ms:9.3f} ms  {ms / result['ms']:5.1f} x")


@app.command()
def preprocess(
    shots: Annotated[int, typer.Option(help="Also runs ten times as many.")] = 20,
    profiles: bool = True,
    as_json: Json = False,
) -> None:
    """Time FRNN-format text into the store, beside numpy.loadtxt, on one core."""
    from frnn.bench.preprocess import bench_preprocess

    result = bench_preprocess(shots, profiles=profiles)
    if as_json:
        typer.echo(json.dumps(result, indent=2))
        return
    for size in result["sizes"]:
        ours, theirs = size["frnn"]["cpu_s"], size["loadtxt"]["cpu_s"]
        typer.echo(
            f"{size['shots']:6,} shots: frnn {ours:.2f} s into the store, "
            f"loadtxt {theirs:.2f} s to parse; peak memory {size['peak_mb']:.0f} MB"
        )
    time, memory = result["time_growth"]["cpu"], result["memory_growth"]
    typer.echo(f"{result['speed']['cpu']:.2f} x as fast as loadtxt")
    typer.echo(f"ten times the shots cost {time:.1f} x the time and {memory:.2f} x the memory")
