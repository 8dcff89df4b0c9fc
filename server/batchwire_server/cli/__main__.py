"""The entry point of `python -m batchwire_server.cli`."""

from batchwire_server.cli import main

main()
