"""The globals that an offloaded function reads. They are not sent: the server has its own, from importing the script.

So a function that reads a global `args` gets the default of every flag there. Both sides take digests, to say so.
"""

import dis
import hashlib
import inspect
import json
import os
import re
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from batchwire.errors import SettingsError
from batchwire.wire.params import pack

_MOST_ITEMS = 10_000  # More are data, and no setting.
_MOST_DEPTH = 3
_INSTALLED = {"site-packages", "dist-packages"}
_STANDARD = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib"))
_OURS = ("batchwire", "batchwire_server")
_CONFIG = re.compile(r"cfg|conf|configs?|settings|options|opts|hparams|params", re.IGNORECASE)


def read_globals(target: Any) -> dict[str, str]:
    """By name, of the plain data that it names, and that the user's functions and classes which it leads to do."""
    values, words = _named_by(target)
    home, digests = getattr(target, "__module__", None), {}
    queue = [(name, value, False) for name, value in values.items()]
    for name, value, is_flag in queue:
        path = name.rpartition(":")[2]
        if path.startswith("__") or (type(value) in (list, tuple, dict) and len(value) > _MOST_ITEMS):
            continue
        if not is_flag and issubclass(type(value), str | PurePath) and os.path.isabs(value):
            continue  # It follows from where the script lies, or from the machine.
        try:
            packed = pack(name, value)
        except SettingsError:
            if path.count(".") >= _MOST_DEPTH or (settings := _settings_of(value, home)) is None:
                continue
            packed, are_flags = "settings", issubclass(type(value), Namespace | SimpleNamespace)
            queue += [(f"{name}.{key}", settings[key], are_flags) for key in sorted(words) if key in settings]
        digests[name] = hashlib.sha256(json.dumps(packed).encode()).hexdigest()[:16]
    return digests


def words_of(target: Any) -> set[str]:
    """The names and the strings in its code, and in that of the user's functions and classes that it leads to."""
    return _named_by(target)[1]


def _named_by(target: Any) -> tuple[dict[str, Any], set[str]]:
    """The target's own module is `__main__` on one side only, so its globals go by their bare names."""
    values: dict[str, Any] = {}
    words: set[str] = set()
    home, owners = getattr(target, "__module__", None), {id(target): target}
    queue = [target]
    for owner in queue:
        for function in functions_of(owner):
            scope = function.__globals__
            for code in codes_in(function.__code__) if function.__module__ == home or is_users(scope) else ():
                words.update(code.co_names, (one for one in code.co_consts if type(one) is str))
                for module, name, value in _globals_in(code, scope):
                    values[name if module == home else f"{module}:{name}"] = value
                    if (found := _code_of(value)) is not None and id(found) not in owners:
                        queue.append(owners.setdefault(id(found), found))
    return values, {word for word in words if not word.startswith("__")}


def _code_of(value: Any) -> Any:
    """A function or a class, or the class of a dataset or a transform. That of a configuration names every setting."""
    if (kind := type(value)) is FunctionType or issubclass(kind, type):
        return value
    is_used = any(name in vars(base) for base in kind.__mro__ for name in ("__call__", "__getitem__", "__iter__"))
    return kind if is_used and not issubclass(kind, Mapping) else None


def _globals_in(code: CodeType, scope: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Each with its module. Those of other modules count where the code names both, as `data.SIZE` does."""
    named, modules = [], list[Any]()
    for one in dis.get_instructions(code):
        if one.opname == "LOAD_GLOBAL" and one.argval in scope:
            named.append((scope.get("__name__", ""), one.argval, scope[one.argval]))
        elif one.opname == "IMPORT_NAME":
            modules += map(sys.modules.get, (one.argval, f"{scope.get('__package__')}.{one.argval}"))
    modules += [value for _, _, value in named]
    for place, module in enumerate(modules):
        if type(module) is ModuleType and not any(module is one for one in modules[:place]) and is_users(vars(module)):
            found = {name: vars(module)[name] for name in code.co_names if name in vars(module)}
            named += [(module.__name__, name, value) for name, value in found.items()]
            modules += found.values()
    return iter(named)


def is_users(module: Mapping[str, Any]) -> bool:
    """Whether these are the globals of a module that is neither Python's, a library's nor ours."""
    path = module.get("__file__") or next(iter(module.get("__path__", ())), None)
    package = str(module.get("__name__")).partition(".")[0]
    if not isinstance(path, str) or package in _OURS:
        return False
    return not path.startswith(_STANDARD) and _INSTALLED.isdisjoint(path.split(os.sep))


def _settings_of(value: Any, home: str | None) -> dict[Any, Any] | None:
    """Of what may hold a configuration. A library's other objects have attributes that differ between machines."""
    kind = value if issubclass(type(value), type) else type(value)
    if issubclass(type(value), dict):
        return dict(dict.items(value)) if dict.__len__(value) <= _MOST_ITEMS else None
    if kind is ModuleType:
        return vars(value) if _CONFIG.fullmatch(value.__name__.rpartition(".")[2]) else None
    is_own = kind.__module__ == home or _CONFIG.fullmatch(kind.__name__) or is_dataclass(kind)
    is_own = is_own or is_users(getattr(sys.modules.get(kind.__module__), "__dict__", {}))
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
