"""The globals that an offloaded function reads. They are not sent: the server has its own, from importing the script.

So a function that reads a global `args` gets the default of every flag there. Both sides take digests, to say so.
"""

import dis
import hashlib
import inspect
import json
import os
import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from batchwire.errors import SettingsError
from batchwire.wire.params import pack

_MOST_ITEMS = 10_000  # More are data, and no setting.
_MOST_DEPTH = 3
_CONFIG = re.compile(r"cfg|conf|configs?|settings|options|opts|hparams|params", re.IGNORECASE)


def read_globals(target: Any) -> dict[str, str]:
    """By name, of the plain data that it names, and that the functions and classes of its module which it names do."""
    values, words = _named_by(target)
    home, digests = getattr(target, "__module__", None), {}
    queue = [(name, value, False) for name, value in values.items()]
    for name, value, is_flag in queue:
        if name.startswith("__") or (type(value) in (list, tuple, dict) and len(value) > _MOST_ITEMS):
            continue
        if not is_flag and issubclass(type(value), str | PurePath) and os.path.isabs(value):
            continue  # It follows from where the script lies, or from the machine.
        try:
            packed = pack(name, value)
        except SettingsError:
            if name.count(".") >= _MOST_DEPTH or (settings := _settings_of(value, home)) is None:
                continue
            packed, are_flags = "settings", issubclass(type(value), Namespace | SimpleNamespace)
            queue += [(f"{name}.{key}", settings[key], are_flags) for key in sorted(words) if key in settings]
        digests[name] = hashlib.sha256(json.dumps(packed).encode()).hexdigest()[:16]
    return digests


def words_of(target: Any) -> set[str]:
    """The names and the strings in its code, and in that of the functions and classes of its module which it names."""
    return _named_by(target)[1]


def _named_by(target: Any) -> tuple[dict[str, Any], set[str]]:
    values: dict[str, Any] = {}
    words: set[str] = set()
    home, queue = getattr(target, "__module__", None), [target]
    for owner in queue:
        for function in functions_of(owner):
            for code in codes_in(function.__code__) if function.__module__ == home else ():
                words.update(code.co_names, (one for one in code.co_consts if type(one) is str))
                for name in (one.argval for one in dis.get_instructions(code) if one.opname == "LOAD_GLOBAL"):
                    if name not in values and name in function.__globals__:
                        values[name] = value = function.__globals__[name]
                        queue += [value] * (type(value) is FunctionType or issubclass(type(value), type))
    return values, {word for word in words if not word.startswith("__")}


def _settings_of(value: Any, home: str | None) -> dict[Any, Any] | None:
    """Of what may hold a configuration. A library's other objects have attributes that differ between machines."""
    kind = value if issubclass(type(value), type) else type(value)
    if issubclass(type(value), dict):
        return dict(dict.items(value)) if dict.__len__(value) <= _MOST_ITEMS else None
    if kind is ModuleType:
        return vars(value) if _CONFIG.fullmatch(value.__name__.rpartition(".")[2]) else None
    is_own = kind.__module__ == home or _CONFIG.fullmatch(kind.__name__) or is_dataclass(kind)
    if not (is_own or issubclass(kind, Namespace | SimpleNamespace)):
        return None
    inherited = {key: one for base in reversed(kind.__mro__) for key, one in vars(base).items()}
    with suppress(AttributeError):
        return inherited | dict(object.__getattribute__(value, "__dict__"))
    return inherited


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
