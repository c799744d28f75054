"""The command that looks for leaks."""

import json
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import typer

import frnn
from frnn.cli.arguments import Json, Overrides, Source


def audit(source: Source, overrides: Overrides = None, as_json: Json = False) -> None:
    """Say whether the shots give their labels away, and how complete they are."""
    result = frnn.audit_source(source, overrides or ())
    typer.echo(json.dumps(result, indent=2) if as_json else "\n".join(_lines(result)))


def _lines(result: Mapping[str, Any]) -> Iterator[str]:
    """The findings come last, where they stay in sight under a long table."""
    from frnn.primitives.wording import counted

    total, read = sum(result["shots"].values()), result["shots_read"]
    sampled = f"; the signals of {read:,} were examined" * (read < total)
    yield f"data: {counted(total, 'shot')} ({_counts(result['shots'])}){sampled}"
    for kind, reasons in result["exclusions"].items():
        yield f"left out, {kind}: {_counts(reasons)}"
    if clock := result["elapsed_time"]:
        yield f"elapsed time alone: auc {clock['auc']:.2f}, strict_auc {clock['strict_auc']:.2f}"
    yield ""
    yield from _coverage(result["coverage"], list(result["shots"]))
    for finding in result["findings"]:
        text = f"{finding['severity']} ({finding['kind']}): {finding['message']}"
        yield ""
        yield textwrap.fill(
            text, 100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
    leaks = sum(finding["severity"] == "leak" for finding in result["findings"])
    yield ""
    yield f"found: {counted(leaks, 'leak')}, {counted(len(result['findings']) - leaks, 'warning')}"


def _coverage(coverage: Mapping[str, Any], classes: list[str]) -> Iterator[str]:
    from frnn.primitives.wording import percent

    width = max(map(len, ["signal", *coverage]))
    yield " " * width + "".join(f"{kind:>28}" for kind in classes)
    yield "signal".ljust(width) + f"{'in shots':>13}{'steps missing':>15}" * len(classes)
    for name, by_class in coverage.items():
        shares = (by_class[kind] for kind in classes)
        cells = (f"{percent(of['present']):>13}{percent(of['missing']):>15}" for of in shares)
        yield name.ljust(width) + "".join(cells)


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())
