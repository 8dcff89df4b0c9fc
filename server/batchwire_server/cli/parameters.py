"""A trainer's parameters in a terminal: read from `--param NAME=VALUE`, and printed in the same notation."""

import ast
import json
import math
import re
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from batchwire.errors import SettingsError
from batchwire.wire.params import NAMESPACE, UNSENT, Params, unpack

Param = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=VALUE",
        help="Pass the served function this argument, as a trainer would: JSON, a Python literal, Path('...') or text.",
        show_default=False,
    ),
]

_CALLS = {"Path": Path, "float": float}


def read_params(flags: Sequence[str] | None) -> dict[str, Any]:
    """As `RemoteLoader` takes them. `args.size` is an attribute of the namespace `args`."""
    values: dict[str, Any] = {}
    for flag in flags or ():
        name, equals, text = flag.partition("=")
        if not (name and equals):
            raise SettingsError(f"--param takes NAME=VALUE here, such as size=224, not {flag!r:.80}.")
        root, dot, attribute = name.partition(".")
        if root in values and bool(dot) != isinstance(values[root], Namespace):
            raise SettingsError(f"--param gives {root} both a value and attributes.")
        if dot:
            setattr(values.setdefault(root, Namespace()), attribute, _value(name, text))
        else:
            values[name] = _value(name, text)
    return values


def _value(name: str, text: str) -> Any:
    with suppress(json.JSONDecodeError):
        return Namespace() if (found := json.loads(text)) == NAMESPACE else unpack(name, found)
    with suppress(ValueError, SyntaxError, TypeError):
        return _evaluate(ast.parse(text.strip(), mode="eval").body)
    if re.match(r"""\s*([(\[{"']|Path\()""", text):  # A slip in a list must not pass for text.
        raise SettingsError(f"--param {name} is neither JSON nor a Python literal: {text:.80}")
    return text


def _evaluate(node: ast.expr | None) -> Any:
    """`ast.literal_eval`, with the calls that `_literal` writes."""
    match node:
        case ast.Call(func=ast.Name(id=name), args=[ast.Constant(value=str(text))], keywords=[]) if name in _CALLS:
            return _CALLS[name](text)
        case ast.List(elts=items):
            return list(map(_evaluate, items))
        case ast.Tuple(elts=items):
            return tuple(map(_evaluate, items))
        case ast.Dict(keys=keys, values=values):
            return dict(zip(map(_evaluate, keys), map(_evaluate, values), strict=True))
        case None:  # The key of **other.
            raise ValueError
    return ast.literal_eval(node)


def _literal(value: Any) -> str:
    match value:
        case Path():
            return f"Path({value.as_posix()!r})"
        case float() if not math.isfinite(value):
            return f"float('{value}')"
        case list():
            return f"[{', '.join(map(_literal, value))}]"
        case tuple():
            return f"({', '.join(map(_literal, value))}{',' * (len(value) == 1)})"
        case dict():
            return "{" + ", ".join(f"{_literal(key)}: {_literal(one)}" for key, one in value.items()) + "}"
    return repr(value)


def listed(params: Params) -> str:
    """Without what the function cannot read: the markers of namespaces, and attributes that were not sent."""
    shown = (
        f"{name}={_literal(unpack(name, value))}"
        for name, value in params.items()
        if value != NAMESPACE and not (isinstance(value, dict) and UNSENT in value)
    )
    return ", ".join(shown)


def signature(names: Sequence[str], required: Sequence[str], defaults: Params) -> str:
    """Open arguments, each with its default where that is plain data."""
    return ", ".join(
        f"{name}={_literal(unpack(name, defaults[name]))}"
        if name in defaults
        else name + " (required)" * (name.partition(".")[0] in required)
        for name in names
    )
