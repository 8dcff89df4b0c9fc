"""The `batchwire` command."""

import sys

from batchwire_server.imports import lasting_imports


def main() -> None:
    try:
        with lasting_imports():
            from batchwire_server.cli.commands import run
    except ModuleNotFoundError as error:
        sys.exit(
            f"The batchwire command needs the server extra, and {error.name} is not installed. "
            "In a clone, run: pip install '.[server]'"
        )
    run()
