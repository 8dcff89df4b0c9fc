"""The `serve` command."""

import logging
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from batchwire.errors import BatchwireError, SettingsError
from batchwire_server.cli.announcement import announce
from batchwire_server.cli.flags import flags_from, given
from batchwire_server.config.logs import configure_logs
from batchwire_server.config.server import ServerSettings, from_environment, validated
from batchwire_server.config.targets import Target, parse_targets
from batchwire_server.imports import lasting_imports
from batchwire_server.sources.registry import DatasetConfig

FUNCTIONS = "Python code"
CALL_FLAGS = ("args", "params")
_VARIANT_FLAGS = ("reload", "max_variants", "variant_timeout")

Targets = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[NAME=]TARGET...",
        help="app.py:attr or pkg.module:attr (a loader, a dataset or a function), a data file, glob or folder, "
        "or a TOML file. Default: ./batchwire.toml.",
        show_default=False,
    ),
]


def read_arguments(
    arguments: Sequence[str] | None, options: Mapping[str, Any]
) -> tuple[dict[str, Target], ServerSettings]:
    """A flag wins over a variable, and a variable over the TOML file."""
    if not arguments and Path("batchwire.toml").is_file():
        arguments = ["batchwire.toml"]
    targets, from_file = parse_targets(arguments or [], given(DatasetConfig, options))
    if not targets:
        raise SettingsError("There is nothing to serve. Name a target, such as app.py:train or reviews.csv.")
    values = {**from_file, **from_environment(os.environ), **given(ServerSettings, options)}
    return targets, validated(ServerSettings, values, "the server's settings")


@flags_from(DatasetConfig, "Data files", leave_out=("source", *CALL_FLAGS))
@flags_from(ServerSettings, "Server (also BATCHWIRE_* variables)", leave_out=_VARIANT_FLAGS)
@flags_from(ServerSettings, FUNCTIONS, only=_VARIANT_FLAGS)
@flags_from(DatasetConfig, FUNCTIONS, only=CALL_FLAGS)
def serve(targets: Targets = None, **options: Any) -> None:
    """Serve DataLoaders, datasets, functions that make them, and data files to remote trainers."""
    with lasting_imports():
        from batchwire_server.api.server import run_server

    found, settings = read_arguments(targets, options)
    configure_logs(settings)
    try:
        run_server(found, settings, partial(announce, found, settings))
    except BatchwireError as error:
        if settings.log_format != "json":
            raise
        logging.getLogger("batchwire").error("%s", error)
        raise typer.Exit(1) from None
