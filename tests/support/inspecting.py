"""Serving the datasets of `inspected`."""

from tests.support import Server


def serving(names, *arguments, **options):
    return Server(
        *(f"tests.support.apps.inspected:{name}" for name in names.split()), "--workers", 2, *arguments, **options
    )
