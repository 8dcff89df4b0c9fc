"""The encoder: a batch as a frame, which is a tree of plain values, with its arrays set aside.

`None`, booleans, numbers, text, bytes and lists stand for themselves. Everything else is a map whose `t` names
its kind.
"""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from batchwire.errors import DataError, LimitError
from batchwire.wire.bundles import Bundler
from batchwire.wire.codec.arrays import (
    Array,
    Mask,
    Narrow,
    Spec,
    Unsupported,
    encode_host_tensor,
    encode_ndarray,
    encode_stand_in,
    encode_tensor,
)
from batchwire.wire.codec.containers import BY_TAG, LIST, OBJECTS, Container, Items, container_of
from batchwire.wire.codec.losses import DROPPED, lost_attributes, pruned
from batchwire.wire.codec.palettes import Palettes
from batchwire.wire.codec.registration import BY_CLASS, full_name, line_to_add, wire_name
from batchwire.wire.codec.types.kind import Kind, Parts
from batchwire.wire.codec.types.registry import how_to_register, kind_of, name_class
from batchwire.wire.frames import BIN32, BIN_HEAD, MAX_BATCH_BYTES, TYPES, pack_header, pack_layout

logger = logging.getLogger("batchwire")

Piece = bytes | memoryview
_Form = type | tuple[str, ...]  # `tuple`, `list`, or the keys of a dict.

_PLAIN = frozenset({type(None), bool, float, str, bytes})
_USUAL: dict[type, Container] = {list: LIST, dict: BY_TAG["dict"], tuple: BY_TAG["tuple"]}
_TENSOR = {torch.Tensor}
_FLAT_TENSORS = 16
_JOINED_BYTES = 4096  # Below this, a copy costs less than one more piece.
_MAX_DEPTH = 64
_LEAVE_OUT = "To leave it out or convert it, use"
_UPGRADE = 'Upgrade batchwire on the trainer: its client does not ask for the encoding "types"'


def encode_batch(
    batch: Any,
    header: dict[str, Any],
    encodings: Collection[str] = (),
    max_bytes: int = MAX_BATCH_BYTES,
    palettes: Palettes | None = None,
    bundler: Bundler | None = None,
) -> Sequence[Piece]:
    """The pieces of a `batch` frame, which may share memory with `batch`. `header` gives its other entries.

    A `bundler` keeps a small batch back, and the pieces begin with what it has to send by now.
    """
    narrow, mask, typed = "narrow" in encodings, "mask" in encodings, TYPES in encodings
    if (form := _flat_form(batch)) is not None:
        tensors = batch.values() if type(batch) is dict else batch
        with suppress(Unsupported):  # The walk below sends it in another way, or says which it is.
            specs, data = zip(*[encode_tensor(one, narrow, mask, typed) for one in tensors], strict=True)
            if palettes is not None:
                specs, data = zip(*map(palettes.encode, specs, data), strict=True)
            size = sum([one.nbytes for one in tensors])
            return _frame(header, flat_layout(form, specs), specs, data, size, max_bytes, bundler)
    encoder = _Encoder(narrow, mask, typed)
    try:
        tree = encoder.node(batch, 0)
    except Unsupported as error:
        raise DataError(f"batch{''.join(reversed(encoder.path))} is {error}.") from None
    if palettes is not None:
        for place, spec in enumerate(encoder.specs):
            encoder.specs[place], encoder.data[place] = palettes.encode(spec, encoder.data[place])
    layout = pack_layout(tree, encoder.specs)
    return _frame(header, layout, encoder.specs, encoder.data, encoder.size, max_bytes, bundler)


def encode_flat(
    keys: tuple[str, ...] | None,
    leaves: Sequence[Narrow | Mask],
    header: dict[str, Any],
    encodings: Collection[str],
    max_bytes: int,
    palettes: Palettes | None = None,
    bundler: Bundler | None = None,
) -> Sequence[Piece]:
    """As `encode_batch` of a dict with these keys, or else a tuple, of the tensors that `leaves` stand for."""
    narrow, mask = "narrow" in encodings, "mask" in encodings
    specs, data, sizes = zip(*[encode_stand_in(leaf, narrow, mask) for leaf in leaves], strict=True)
    if palettes is not None:
        specs, data = zip(*map(palettes.encode, specs, data), strict=True)
    layout = flat_layout(tuple if keys is None else keys, specs)
    return _frame(header, layout, specs, data, sum(sizes), max_bytes, bundler)


def _flat_form(batch: Any) -> _Form | None:
    """The usual batch is a few tensors side by side, which need no walk."""
    kind = type(batch)
    if kind not in (dict, tuple, list) or not 0 < len(batch) <= _FLAT_TENSORS:
        return None
    if kind is dict:
        return tuple(batch) if {*map(type, batch)} == {str} and {*map(type, batch.values())} == _TENSOR else None
    return kind if {*map(type, batch)} == _TENSOR else None


@lru_cache(maxsize=4096)
def flat_layout(form: _Form, specs: tuple[Spec, ...]) -> bytes:
    leaves = [{"t": "array", "i": place} for place in range(len(specs))]
    if isinstance(form, tuple):
        return pack_layout({"t": "dict", "k": form, "v": leaves}, specs)
    return pack_layout(leaves if form is list else {"t": "tuple", "v": leaves}, specs)


def _frame(
    header: dict[str, Any],
    layout: bytes,
    specs: Sequence[Spec],
    arrays: Sequence[Array],
    size: int,
    max_bytes: int,
    bundler: Bundler | None,
) -> Sequence[Piece]:
    if bundler is not None and (due := bundler.add(header, layout, specs, arrays, size)) is not None:
        return due
    _check_size(size, max_bytes)
    joined = pack_header({"type": "batch", **header}, layout)
    _check_size(size + len(joined), max_bytes)
    pieces: list[Piece] = [] if bundler is None else [*bundler.flush()]
    for data in arrays:
        head = BIN_HEAD.pack(BIN32, count := data.nbytes)
        if count + len(joined) < _JOINED_BYTES:
            joined += head + data.tobytes()
        else:
            pieces += joined + head, data.reshape(-1).view(np.uint8).data
            joined = b""
    return [*pieces, joined]


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise LimitError(
            f"The batch holds {size:,} bytes, past the limit of {max_bytes:,} (the server's max_batch_mb). "
            "Use smaller batches, or raise the limit."
        )


@lru_cache(maxsize=1024)
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


class _Encoder:
    """One walk over a batch, which collects its arrays."""

    def __init__(self, narrow: bool, mask: bool, typed: bool) -> None:
        self._narrow, self._mask, self._typed = narrow, mask, typed
        self._on_host = False  # Within a part that delivery must leave on the CPU.
        self._shared: dict[int, tuple[Any, ...]] = {}  # A part and its node. Keeping the part keeps its id its own.
        self.specs: list[Spec] = []
        self.data: list[Array] = []
        self.size = 0
        self.path: list[str] = []  # Filled innermost first, while a failure unwinds.

    def node(self, value: Any, depth: int) -> Any:
        cls = type(value)
        if cls in _PLAIN:
            return value
        if cls is torch.Tensor and not self._on_host:
            try:
                return self._array("array", encode_tensor(value, self._narrow, self._mask, self._typed), value.nbytes)
            except Unsupported:  # Asking the registry first would slow every plain tensor.
                pass
        if cls is int:
            return value if -(2**63) <= value < 2**64 else {"t": "int", "v": hex(value)}
        if depth >= _MAX_DEPTH:
            raise Unsupported(f"nested more than {_MAX_DEPTH} deep, or holds itself")
        if cls in _USUAL:
            return self._container(_USUAL[cls], value, depth)
        if (kind := kind_of(value)) is None:
            return self._unregistered(value, depth)
        return self._parts(kind, value, depth) if self._typed else self._without_type(kind, value, depth)

    def _unregistered(self, value: Any, depth: int) -> Any:
        node = self._plain(value, depth)
        if (warning := lost_attributes(value)) is None:
            return node
        _warn_once(warning)
        return {"t": "warned", "warning": warning, "v": node} if self._typed else node

    def _plain(self, value: Any, depth: int) -> Any:
        if isinstance(value, torch.Tensor):
            if not self._on_host:
                return self._array("array", encode_tensor(value, self._narrow, self._mask), value.nbytes)
            node = self._array("host", encode_host_tensor(value, self._narrow, self._mask), value.nbytes)
            return {**node, "dtype": str(value.dtype).removeprefix("torch.")}
        if (container := container_of(value)) is not None:
            return self._container(container, value, depth)
        if isinstance(value, np.ma.MaskedArray):
            raise Unsupported("a masked array; send its data and its mask as two arrays")
        if isinstance(value, np.ndarray | np.generic) and not isinstance(value, str | bytes):
            encoded = encode_ndarray(np.asarray(value), self._narrow, self._mask)
            return self._array("array" if isinstance(value, np.ndarray) else "scalar", encoded, value.nbytes)
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, int | float):
            return self.node(int(value) if isinstance(value, int) else float(value), depth)
        if isinstance(value, bytes | bytearray):
            return bytes(value)
        cls = type(value)
        is_data = cls.__module__ != "builtins"
        raise Unsupported(f"a {full_name(cls)}{f'. {how_to_register(cls)}' if is_data else ', which cannot be sent'}")

    def _parts(self, kind: Kind, value: Any, depth: int) -> dict[str, Any]:
        named, parts = name_class(kind, value), kind.parts(value)
        before = len(self.specs), len(self._shared), len(self.path), self.size, self._on_host
        try:
            nodes = self._part_nodes(kind, value, parts, depth)
        except Unsupported as error:
            parts, dropped = self._sendable(kind, value, parts, depth)
            if not dropped:
                raise self._with_advice(error, type(value)) from None
            self._go_back(*before)
            nodes = self._part_nodes(kind, value, parts, depth)
            warning = (
                f"A {full_name(type(value))} in the batch arrives without {', '.join(sorted(dropped))}, which cannot "
                "be sent. To keep it, store it as plain data, or register its class with flatten= and unflatten=."
            )
            named["warning"] = f"{named['warning']} {warning}" if "warning" in named else warning
        if "warning" in named:
            _warn_once(named["warning"])
        return {"t": kind.tag, **named, "k": list(parts), "v": nodes}

    def _sendable(self, kind: Kind, value: Any, parts: Parts, depth: int) -> tuple[Parts, set[str]]:
        """The parts without what the kind can do without and cannot be sent, and the paths of that."""

        def can_send(part: Any) -> bool:
            with suppress(Unsupported):
                _Encoder(False, False, True).node(part, depth + 1)
                return True
            return False

        dropped: set[str] = set()
        kept = {
            name: pruned(part, name.lstrip("_"), can_send, dropped) if kind.is_optional(type(value), name) else part
            for name, part in parts.items()
        }
        return {name: part for name, part in kept.items() if part is not DROPPED}, dropped

    def _go_back(self, arrays: int, shared: int, path: int, size: int, on_host: bool) -> None:
        del self.specs[arrays:], self.data[arrays:], self.path[path:]
        self._shared = dict(list(self._shared.items())[:shared])
        self.size, self._on_host = size, on_host

    def _with_advice(self, error: Unsupported, holder: type) -> Unsupported:
        if holder not in BY_CLASS or BY_CLASS[holder].flatten is not None or _LEAVE_OUT in str(error):
            return error
        return Unsupported(f"{error}. {_LEAVE_OUT} {line_to_add(wire_name(holder), True)} on both sides")

    def _part_nodes(self, kind: Kind, value: Any, parts: Parts, depth: int) -> list[Any]:
        outer, is_whole, nodes = self._on_host, kind.moves_whole(kind.class_of(value)), []
        for name, part in parts.items():
            self._on_host = outer or is_whole or kind.stays_on_cpu(name)
            sent = self._shared if name in kind.shared else {}
            if id(part) not in sent:
                sent[id(part)] = part, *self._children([(name, part)], depth, ".{}" if name.isidentifier() else "")
            nodes.append(sent[id(part)][1])
        self._on_host = outer
        return nodes

    def _without_type(self, kind: Kind, value: Any, depth: int) -> Any:
        """What the first release sent for it, if anything."""
        name, unwound = full_name(type(value)), len(self.path)
        try:
            node = self._plain(value, depth)
        except (Unsupported, RuntimeError, TypeError):  # A library may refuse to be read as a plain value.
            del self.path[unwound:]
            raise Unsupported(f"a {name} ({kind.tag}). {_UPGRADE}") from None
        if kind.means_more:
            _warn_once(
                f"A {name} in the batch is sent as plain data, without its class and what that holds. {_UPGRADE}."
            )
        return node

    def _array(self, tag: str, encoded: tuple[Spec, Array], size: int) -> dict[str, Any]:
        self.specs.append(encoded[0])
        self.data.append(encoded[1])
        self.size += size
        return {"t": tag, "i": len(self.specs) - 1}

    def _container(self, container: Container, value: Any, depth: int) -> Any:
        items = list(container.items(value if container.sent_as is None else container.sent_as(value)))
        node: dict[str, Any] = {"t": container.tag}
        if container is OBJECTS:
            node["shape"] = value.shape
        if container.keys == "record":
            node["name"] = type(value).__name__
        if container.keys:
            node["k"] = self._children([(key, key) for key, _ in items], depth, " key {!r}")
        node["v"] = self._children(items, depth, ".{}" if container.keys == "record" else "[{!r}]")
        return node["v"] if container is LIST else node

    def _children(self, items: Items, depth: int, label: str) -> list[Any]:
        nodes = []
        for key, child in items:
            try:
                nodes.append(self.node(child, depth + 1))
            except Unsupported:
                self.path.append(label.format(key))
                raise
        return nodes
