"""The decoder: a batch from a frame. Arrays come first, so that they can move to a device before the tree is built."""

import inspect
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from batchwire.errors import BatchwireError, ProtocolError, SettingsError
from batchwire.wire.codec.arrays import TORCH_DTYPES, Payload, Spec, decode_array
from batchwire.wire.codec.containers import BY_TAG
from batchwire.wire.codec.expansion import Allocate, Compact, checked_bytes, expand_on_host
from batchwire.wire.codec.palette_layout import PREFIX
from batchwire.wire.codec.registration import BY_NAME, full_name, line_to_add
from batchwire.wire.codec.types.kind import Kind, listed
from batchwire.wire.codec.types.objects import CONTENTS, TensorSubclass
from batchwire.wire.codec.types.registry import KINDS, find_class
from batchwire.wire.messages import Batch

_NODES = (dict, list)  # Anything else stands for itself.
_MAX_WARNINGS = 1024

_warned: set[str] = set()


class Placement(NamedTuple):
    """Where a batch's tensors belong."""

    device: torch.device
    pin: bool  # For a device other than the CPU, this is only about the way there.

    @property
    def moves(self) -> bool:
        return self.device.type != "cpu"

    @property
    def pins(self) -> bool:
        return self.pin and not self.moves


_CPU = Placement(torch.device("cpu"), False)


class Placed(list[Any]):
    """Arrays that have been delivered, and the place for whatever can follow them only once it is built."""

    def __init__(self, arrays: Iterable[Any], placement: Placement) -> None:
        super().__init__(arrays)
        self.placement = placement


class _NotTheServers(Exception):
    """The carrier of a failure on the trainer's own side, such as a full GPU. Its cause is raised as it is."""


def decode_arrays(message: Batch, allocate: Allocate | None = None, *, expand: bool = True) -> list[Any]:
    """`allocate` gives the memory for large expansions. Without `expand`, a tensor that is not raw stays `Compact`."""
    try:
        if expand and message.transit is None:  # It has no palette.
            return list(map(decode_array, message.arrays, message.payloads))
        return [_decode(*array, allocate, expand) for array in zip(message.arrays, message.payloads, strict=True)]
    except Exception as error:
        raise ProtocolError(f"The server sent an array that this client cannot build: {error!r}") from error


def _decode(spec: Spec, payload: Payload, allocate: Allocate | None, expand: bool) -> Any:
    library, _, shape, encoding = spec
    if not expand and library == "torch" and encoding != "raw" and all(shape):
        return Compact(spec, checked_bytes(spec, payload))
    return expand_on_host(spec, payload, allocate) if encoding.startswith(PREFIX) else decode_array(spec, payload)


def build_batch(message: Batch, arrays: list[Any]) -> Any:
    try:
        return _build(message.tree, arrays, arrays.placement if type(arrays) is Placed else _CPU)
    except (BatchwireError, Warning):  # A warning is raised where the user has asked for that.
        raise
    except _NotTheServers as carrier:
        failure: BaseException = carrier.args[0]
    except Exception as error:
        raise ProtocolError(f"The server sent a batch that this client cannot build: {error!r}") from error
    raise failure


def _build(node: Any, arrays: list[Any], place: Placement) -> Any:
    kind = type(node)
    if kind is list:
        return [_build(child, arrays, place) if type(child) in _NODES else child for child in node]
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
        if tag == "host":
            return _host_tensor(node, arrays, place)
        if tag == "warned":
            _warn_once(node["warning"])
            return _build(node["v"], arrays, place)
        if tag not in KINDS:
            raise ValueError(f"unknown container {tag!r}")
        return _typed(KINDS[tag], node, arrays, place)
    keys = _build(node["k"], arrays, place) if container.keys else None
    if container.keys == "record":
        _check_record(node["name"], keys)
    values = [arrays[n["i"]] if type(n) is dict and n["t"] == "array" else _build(n, arrays, place) for n in node["v"]]
    return container.build(keys, values, node)


def _check_record(name: str, keys: Any) -> None:
    listed(keys)
    if name in BY_NAME:
        _warn_once(
            f"{name} is registered on this trainer but not on the server, so it arrives as a stand-in with no methods. "
            f"Add {line_to_add(name, BY_NAME[name].flatten is not None)} to a module that the server loads."
        )


def _host_tensor(node: dict[str, Any], arrays: list[Any], place: Placement) -> Any:
    """A tensor that delivery has left alone. It moves here if the trainer's class is not one that moves it."""
    if not isinstance(array := arrays[node["i"]], torch.Tensor):  # Else another node shares it.
        tensor = torch.from_numpy(array).view(TORCH_DTYPES[node["dtype"]])
        if place.moves or place.pins:
            tensor = _locally(tensor.to, place.device) if place.moves else _locally(tensor.pin_memory)
        arrays[node["i"]] = tensor
    return arrays[node["i"]]


def _typed(kind: Kind, node: dict[str, Any], arrays: list[Any], place: Placement) -> Any:
    try:
        cls = find_class(kind, node)
    except SettingsError as error:
        if not isinstance(kind, TensorSubclass) or "module" in node:
            raise
        _warn_once(f"{error} Until then it arrives as a plain tensor, without its attributes.")
        return _build(node["v"][node["k"].index(CONTENTS)], arrays, place)
    is_whole = kind.moves_whole(cls)
    inner = _CPU if is_whole and place.moves else place
    parts = {}
    for name, child in zip(node["k"], node["v"], strict=True):
        if type(name) is not str:
            raise ValueError("a part with no name")
        parts[name] = _build(child, arrays, _CPU if kind.stays_on_cpu(name) else inner)
    value = kind.build(cls, parts, inner.device)
    if "warning" in node:
        _warn_once(node["warning"])
    if is_whole and place.moves:
        done = _call_own(value, "to", place.device)
    else:
        done = _call_own(value, "pin_memory") if place.pins and kind.pins_itself(cls) else None
    return value if done is None else done  # A user's method may work in place.


def _call_own(value: Any, name: str, *arguments: Any) -> Any:
    method = getattr(value, name)
    try:
        return _locally(method, *arguments)
    except _NotTheServers:
        try:
            if inspect.ismethod(method):
                inspect.signature(method).bind(*arguments)
        except TypeError as error:
            call = f"{name}({', '.join(map(repr, arguments))})"
            raise SettingsError(
                f"A {full_name(type(value))} in the batch cannot take the call {call}: {error}. "
                "Give its other parameters defaults."
            ) from None
        raise


def _locally(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        raise _NotTheServers(error) from None


def _warn_once(message: str) -> None:
    if message not in _warned and len(_warned) < _MAX_WARNINGS:
        warnings.warn(str.__str__(message), stacklevel=2)
        _warned.add(message)
