"""`batchwire serve`."""

import logging
import os
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from batchwire.errors import SettingsError
from batchwire_server.api.server import Ready, run_server
from batchwire_server.cli.flags import flags_from, given
from batchwire_server.config.datasets import DatasetConfig
from batchwire_server.config.logs import configure_logs
from batchwire_server.config.server import ServerSettings, from_environment, validated
from batchwire_server.config.targets import Target, parse_targets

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
    found, settings = read_arguments(targets, options)
    configure_logs(settings)
    run_server(found, settings, partial(_announce, settings))


def _announce(settings: ServerSettings, ready: Ready) -> None:
    token = None if ready.generated_token is None else ready.generated_token.get_secret_value()
    if settings.log_format == "json":
        logging.getLogger("batchwire").info("Serving %s at %s", ", ".join(ready.datasets), ready.url)
        if token is not None:
            print(f"export BATCHWIRE_TOKEN={token}", flush=True)
        return
    width = max(map(len, ready.datasets))
    lines = [f"batchwire is serving at {ready.url} with {ready.workers} worker{'s' * (ready.workers > 1)}", ""]
    for name, dataset in ready.datasets.items():
        fields = ", ".join(f"{path} {field['dtype']}" for path, field in list(dataset.fields.items())[:6])
        lines.append(f"  {name:<{width}}  {dataset.defaults.size:>11,} samples   {fields}")
    name, first = next(iter(ready.datasets.items()))
    served = first.defaults
    plain = served.batch_size == 1 and served.sampler is None and not served.shuffle
    lines += ["", "On the trainer:", ""]
    if ready.has_token:
        lines += [f"  export BATCHWIRE_TOKEN={token or '...  # the same as here'}", ""]
    lines += [
        "  from batchwire import RemoteLoader",
        f'  loader = RemoteLoader("{ready.url}", "{name}"{", batch_size=32, shuffle=True" * plain})',
        "",
        f"Inspect it at {ready.url}/",
    ]
    sys.stdout.write("\n".join(lines) + "\n")
    sys.stdout.flush()
