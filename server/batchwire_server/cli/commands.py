"""The list of commands, and the one place where an error becomes a message and an exit code."""

import io
import sys

import typer

from batchwire.errors import BatchwireError
from batchwire_server.cli.bench import bench
from batchwire_server.cli.check.command import check
from batchwire_server.cli.demo.command import demo
from batchwire_server.cli.peek.command import peek
from batchwire_server.cli.serve import serve
from batchwire_server.cli.status import status
from batchwire_server.config.logs import escape_controls

app = typer.Typer(
    help="A PyTorch DataLoader that runs on another machine.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (serve, check, peek, status, bench, demo):
    app.command()(command)


def run() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Data is in any script, and a terminal may not be.
    try:
        app(prog_name="batchwire")
    except BatchwireError as error:
        sys.exit(escape_controls(f"error: {error}", keep="\n\t"))
