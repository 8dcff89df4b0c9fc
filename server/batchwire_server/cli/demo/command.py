"""The options of `batchwire demo`."""

from contextlib import ExitStack
from typing import Annotated

import typer

from batchwire_server.local import serve_locally

DEMO_TARGET = "batchwire_server.pipeline.demo"


def demo(
    url: Annotated[
        list[str] | None,
        typer.Option(help=f"Use a running server of {DEMO_TARGET}:train and :test. Repeat it for replicas."),
    ] = None,
    epochs: Annotated[int, typer.Option(min=1)] = 3,
    device: Annotated[str | None, typer.Option(help="Default: cuda where there is a GPU, else cpu.")] = None,
) -> None:
    """Start a server on built-in data, and train a small model through it."""
    from batchwire_server.cli.demo.training import train

    targets = {name: f"{DEMO_TARGET}:{name}" for name in ("train", "test")}
    with ExitStack() as stack:
        train(url or [stack.enter_context(serve_locally(targets))], epochs, device)
