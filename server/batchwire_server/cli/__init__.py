"""The `batchwire` command."""

import sys


def main() -> None:
    try:
        from batchwire_server.cli.commands import run
    except ModuleNotFoundError as error:
        sys.exit(
            f"The batchwire command needs the server extra, and {error.name} is not installed. "
            "In a clone, run: pip install '.[server]'"
        )
    run()
