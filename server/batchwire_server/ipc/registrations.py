"""The copy of an object for another process, together with what `batchwire.register` was told in this one."""

import pickle
from contextlib import suppress
from typing import Any

import cloudpickle

from batchwire.wire.codec import registration


class _Call:
    """An object whose pickle loads as the result of a call."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> Any:
        return self._call


def dumps_with_registrations(value: Any) -> bytes:
    """`pickle.loads` makes the registrations, and returns `value`.

    One that cannot be copied is left out: the data may not need it, and a batch that does shows the line to add.
    """
    entries = []
    for entry in registration.BY_CLASS.values():
        with suppress(Exception):
            entries.append(cloudpickle.dumps(entry))
    # cloudpickle makes one class of all its copies. `value` comes last, so that the methods share its globals.
    return bytes(cloudpickle.dumps(_Call(_second, _Call(_register, entries), value)))


def _register(entries: list[bytes]) -> None:
    for entry in entries:
        with suppress(Exception):
            registration.add(pickle.loads(entry))


def _second(_: None, value: Any) -> Any:
    return value
