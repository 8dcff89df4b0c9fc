"""The globals that an offloaded function reads. They are not sent: the server has its own, from importing the script.

So a function that reads a global `args` gets the default of every flag there. Both sides take digests, to say so.
"""

import dis
import hashlib
import inspect
import json
import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

from batchwire.errors import SettingsError
from batchwire.wire.params import pack

_MOST_ITEMS = 10_000  # More are data, and no setting.


def read_globals(target: Any) -> dict[str, str]:
    """By name, of the plain data that it names, and that the functions and classes of its module which it names do."""
    values: dict[str, Any] = {}
    words: set[str] = set()
    home, queue = getattr(target, "__module__", None), [target]
    for owner in queue:
        for function in functions_of(owner):
            for code in codes_in(function.__code__) if function.__module__ == home else ():
                words.update(code.co_names)
                for name in (one.argval for one in dis.get_instructions(code) if one.opname == "LOAD_GLOBAL"):
                    if name not in values and name in function.__globals__:
                        values[name] = value = function.__globals__[name]
                        queue += [value] * (type(value) is FunctionType or issubclass(type(value), type))
    for name, value in list(values.items()):
        if issubclass(type(value), Namespace | SimpleNamespace):
            values |= {name: "a namespace"} | {f"{name}.{key}": one for key, one in vars(value).items() if key in words}
    digests = {}
    for name, value in values.items():
        if name.startswith("__") or (type(value) in (list, tuple, dict) and len(value) > _MOST_ITEMS):
            continue
        if "." not in name and issubclass(type(value), str | PurePath) and os.path.isabs(value):
            continue  # It follows from where the script lies, or from the machine.
        with suppress(SettingsError):
            digests[name] = hashlib.sha256(json.dumps(pack(name, value)).encode()).hexdigest()[:16]
    return digests


def functions_of(owner: Any) -> Iterator[FunctionType]:
    """A function itself, or the methods of a class."""
    members = [one for kind in owner.__mro__ for one in vars(kind).values()] if isinstance(owner, type) else [owner]
    for member in members:
        function = member.fget if isinstance(member, property) else member
        if callable(function) and type(function := inspect.unwrap(function)) is FunctionType:
            yield function


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if type(inner) is CodeType:
            yield from codes_in(inner)
