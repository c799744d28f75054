"""The `frnn bench` commands, which measure speed."""

import json
import math
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from frnn.cli.arguments import Json, Overrides
from frnn.primitives.errors import InputError, suggest
from frnn.tools.bench import scratch_folder

Count = Annotated[int, typer.Option(min=1)]
Epochs = Annotated[int, typer.Option(min=2)]
Shots = Annotated[int, typer.Option(min=40, help="The number of shots to simulate.")]
Figures = Annotated[list[Path] | None, typer.Option(help="A .png, .svg or .pdf to draw.")]

_PARTS = ("measure", "project", "converge")


def step(
    cell: Annotated[Literal["lstm", "gru"], typer.Option("--type")] = "lstm",
    layers: Count = 2,
    width: Count = 200,
    batch: Count = 128,
    length: Count = 128,
    precision: Literal["auto", "fp32", "fp16", "bf16"] = "auto",
    loop: Literal["auto", "fused", "scan"] = "auto",
    profiles: Annotated[bool, typer.Option(help="Encode two profiles of 64 points too.")] = False,
    as_json: Json = False,
    ensemble: Count = 1,
    card: Annotated[
        Literal["a100"] | None,
        typer.Option("--as", help="Keep the fused kernels within the limits of this older card."),
    ] = None,
) -> None:
    """Time one training step beside PyTorch and stock Flax."""
    from frnn.tools.bench.step import Case, bench_steps

    case = Case(cell, layers, width, batch, length, precision, loop, profiles, ensemble, card)
    (result,) = bench_steps([case], with_flax=[case])
    network = f"{layers} x {width} {cell.upper()}{' with profiles' if profiles else ''}"
    network = f"{ensemble} members of {network}" if ensemble > 1 else network
    floors = {f"{name} floor": ms for name, ms in result["floors"].items()}
    times = {"frnn": result["ms"], **result["peers"], **floors}
    title = f"{network}, batch {batch}, length {length}, on {result['device']}"
    title += f" within the limits of an {card.upper()}" if card else ""
    lines = [f"  {name:32} {ms:9.3f} ms  {ms / result['ms']:6.2f} x" for name, ms in times.items()]
    size = f"{result['parameters']:,} parameters; the step uses {result['peak_mb']:,.1f} MB"
    _show(result, as_json, title, *lines, size)


def grid(out: Figures = None, as_json: Json = False) -> None:
    """Time the training step on a GPU for a table of shapes, beside PyTorch."""
    from frnn.primitives.outputs import FIGURE_SUFFIXES, Outputs
    from frnn.tools.bench.step import bench_grid, describe_grid, draw_grid

    outputs = Outputs("frnn bench grid", (), FIGURE_SUFFIXES)
    figures = outputs.check(out or ())
    result = bench_grid()
    _show(result, as_json, describe_grid(result))
    outputs.write_figure(figures, lambda: draw_grid(result))


def scoring(
    shots: Count = 1024,
    steps: Annotated[int, typer.Option(min=2)] = 4096,
    layers: Count = 2,
    width: Count = 200,
    as_json: Json = False,
) -> None:
    """Time the scoring of whole shots beside PyTorch."""
    from frnn.tools.bench.inference import bench_scoring

    result = bench_scoring(shots=shots, steps=steps, layers=layers, width=width)
    ours = f"frnn, {result['precision']}, {result['loop']}"
    times = {
        ours: result["ms"],
        f"frnn, fp32, {result['fp32_loop']}": result["fp32_ms"],
        **result["peers"],
    }
    lines = [f"  {name:32} {ms:9.1f} ms  {ms / result['ms']:5.1f} x" for name, ms in times.items()]
    title = f"{shots:,} shots of {steps:,} time steps, {layers} x {width} LSTM"
    _show(result, as_json, f"{title}, on {result['device']}", *lines)


def run(
    overrides: Overrides = None,
    shots: Shots = 4500,
    steps: Annotated[int, typer.Option(min=25, max=50_000, help="Mean shot length.")] = 20_000,
    epochs: Epochs = 15,
    layers: Count = 2,
    width: Count = 200,
    batch: Count = 128,
    store: Annotated[
        Path | None, typer.Option(help="A store to reuse; it is simulated if it does not exist.")
    ] = None,
    preset: Annotated[
        bool, typer.Option("--preset", help="Let the preset choose the network and its training.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Time each stage of `frnn train` on a JET-size store, against its floor.

    The work is fixed by --epochs, --layers, --width and --batch, and is repeated with memory for a
    tenth of the store. With --preset those four play no part, and overrides may set keys.
    """
    from frnn.tools.bench.runs import bench_preset, bench_run, make_large_store, preset_keys

    if overrides and not preset:
        raise InputError(f"'{overrides[0]}': keys can be set only with --preset")
    keys = preset_keys(overrides or ())
    with scratch_folder() as folder:
        store = store or folder / "shots.h5"
        if not store.exists():
            make_large_store(store, shots, steps)
        if preset:
            result = bench_preset(store, folder, keys)
        else:
            result = bench_run(store, folder, epochs, layers, width, batch)
    size, in_memory, floors = result["store"], result["in_memory"], result["stage_floors"]
    lines = [
        f"{size['shots']:,} shots of {size['steps']:,.0f} time steps x {size['signals']} signals, "
        f"{size['gb']:.2f} GB; {result['hardware']}",
        f"start to report: {in_memory['seconds']:.1f} s for {result['epochs']} epochs, "
        f"with an empty cache; test auc {result['test_auc']:.3f}",
        *(
            f"  {name:<11}{spent:7.1f} s"
            + (f"  floor {floors[name]:.2f} s" if name in floors else "")
            for name, spent in in_memory["stage_seconds"].items()
        ),
        *(
            f"  {name:<11}{spent:7.1f} s beside training"
            for name, spent in in_memory["seconds_beside_training"].items()
        ),
        f"peak host memory: {in_memory['peak_host_mb']:,.0f} MB",
    ]
    if not preset:
        rates, limited = result["rates"], result["tenth_of_the_memory"]
        lines += [
            f"an epoch: {in_memory['epoch_seconds']['epoch']:.2f} s, "
            f"{rates['epoch_to_bare_step']:.0%} of the rate of the training step alone, "
            f"or {rates['epoch_with_validation_to_bare_step']:.0%} with validation",
            f"with memory for a tenth of the store: {rates['tenth_to_in_memory']:.0%} of that "
            f"rate, in {limited['peak_host_mb']:,.0f} MB",
        ]
    _show(result, as_json, *lines)


def devices(as_json: Json = False) -> None:
    """Time an epoch on the GPU and on the CPU, for three models and three numbers of shots."""
    from frnn.hardware.startup import settle_platform
    from frnn.tools.bench.runs import bench_devices

    settle_platform("gpu")
    with scratch_folder() as folder:
        result = bench_devices(folder)
    lines = [
        f"  {row['layers']} x {row['width']:<4} {row['shots']:6,} shots"
        f" {row['cpu']['epoch']:8.3f} s {row['device']['epoch']:8.3f} s {row['speed_up']:6.1f} x"
        for row in result["rows"]
    ]
    title = f"an epoch of simulated shots on {result['cpu_cores']} cores and on {result['device']}"
    _show(result, as_json, title, *lines)


def precision(
    shots: Shots = 4000,
    seeds: Count = 3,
    epochs: Epochs = 20,
    layers: Count = 2,
    width: Count = 200,
    as_json: Json = False,
) -> None:
    """Compare fp16 with fp32 in speed, memory and final auc."""
    from frnn.tools.bench.runs import bench_precision

    with scratch_folder() as folder:
        result = bench_precision(folder, shots, seeds, epochs, layers, width)

    def line(name: str) -> str:
        own = result[name]
        areas = ", ".join(f"{area:.3f}" for area in own["auc_by_seed"])
        return (
            f"  {name}: an update takes {own['step_ms']:.3f} ms and {own['step_mb']:,.0f} MB, "
            f"an epoch {own['epoch_seconds']:.3f} s; auc {own['auc']:.3f} ({areas})"
        )

    title = f"{layers} x {width} LSTM, {shots:,} simulated shots, on {result['device']}"
    _show(result, as_json, title, line("fp32"), line("fp16"))


def scaling(
    overrides: Overrides = None,
    parts: Annotated[str, typer.Option(help="The parts to run.")] = ",".join(_PARTS),
    config: Annotated[Path | None, typer.Option(help="Train this instead of a small LSTM.")] = None,
    shots: Annotated[int | None, typer.Option(min=20, help="Shots to simulate (4,000).")] = None,
    target: Annotated[float, typer.Option(help="The validation auc to reach.")] = 0.95,
    ranks: Annotated[
        str | None, typer.Option(help="Rank counts to measure, as 2,4,8; by default all that fit.")
    ] = None,
    launcher: Annotated[str | None, typer.Option(help="A command like srun; -n is added.")] = None,
    latency: Annotated[float, typer.Option(help="Assumed latency, in microseconds.")] = 5.0,
    bandwidth: Annotated[float, typer.Option(help="Assumed bandwidth per GPU, in GB/s.")] = 12.5,
    step_ms: Annotated[float | None, typer.Option(help="Project from this update time.")] = None,
    workers: Annotated[str, typer.Option(help="Worker counts to emulate.")] = "1,4,16,64,256",
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Emulations at a time; by default one per core.")
    ] = None,
    out: Figures = None,
    as_json: Json = False,
) -> None:
    """Time training on more ranks, project to 6,000 GPUs, and emulate large batches."""
    chosen = [part.strip() for part in parts.split(",")]
    for part in chosen:
        if part not in _PARTS:
            hint = suggest(part, _PARTS) or f"; the parts are {', '.join(_PARTS)}"
            raise InputError(f"--parts: '{part}' is not a part{hint}")
    if not 0 < target <= 1:
        raise InputError(f"--target should be an auc above 0 and at most 1, not {target:g}")
    for flag, value in {"latency": latency, "bandwidth": bandwidth, "step-ms": step_ms}.items():
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"--{flag} should be a number above 0, not {value:g}")
    rank_counts = None if ranks is None else _parse_counts("ranks", ranks)
    worker_counts = _parse_counts("workers", workers)

    from frnn.primitives.outputs import FIGURE_SUFFIXES, Outputs
    from frnn.tools.bench.scaling.bench import bench_scaling, load_workload
    from frnn.tools.bench.scaling.projection import Interconnect
    from frnn.tools.bench.scaling.report import describe, draw

    outputs = Outputs("frnn bench scaling", (), FIGURE_SUFFIXES)
    figures = outputs.check(out or ())
    workload = load_workload(config, overrides or ())
    link, step = Interconnect(latency / 1e6, bandwidth * 1e9), step_ms and step_ms / 1e3
    result = bench_scaling(
        workload, chosen, shots, target, rank_counts, launcher, link, step, worker_counts, jobs
    )
    _show(result, as_json, describe(result))
    outputs.write_figure(figures, lambda: draw(result))


def _parse_counts(flag: str, text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and 0 < float(word) <= 2**16 for word in words):
        raise InputError(f"--{flag} should be counts from 1 to 65,536, as 1,2,4, not '{text}'")
    return list(map(int, words))


def preprocess(
    shots: Annotated[int, typer.Option(help="Times this many shots, then ten times as many.")] = 20,
    profiles: bool = True,
    as_json: Json = False,
) -> None:
    """Time reading FRNN's text files, beside numpy.loadtxt, and fast coils, on one core."""
    from frnn.tools.bench.preprocess import bench_coils, bench_preprocess

    result = bench_preprocess(shots, profiles=profiles)
    lines = [
        f"{size['shots']:6,} shots: frnn {size['frnn']['cpu_s']:.2f} s into the store, "
        f"loadtxt {size['loadtxt']['cpu_s']:.2f} s to parse; peak memory {size['peak_mb']:.0f} MB"
        for size in result["sizes"]
    ]
    time, memory = result["time_growth"]["cpu"], result["memory_growth"]
    lines.append(f"{result['speed']['cpu']:.2f} x as fast as loadtxt")
    lines.append(f"ten times the shots cost {time:.1f} x the time and {memory:.2f} x the memory")
    fast = result["fast"] = bench_coils(max(1, shots // 5))
    lines.append(
        f"{fast['coils']} coils at {fast['rate'] / 1e3:g} kHz through band-pass, RMS and mode "
        f"decomposition: {fast['samples_per_s'] / 1e6:.1f} million samples a second; "
        f"ten times the shots cost {fast['memory_growth']:.2f} x the memory"
    )
    _show(result, as_json, *lines)


def latency(
    layers: Annotated[int, typer.Option(min=1, max=64)] = 2,
    width: Annotated[int, typer.Option(min=1, max=2048)] = 200,
    steps: Annotated[int, typer.Option(min=1, help="The number of time steps to time.")] = 20_000,
    as_json: Json = False,
) -> None:
    """Time one time step of an exported LSTM in C, beside ONNX Runtime and the Python stream."""
    from frnn.tools.bench.inference import bench_latency

    result = bench_latency(layers=layers, width=width, steps=steps)
    title = f"{layers} x {width} LSTM, {result['signals']} signals, in microseconds per time step"
    lines = [
        f"  {name:36}" + "".join(f" {time:9.1f}" for time in times.values())
        for name, times in result["us"].items()
    ]
    _show(result, as_json, title, f"  {'':36} {'median':>9} {'p99':>9} {'worst':>9}", *lines)


def _show(result: dict[str, Any], as_json: bool, *lines: str) -> None:
    typer.echo(json.dumps(result, indent=2) if as_json else "\n".join(lines))


app = typer.Typer(help="Measure speed, and compare it with other libraries.", no_args_is_help=True)
for command in (step, grid, scoring, run, devices, precision, scaling, preprocess, latency):
    app.command()(command)


@app.callback()
def _choose_platform() -> None:
    from frnn.hardware.startup import settle_platform

    settle_platform()
