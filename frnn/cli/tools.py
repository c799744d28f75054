"""Commands that convert FRNN's configuration, examine a node and write Slurm jobs."""

import json
import logging
import shlex
import textwrap
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from frnn.cli.arguments import ConfigOrSource, Json, Overrides, config_and_overrides

log = logging.getLogger(__name__)


def convert(
    conf: Annotated[Path, typer.Argument(metavar="OLD_CONF", help="FRNN's conf.yaml.")],
    out: Annotated[Path, typer.Option(help="The configuration to write.")],
    overrides: Overrides = None,
) -> None:
    """Turn FRNN's conf.yaml into a configuration, listing what does not carry over."""
    from frnn.tools.convert.convert import convert_conf

    result = convert_conf(conf, out, overrides or ())
    _list_keys("not carried over", result.dropped)
    _list_keys("changed in meaning", result.changed)
    if result.absent:
        log.warning(
            "not found: %s; convert with data.source=ROOT if the data lies elsewhere",
            ", ".join(map(str, result.absent)),
        )
    if result.split:
        typer.echo(f"split: {result.split}")
    typer.echo(f"configuration: {out}\nnext: frnn train {shlex.quote(str(out))}")


def _list_keys(title: str, reasons: Mapping[str, str]) -> None:
    by_reason = defaultdict(list)
    for key, reason in reasons.items():
        by_reason[reason].append(key)
    if by_reason:
        typer.echo(f"{title}:")
    for reason, keys in by_reason.items():
        line = f"{', '.join(keys)}: {reason}"
        typer.echo(textwrap.fill(line, 100, initial_indent="  ", subsequent_indent="    "))


def doctor(as_json: Json = False) -> None:
    """Say what this node offers and what is wrong, alone or under mpirun or srun."""
    from frnn.tools.doctor.examine import describe, examine, to_json

    report = examine()
    if report is None:  # only rank 0 reports; a failing status here could end it before it prints
        return
    typer.echo(json.dumps(to_json(report), indent=2) if as_json else describe(report))
    if not report.ok:
        raise typer.Exit(1)


def slurm(
    conf: ConfigOrSource,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(help="Each as dotted.key=value; site.KEY=value changes the profile."),
    ] = None,
    site: Annotated[
        Path | None,
        typer.Option(metavar="PROFILE", help="The site's profile; by default one GPU for an hour."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A script to write.")] = None,
    submit: Annotated[bool, typer.Option("--submit", help="Hand the job to sbatch.")] = False,
) -> None:
    """Print, write or submit a Slurm job that requeues itself until it is done.

    SOURCE|CONF is what `frnn train` or `frnn sweep` takes.
    """
    from frnn.tools.slurm.job import make_job, save_script, submit_script

    job = make_job(*config_and_overrides(conf, overrides), site)
    if out:
        save_script(job.script, out)
        typer.echo(f"script: {out}")
    if submit:
        number = submit_script(job.script)
        log = job.log.replace("%j", number).replace("%A", number).replace("%a", "*")
        typer.echo(f"job: {number}\nlog: {log}")
    elif out:
        typer.echo(f"next: sbatch {shlex.quote(str(out))}")
    else:
        typer.echo(job.script, nl=False)
