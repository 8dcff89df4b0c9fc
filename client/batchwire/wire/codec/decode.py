"""The decoder: a batch from a frame. Arrays come first, so that they can move to a device before the tree is built."""

from typing import Any

from batchwire.errors import ProtocolError
from batchwire.wire.codec.arrays import decode_array
from batchwire.wire.codec.containers import BY_TAG
from batchwire.wire.messages import Batch

_NODES = (dict, list)  # Anything else stands for itself.


def decode_arrays(message: Batch) -> list[Any]:
    try:
        return list(map(decode_array, message.arrays, message.payloads))
    except Exception as error:
        raise ProtocolError(f"The server sent an array that this client cannot build: {error!r}") from error


def build_batch(message: Batch, arrays: list[Any]) -> Any:
    try:
        return _build(message.tree, arrays)
    except Exception as error:
        raise ProtocolError(f"The server sent a batch that this client cannot build: {error!r}") from error


def _build(node: Any, arrays: list[Any]) -> Any:
    kind = type(node)
    if kind is list:
        return [_build(child, arrays) if type(child) in _NODES else child for child in node]
    if kind is not dict:
        return node
    tag = node["t"]
    if tag == "array":
        return arrays[node["i"]]
    if tag == "scalar":
        return arrays[node["i"]][()]
    if tag == "int":
        return int(node["v"], 16)
    if (container := BY_TAG.get(tag)) is None:
        raise ValueError(f"unknown container {tag!r}")
    keys = _build(node["k"], arrays) if container.keys else None
    values = [arrays[n["i"]] if type(n) is dict and n["t"] == "array" else _build(n, arrays) for n in node["v"]]
    return container.build(keys, values, node)
