"""The `frnn` command: thin wrappers over the API, which load nothing heavy until they run."""

import sys
from collections.abc import Sequence

import typer

from frnn.cli import bench, data, fetch, runs, studies, tools
from frnn.primitives.errors import InputError
from frnn.primitives.formatting import log_to_stderr

app = typer.Typer(
    help="Predict tokamak disruptions. Start with `frnn demo`.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    runs.demo,
    data.simulate,
    data.preprocess,
    data.inspect,
    data.audit,
    tools.convert,
    runs.train,
    runs.predict,
    runs.evaluate,
    runs.replay,
    runs.export,
    studies.control,
    studies.crossval,
    studies.compare,
    studies.explain,
    studies.sweep,
    tools.slurm,
    tools.doctor,
):
    # Given as the short help, a first line is wrapped in the list of commands rather than cut.
    app.command(short_help=(command.__doc__ or "").partition("\n")[0])(command)
app.add_typer(fetch.app, name="fetch")
app.add_typer(bench.app, name="bench")


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        with log_to_stderr():
            app(arguments, prog_name="frnn")
    except InputError as error:
        typer.echo(f"error: {error}", err=True)
        sys.exit(2)
    except OSError as error:  # such as a full disk, which is neither bad input nor a defect
        typer.echo(f"error: {error}", err=True)
        sys.exit(1)
