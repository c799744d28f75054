"""The command that brings a configuration over from FRNN."""

import logging
import shlex
import textwrap
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from frnn.cli.arguments import Overrides

log = logging.getLogger(__name__)


def convert(
    conf: Annotated[Path, typer.Argument(metavar="OLD_CONF", help="FRNN's conf.yaml.")],
    out: Annotated[Path, typer.Option(help="The configuration to write.")],
    overrides: Overrides = None,
) -> None:
    """Turn FRNN's conf.yaml into a configuration, listing what does not carry over."""
    from frnn.config.legacy import convert_conf

    result = convert_conf(conf, out, overrides or ())
    _show("not carried over", result.dropped)
    _show("changed in meaning", result.changed)
    if result.absent:
        log.warning(
            "not found: %s; convert with data.source=ROOT if the data lies elsewhere",
            ", ".join(map(str, result.absent)),
        )
    if result.split:
        typer.echo(f"split: {result.split}")
    typer.echo(f"configuration: {out}\nnext: frnn train {shlex.quote(str(out))}")


def _show(title: str, reasons: Mapping[str, str]) -> None:
    by_reason = defaultdict(list)
    for key, reason in reasons.items():
        by_reason[reason].append(key)
    if by_reason:
        typer.echo(f"{title}:")
    for reason, keys in by_reason.items():
        line = f"{', '.join(keys)}: {reason}"
        typer.echo(textwrap.fill(line, 100, initial_indent="  ", subsequent_indent="    "))
