"""The `serve` command."""

import logging
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from batchwire.errors import BatchwireError, SettingsError
from batchwire_server.cli.flags import flags_from, given
from batchwire_server.cli.terminal import counted
from batchwire_server.config.logs import configure_logs, escape_controls
from batchwire_server.config.server import ServerSettings, from_environment, validated
from batchwire_server.config.targets import Target, parse_targets
from batchwire_server.sampling.streams.facts import LaneFacts
from batchwire_server.sources.registry import DatasetConfig

if TYPE_CHECKING:
    from batchwire_server.api.server import Ready
    from batchwire_server.sampling.resolve import Defaults

_MOST_FIELDS = 6

Targets = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[NAME=]TARGET...",
        help="app.py:attr, pkg.module:attr, a data file, glob or folder, or a TOML file. Default: ./batchwire.toml.",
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


@flags_from(DatasetConfig, "Data files", leave_out=("source",))
@flags_from(ServerSettings, "Server (also BATCHWIRE_* variables)")
def serve(targets: Targets = None, **options: Any) -> None:
    """Serve DataLoaders, datasets and data files to remote trainers."""
    from batchwire_server.api.server import run_server

    found, settings = read_arguments(targets, options)
    configure_logs(settings)
    try:
        run_server(found, settings, partial(_announce, settings))
    except BatchwireError as error:
        if settings.log_format != "json":
            raise
        logging.getLogger("batchwire").error("%s", error)
        raise typer.Exit(1) from None


def has_no_batching(served: "Defaults") -> bool:
    """Whether the defaults are those of a bare dataset, which no one would train with."""
    return served.batch_size == 1 and served.sampler is None and not served.shuffle


def _announce(settings: ServerSettings, ready: "Ready") -> None:
    token = None if ready.generated_token is None else ready.generated_token.get_secret_value()
    if settings.log_format == "json":
        logging.getLogger("batchwire").info("Serving %s at %s", ", ".join(ready.datasets), ready.url)
        if token is not None:
            print(f"export BATCHWIRE_TOKEN={token}", flush=True)
        return
    width = max(map(len, ready.datasets))
    lines = [f"batchwire is serving at {ready.url} with {counted(ready.workers, 'worker')}", ""]
    for name, dataset in ready.datasets.items():
        fields = [
            field["dtype"] if path.isdigit() else f"{path} {field['dtype']}" for path, field in dataset.fields.items()
        ]
        shown = ", ".join(fields[:_MOST_FIELDS]) + ", ..." * (len(fields) > _MOST_FIELDS)
        size = "streamed" if dataset.stream else f"{dataset.defaults.size:,} samples"
        lines.append(f"  {name:<{width}}  {size:>19}   {shown}")
    name, first = next(iter(ready.datasets.items()))
    batching = ", batch_size=32" + ", shuffle=True" * (not isinstance(first.stream, LaneFacts))
    batching *= has_no_batching(first.defaults)
    if ready.has_token:
        export = f"export BATCHWIRE_TOKEN={token or '...  # the same as here'}"
        lines += ["", "In the trainer's shell:", "", export]
    # Not indented, since Python would refuse it when pasted.
    lines += [
        "",
        "In the training script:",
        "",
        "from batchwire import RemoteLoader",
        f'loader = RemoteLoader("{ready.url}", "{name}"{batching})',
        "",
        f"Inspect it at {ready.url}/",
    ]
    print("\n".join(map(escape_controls, lines)), flush=True)
