"""Parameters: the arguments of a served function, as JSON that keeps their types.

What JSON lacks is a map with one tag as its key, such as `{"$tuple": [224, 224]}`. An `argparse.Namespace` is spread
out: `args` is a marker, and each of its attributes is a parameter of its own, such as `args.size`.
"""

import json
import math
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from batchwire.errors import SettingsError

MAX_PARAMS_BYTES = 32_768  # They travel in URLs, and in every state.
NAMESPACE = {"$namespace": True}
UNSENT = "$unsent"  # An attribute of a namespace that is not plain data. It holds the type's name, and cannot be read.
_MAX_DEPTH = 32
_PLAIN = "None, bool, int, float, str and Path, in lists, tuples and dicts, or in an argparse.Namespace"

Params = dict[str, Any]  # Each value as it travels.


class Variant(NamedTuple):
    """The choice of one build of a target."""

    params: str = ""  # As `to_text` gives them.
    code: str = ""  # A version of the code, on a server that reloads it. Default: the newest.

    def entries(self) -> dict[str, Any]:
        """Its keys in a request, which earlier servers refuse."""
        return {name: value for name, value in (("params", from_text(self.params)), ("code", self.code)) if value}


def pack_params(values: Mapping[str, Any]) -> Params:
    if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
        raise SettingsError(f"params must be a dict by name, such as {{'size': 224}}, not {values!r:.80}.")
    packed: Params = {}
    for name, value in values.items():
        if type(value) not in (Namespace, SimpleNamespace):
            packed[name] = pack(name, value)
            continue
        packed[name] = NAMESPACE
        for attribute, one in vars(value).items():
            try:
                packed[f"{name}.{attribute}"] = pack(attribute, one)
            except SettingsError:  # Scripts keep a device or a logger there, which no loader needs.
                packed[f"{name}.{attribute}"] = {UNSENT: type(one).__name__}
    return packed


def pack(name: str, value: Any, depth: int = 0) -> Any:
    """Raises `SettingsError` for what would not come back as it is, such as a subclass of a plain type."""
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        value = value.item()
    kind = type(value)
    if kind is float and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, PurePath):
        return {"$path": value.as_posix()}
    if kind not in (list, tuple, dict) or depth > _MAX_DEPTH:
        what = "is nested too deeply" if depth > _MAX_DEPTH else f"{'holds' if depth else 'is'} a {kind.__name__}"
        raise SettingsError(
            f"The parameter {name} {what}, and only plain data goes to the server: {_PLAIN}. "
            "Pass what it is made from, and make it inside the served function."
        )
    if kind is not dict:
        items = [pack(name, one, depth + 1) for one in value]
        return items if kind is list else {"$tuple": items}
    if all(type(key) is str and not key.startswith("$") for key in value):
        return {key: pack(name, one, depth + 1) for key, one in value.items()}
    return {"$items": [[pack(name, one, depth + 1) for one in item] for item in value.items()]}


def unpack(name: str, value: Any) -> Any:
    try:
        return _unpack(value, 0)
    except (TypeError, ValueError) as error:
        raise SettingsError(f"The parameter {name} cannot be read: {error}.") from None


def _unpack(value: Any, depth: int) -> Any:
    if depth > 2 * _MAX_DEPTH:
        raise ValueError("it is nested too deeply")
    if isinstance(value, list):
        return [_unpack(one, depth + 1) for one in value]
    if not isinstance(value, dict):
        return value
    match list(value.items()):
        case [("$tuple", list(items))]:
            return tuple(_unpack(items, depth))
        case [("$items", list(items))]:
            return dict(_unpack(items, depth))
        case [("$path", str(text))]:
            return Path(text)
        case [("$float", str(text))]:
            return float(text)
    if tags := [key for key in value if key.startswith("$")]:
        raise ValueError(f"{tags[0]!r:.40} is no known tag, or is misused")
    return {key: _unpack(one, depth + 1) for key, one in value.items()}


def to_text(params: Params, limit: int | None = MAX_PARAMS_BYTES) -> str:
    """Equal for equal parameters, and empty for none. The order within a dict counts, as it may to the function."""
    text = json.dumps(dict(sorted(params.items())), separators=(",", ":")) if params else ""
    if limit is not None and len(text) > limit:
        largest = max(params, key=lambda name: len(json.dumps(params[name])))
        raise SettingsError(
            f"The parameters take {len(text):,} bytes, and the limit is {limit:,}. The largest is "
            f"{largest:.80}. Put such data in a file on the server, and pass its name."
        )
    return text


def from_text(text: str) -> Params:
    try:
        params = json.loads(text or "{}")
    except (ValueError, RecursionError):
        params = None
    if not isinstance(params, dict):
        raise SettingsError(f'params must be a JSON object, such as {{"size": 224}}, not {text!r:.80}.')
    return params


def same(one: Any, other: Any) -> bool:
    """Whether two packed values are equal, types included: 1 is neither 1.0 nor True."""
    return json.dumps(one) == json.dumps(other)


def differences(was: Params, now: Params) -> list[str]:
    def shown(params: Params, name: str) -> str:
        return f"{json.dumps(params[name]):.200}" if name in params else "the default"

    names = [name for name in sorted(was | now) if name not in was or name not in now or not same(was[name], now[name])]
    return [f"the parameter {name} was {shown(was, name)}, and is {shown(now, name)}" for name in names]
