"""The call of a served function, with the server's arguments and a trainer's."""

import ast
import inspect
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from batchwire.errors import SettingsError
from batchwire.offloading.absent import Absent
from batchwire.offloading.marks import MARK
from batchwire.offloading.roles import AS_RANK
from batchwire.offloading.stages import STAGES
from batchwire.wire.params import NAMESPACE, UNSENT, Params, pack, unpack
from batchwire_server.sources.python.offer import Offer
from batchwire_server.sources.python.options import TEXT, PythonOptions

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def offer_of(function: Callable[..., Any], options: PythonOptions) -> Offer:
    every = _parameters(function)
    named = {name: one for name, one in every.items() if one.kind not in _VARIADIC}
    defaults = {}
    for name, one in named.items():
        with suppress(SettingsError):
            defaults[name] = pack(name, one.default)
    takes_any = any(one.kind is one.VAR_KEYWORD for one in every.values())
    fixed = {name: value for name, value in options.args.items() if takes_any or name.partition(".")[0] in named}
    own = (AS_RANK, STAGES) if isinstance(function, type) else (AS_RANK,)
    if (is_offloaded := hasattr(function, MARK)) and STAGES in own:
        defaults[STAGES] = ["fit"]
    return Offer(
        takes=tuple(named),
        takes_any=takes_any,
        required=tuple(name for name, one in named.items() if one.default is one.empty),
        defaults=defaults,
        fixed={name: pack(name, _fixed_value(name, value, named.get(name))) for name, value in fixed.items()},
        opened=tuple(options.params),
        opens_all=is_offloaded,
        own=own * is_offloaded,
    )


def arguments(params: Params, namespace: Callable[[str, dict[str, Any]], Any]) -> dict[str, Any]:
    """By name. `namespace` makes one from its name and its attributes."""
    values: dict[str, Any] = {}
    spaces: dict[str, dict[str, Any]] = {}
    for name, value in params.items():
        root, dot, attribute = name.partition(".")
        if not dot and value != NAMESPACE:
            values[name] = unpack(name, value)
            continue
        space = spaces.setdefault(root, {})
        if dot and isinstance(value, dict) and UNSENT in value:
            space[attribute] = Absent(
                f"{name} is a {value[UNSENT]!s:.80} on the trainer, and only plain data goes to the server. Keep what "
                f"it is made from in {root}, and make it inside the served function."
            )
        elif dot:
            space[attribute] = unpack(name, value)
    return values | {root: namespace(root, space) for root, space in spaces.items()}


def call(function: Callable[..., Any], values: Mapping[str, Any]) -> Any:
    named = dict(values)
    leading = [one for one in _parameters(function).values() if one.kind is one.POSITIONAL_ONLY]
    return function(*[named.pop(one.name, one.default) for one in leading], **named)


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        if isinstance(function, type) and hasattr(function, MARK):  # Its __new__ is the decorator's.
            return inspect.signature(partial(inspect.getattr_static(function, "__init__"), None)).parameters
        return inspect.signature(function).parameters
    except (TypeError, ValueError):  # Some built-in callables have no signature.
        return {}


def _fixed_value(name: str, value: Any, parameter: inspect.Parameter | None) -> Any:
    """A flag's text is read as JSON or as a Python literal, unless the argument is known to be text or a path."""
    text = value[TEXT] if isinstance(value, dict) and list(value) == [TEXT] else None
    kinds = set() if parameter is None else _kinds(parameter)
    if text is None:
        return Path(value) if isinstance(value, str) and kinds - {"None"} == {"Path"} else value
    if text in ("None", "null") and "None" in kinds:
        return None
    if kinds and kinds - {"None"} <= {"str", "Path"} and kinds != {"None"}:
        return text if "str" in kinds else Path(text)
    found = _literal(name, text)
    if isinstance(found, str) and kinds and kinds <= {"bool", "int", "float", "None"} and kinds != {"None"}:
        # "no" is true, and "2" * 3 is "222".
        raise SettingsError(f"--arg {name} must be {' or '.join(sorted(kinds))}, and what it was given is text.")
    return found


def _literal(name: str, text: str) -> Any:
    with suppress(ValueError):
        return unpack(name, json.loads(text))
    with suppress(ValueError, SyntaxError, TypeError):
        return ast.literal_eval(text)
    return text


def _kinds(parameter: inspect.Parameter) -> set[str]:
    """The names of the types that it takes, from its annotation or else its default. An annotation may be text."""
    annotation, default = parameter.annotation, parameter.default
    if annotation is not parameter.empty:
        text = annotation.__name__ if type(annotation) is type else str(annotation).replace("typing.", "")
        if text.startswith("Optional["):
            text = text.removeprefix("Optional[")[:-1] + "|None"
        return {part.strip().rpartition(".")[2] for part in text.split("|")} | ({"None"} if default is None else set())
    if default is parameter.empty or default is None:
        return set()
    return {"Path" if isinstance(default, PurePath) else type(default).__name__}
