"""The list of commands, and the one place where an error becomes a message and an exit code."""

import sys

import typer

from batchwire.errors import BatchwireError
from batchwire_server.cli.demo import demo
from batchwire_server.cli.serve import serve

app = typer.Typer(
    help="A PyTorch DataLoader that runs on another machine.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (serve, demo):
    app.command()(command)


def run() -> None:
    try:
        app(prog_name="batchwire")
    except BatchwireError as error:
        sys.exit(f"error: {error}")
