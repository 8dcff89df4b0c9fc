"""The containers that every client reads: how each is taken apart, and built again.

Released clients and fingerprints rest on this list as it is. Any other type belongs in `types.registry`.
"""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from batchwire.wire.codec.records import make_record, transformers_mappings

Items = Iterable[tuple[Any, Any]]


class Container(NamedTuple):
    """One type of value that holds other values."""

    tag: str  # The `t` of its node in a frame's tree.
    matches: Callable[[Any], bool]  # Takes a class.
    items: Callable[[Any], Items]  # Its children, each with its key, attribute name or position.
    build: Callable[[Any, list[Any], dict[str, Any]], Any]  # From the keys, the children and the node.
    keys: Literal["mapping", "record"] | None = None  # What its keys are, if they are sent.
    sent_as: Callable[[Any], Any] | None = None  # Changes it before it is encoded.


def _subclass(*bases: Any) -> Callable[[Any], bool]:
    return lambda kind: issubclass(kind, bases)


def _mapping(tag: str, matches: Callable[[Any], bool], build: Callable[[dict[Any, Any]], Any]) -> Container:
    return Container(
        tag, matches, lambda one: one.items(), lambda k, v, _: build(dict(zip(k, v, strict=True))), "mapping"
    )


def _transformers(tag: str) -> Container:
    def matches(kind: type) -> bool:
        return any(base.__name__ == tag and base.__module__.startswith("transformers.") for base in kind.__mro__)

    return _mapping(tag, matches, lambda mapping: transformers_mappings()[tag](mapping))


def _record(tag: str, matches: Callable[[Any], bool]) -> Container:
    return Container(tag, matches, _fields, lambda k, v, node: make_record(tag, node["name"], tuple(k), v), "record")


def _fields(record: Any) -> Items:
    names = getattr(record, "_fields", None) if isinstance(record, tuple) else None
    names = [field.name for field in dataclasses.fields(record)] if names is None else names
    return [(name, getattr(record, name, None)) for name in names]


def _set(kind: type) -> Container:
    # Sorted, since a set's own order changes with the process's hash seed.
    return Container(
        kind.__name__, _subclass(kind), lambda one: enumerate(sorted(one, key=repr)), lambda _, v, __: kind(v)
    )


def _packed_sequence(_: None, values: list[Any], __: object) -> PackedSequence:
    data, batch_sizes, sorted_indices, unsorted_indices = values
    return PackedSequence(
        data, torch.tensor(batch_sizes, dtype=torch.int64, device="cpu"), sorted_indices, unsorted_indices
    )


def _sizes_as_list(sequence: Any) -> Any:
    """As a list, `batch_sizes` is left on the CPU when the tensors move, where torch needs it."""
    return sequence._replace(batch_sizes=sequence.batch_sizes.tolist())


def _objects(_: None, values: list[Any], node: dict[str, Any]) -> Any:
    return np.fromiter(values, dtype=object, count=len(values)).reshape(node["shape"])


LIST = Container("list", _subclass(list), enumerate, lambda _, v, __: v)  # Stands for itself, with no tag.
OBJECTS = Container("objects", _subclass(), lambda one: enumerate(one.flat), _objects)  # Known by its dtype.
_TAGGED = (  # The first that matches is taken.
    OBJECTS,
    _mapping("OrderedDict", _subclass(OrderedDict), OrderedDict),
    _transformers("BatchEncoding"),
    _transformers("BatchFeature"),
    _mapping("dict", _subclass(Mapping), dict),
    Container("PackedSequence", _subclass(PackedSequence), _fields, _packed_sequence, sent_as=_sizes_as_list),
    _record("namedtuple", lambda kind: issubclass(kind, tuple) and hasattr(kind, "_fields")),
    _record("dataclass", dataclasses.is_dataclass),
    Container(
        "namespace",
        _subclass(SimpleNamespace),
        lambda one: vars(one).items(),
        lambda k, v, _: SimpleNamespace(**dict(zip(k, v, strict=True))),
        "record",
    ),
    Container("tuple", _subclass(tuple), enumerate, lambda _, v, __: tuple(v)),
    _set(set),
    _set(frozenset),
    Container("complex", _subclass(complex), lambda one: enumerate((one.real, one.imag)), lambda _, v, __: complex(*v)),
)
BY_TAG = {container.tag: container for container in _TAGGED}


def container_of(value: Any) -> Container | None:
    """`None` for a value that holds no others."""
    if isinstance(value, np.ndarray | np.generic):
        return OBJECTS if value.dtype == object else None
    return _by_class(value.__class__)


@lru_cache(maxsize=1024)
def _by_class(kind: type) -> Container | None:
    return next((container for container in (LIST, *_TAGGED) if container.matches(kind)), None)
