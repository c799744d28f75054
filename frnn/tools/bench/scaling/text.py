"""The results as the terminal shows them."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from frnn.primitives.formatting import counted, percent

Result = Mapping[str, Any]

_SHOWN = (1, 4, 16, 64, 256, 1024, 6000)
_FULL = 0.8


def describe(result: Result) -> str:
    parts = {"measured": _measured, "projected": _projected, "convergence": _convergence}
    blocks = ["\n".join(part(result)) for name, part in parts.items() if name in result]
    return "\n\n".join([workload(result), *blocks])


def workload(result: Result) -> str:
    shots = counted(result["training_shots"], "simulated " * result["simulated"] + "training shot")
    return "{layers} x {width} {type}".format_map(result["model"]) + f" on {shots}"


def _measured(result: Result) -> Iterator[str]:
    measured, rows = result["measured"], result["measured"]["rows"]
    own = "pinned core" if rows[0]["device"] == "cpu" else rows[0]["device"]
    yield _wrapped(
        f"Measured: one {own} and {counted(measured['batch'], 'lane')} x {result['length']} a "
        f"rank, sync {result['sync']}, on up to {counted(rows[-1]['hosts'], 'host')}"
    )
    header = ["ranks", "epoch", "of it sync", "time steps/s", "x one rank"]
    cells = [
        [
            f"{row['ranks']:,}",
            f"{row['epoch_s']:.2f} s",
            f"{row['synchronisation_s']:.3f} s",
            f"{row['throughput']:,.0f}",
            f"{row['speedup']:.2f}",
            f"{row['seconds_to_target']:.1f} s, {counted(row['epochs_to_target'], 'epoch')}"
            if row["epochs_to_target"]
            else f"not reached: {row['best_auc']:.3f}",
        ]
        for row in rows
    ]
    yield from _table([*header, f"to auc {result['target']:g}"], cells)
    if measured["disturbed"]:
        least = percent(min(row["share_of_core"] for row in rows))
        yield _wrapped(
            f"These times do not show scaling: a rank got only {least} of its core, "
            "since other work or a quota took the rest."
        )
    yield _wrapped(describe_fit(result["fit"]))


def describe_fit(fit: Result | None) -> str:
    if fit is None:
        return "No fit: one count of ranks cannot fix two parameters."
    law = "T(N) = (A + B log2 N) / N"
    if fit["worst_misfit"] is None:
        return (
            f"{law} with A = {fit['a_s']:.3g} s and B = {fit['b_s']:.3g} s. Two parameters pass "
            "through any two points, so this does not test the law; that takes more ranks."
        )
    return (
        f"{law} with A = {fit['a_s']:.3g} ± {fit['a_error_s']:.2g} s and B = {fit['b_s']:.3g} ± "
        f"{fit['b_error_s']:.2g} s. It misses the worst of {fit['points']} points by "
        f"{percent(fit['worst_misfit'])}."
    )


def _projected(result: Result) -> Iterator[str]:
    projected = result["projected"]
    yield _wrapped(
        f"Projection, not a measurement: sync {result['sync']}, steps of "
        f"{1e3 * projected['step_s']:.3g} ms ({projected['step_origin']}), messages of "
        f"{projected['message_bytes'] / 1e6:.3g} MB, and an assumed interconnect of "
        f"{interconnect(projected)}"
    )
    cells = [
        [
            f"{row['workers']:,}",
            f"{1e3 * row['step_s']:.3f} ms",
            percent(row["efficiency"]),
            percent(row["efficiency_on_these_shots"]),
        ]
        for row in projected["rows"]
        if row["workers"] in _SHOWN
    ]
    header = ["workers", "projected step", "projected efficiency", "on these shots alone"]
    yield from _table(header, cells)
    most, last = projected["most_workers_with_a_shot_a_lane"], projected["rows"][-1]["workers"]
    if most < last:
        yield _wrapped(
            f"The data runs out: with {counted(projected['batch'], 'lane')} each, more than "
            f"{counted(most, 'worker')} would have more lanes than shots. {last:,} need at "
            f"least {projected['shots_needed']:,} shots."
        )
    yield "It is an upper bound: no worker is late, no link congested, and copies are free."


def interconnect(projected: Result) -> str:
    return f"{1e6 * projected['latency_s']:g} µs and {projected['bytes_per_s'] / 1e9:g} GB/s"


def _convergence(result: Result) -> Iterator[str]:
    convergence, rows = result["convergence"], result["convergence"]["rows"]
    yield _wrapped(
        f"Emulated on one {rows[0]['device']}: workers that share gradients, with "
        f"{counted(convergence['batch'], 'lane')} x {result['length']} each, to a validation auc "
        f"of {result['target']:g} within {counted(result['epochs'], 'epoch')}"
    )
    cells = [
        [
            f"{row['workers']:,}",
            row["schedule"],
            f"{row['learning_rate']:.3g}",
            f"{row['filled']:.0%}",
            f"{row['epochs_to_target']:.2f}" if row["steps_to_target"] else _failure(row),
            f"{row['steps_to_target']:,}" if row["steps_to_target"] else "-",
            "-" if row["best_auc"] is None else f"{row['best_auc']:.3f}",
        ]
        for row in rows
    ]
    header = ["workers", "schedule", "rate", "lanes full", "epochs", "steps", "best auc"]
    yield from _table(header, cells)
    yield _wrapped(f"{_verdict(convergence)} Each row is one seed.")
    if min(row["filled"] for row in rows) < _FULL:
        yield "Lanes that are not full make a batch smaller than it seems; more shots fill them."


def _failure(row: Result) -> str:
    return "diverged" if row["diverged"] else "not reached"


def _verdict(convergence: Result) -> str:
    rows = convergence["rows"]
    if not any(row["steps_to_target"] for row in rows if row["schedule"] == rows[0]["schedule"]):
        return "As configured, no count reached the target; lower it, or raise training.epochs."
    if rows[0]["workers"] == rows[-1]["workers"]:
        return "One count cannot show saturation."
    if workers := convergence["saturates_at"]:
        return (
            f"As configured, convergence saturates: from {workers:,} workers on, the target takes "
            "over twice the epochs of the best count, or is not reached."
        )
    return (
        f"As configured, convergence has not saturated: {rows[-1]['workers']:,} workers take at "
        "most twice the epochs of the best count."
    )


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        yield "".join(cell.rjust(width + 2) for cell, width in zip(row, widths, strict=True))


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 100, break_on_hyphens=False)
