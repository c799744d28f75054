"""The `frnn` command: thin wrappers over the API, which load nothing heavy until they run."""

import sys
from collections.abc import Sequence

import typer

from frnn.cli import bench, data, fetch, runs, tools, view
from frnn.primitives.errors import InputError
from frnn.primitives.formatting import log_to_stderr
from frnn.primitives.garbage import collect_garbage_seldom

app = typer.Typer(
    help="Predict tokamak disruptions. Start with `frnn demo`.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_DATA = (data.simulate, data.preprocess, data.inspect, data.audit, view.view, tools.convert)
_RUNS = (runs.train, runs.retune, runs.predict, runs.evaluate, runs.replay, runs.export)
_STUDIES = (runs.control, runs.crossval, runs.campaign, runs.compare, runs.explain, runs.sweep)
for command in (runs.demo, *_DATA, *_RUNS, *_STUDIES, tools.slurm, tools.doctor):
    # Given as the short help, a first line is wrapped in the list of commands rather than cut.
    app.command(short_help=(command.__doc__ or "").partition("\n")[0])(command)
app.add_typer(fetch.app, name="fetch")
app.add_typer(bench.app, name="bench")


def main(arguments: Sequence[str] | None = None) -> None:
    collect_garbage_seldom()
    try:
        with log_to_stderr():
            app(arguments, prog_name="frnn")
    except (InputError, OSError) as error:
        typer.echo(f"error: {error}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)  # a full disk is not bad input
