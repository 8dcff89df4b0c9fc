"""A batch from a frame. The arrays come first, so that they can move to a device before the tree is built."""

from collections import OrderedDict
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from batchwire.errors import ProtocolError
from batchwire.wire.codec.arrays import decode_array
from batchwire.wire.codec.containers import make_record, transformers_mappings
from batchwire.wire.reader import Frame


def decode_arrays(frame: Frame) -> list[Any]:
    try:
        return list(map(decode_array, frame.header["arrays"], frame.payloads))
    except Exception as error:
        raise ProtocolError(f"The server sent an array that this client cannot build: {error!r}") from error


def build_batch(frame: Frame, arrays: list[Any]) -> Any:
    try:
        return _build(frame.header["tree"], arrays)
    except Exception as error:
        raise ProtocolError(f"The server sent a batch that this client cannot build: {error!r}") from error


def _build(node: Any, arrays: list[Any]) -> Any:
    kind = type(node)
    if kind is list:
        return [_build(child, arrays) for child in node]
    if kind is not dict:
        return node
    tag = node["t"]
    if tag == "array":
        return arrays[node["i"]]
    if tag == "scalar":
        return arrays[node["i"]][()]
    if tag == "int":
        return int(node["v"], 16)
    values = [_build(child, arrays) for child in node["v"]]
    if tag == "tuple":
        return tuple(values)
    if "k" not in node:
        return _build_sequence(tag, node, values)
    keys = _build(node["k"], arrays)
    if tag in ("namedtuple", "dataclass"):
        return make_record(tag, node["name"], tuple(keys), values)
    mapping = dict(zip(keys, values, strict=True))
    if tag == "dict":
        return mapping
    if tag == "OrderedDict":
        return OrderedDict(mapping)
    if tag == "namespace":
        return SimpleNamespace(**mapping)
    if tag in ("BatchEncoding", "BatchFeature"):
        return transformers_mappings()[tag](mapping)
    raise ValueError(f"unknown container {tag!r}")


def _build_sequence(tag: str, node: dict[str, Any], values: list[Any]) -> Any:
    if tag == "PackedSequence":
        data, batch_sizes, sorted_indices, unsorted_indices = values
        sizes = torch.tensor(batch_sizes, dtype=torch.int64, device="cpu")
        return PackedSequence(data, sizes, sorted_indices, unsorted_indices)
    if tag == "objects":
        return np.fromiter(values, dtype=object, count=len(values)).reshape(node["shape"])
    if tag == "complex":
        return complex(*values)
    if tag == "set":
        return set(values)
    if tag == "frozenset":
        return frozenset(values)
    raise ValueError(f"unknown container {tag!r}")
