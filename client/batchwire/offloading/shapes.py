"""The rebuilding of what a served function returned, with a `RemoteLoader` for each loader."""

import json
from collections import namedtuple
from collections.abc import Callable, Mapping
from typing import Any

from batchwire.errors import ProtocolError
from batchwire.streams.attributes import decode_attribute
from batchwire.wire.params import unpack


def rebuild(shape: Any, loader: Callable[[str], Any], scope: Mapping[str, Any]) -> Any:
    """`scope` is the function's globals, where the class of a named tuple may be."""

    def each(shapes: list[Any]) -> list[Any]:
        return [rebuild(one, loader, scope) for one in shapes]

    match shape:
        case {"loader": str(name)}:
            return loader(name)
        case {"sampler": str(name)}:
            return loader(name).sampler
        case {"batch_sampler": str(name)}:
            return loader(name).batch_sampler
        case {"dataset": str(name)}:
            return loader(name).dataset
        case {"value": str(text)}:
            return unpack("in the server's result", json.loads(text))
        case {"array": str(frame)}:
            return decode_attribute({"frame": frame})
        case {"tuple": list(items), "type": str(name), "fields": list(fields)}:
            own: Any = scope.get(name)
            is_known = isinstance(own, type) and getattr(own, "_fields", None) == tuple(fields)
            kind: Any = own if is_known else namedtuple(name, fields, rename=True)
            return kind._make(each(items))
        case {"tuple": list(items)}:
            return tuple(each(items))
        case {"list": list(items)}:
            return each(items)
        case {"dict": list(items), "keys": list(keys)}:
            return dict(zip(each(keys), each(items), strict=True))
    raise ProtocolError(f"The shape of the server's result cannot be read: {shape!r:.200}")


def holds_data(shape: Any) -> bool:
    """Whether there is more in it than loaders, their parts and `None`."""
    items = shape.get("tuple") or shape.get("list") or shape.get("dict") or ()
    return "array" in shape or shape.get("value", "null") != "null" or any(map(holds_data, items))
