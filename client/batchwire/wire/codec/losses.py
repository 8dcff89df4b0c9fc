"""What a value loses on its way to the trainer, for the warnings that say so."""

from collections import UserDict
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from batchwire.wire.codec.containers import container_of
from batchwire.wire.codec.registration import full_name
from batchwire.wire.codec.types.objects import attributes
from batchwire.wire.codec.types.registry import how_to_register

DROPPED = object()

_STORAGE: dict[type, tuple[str, ...]] = {UserDict: ("data",), np.memmap: ("filename", "offset", "mode")}
_OWN_CLASS = ("BatchEncoding", "BatchFeature")  # Containers that the trainer builds again, with their attributes.
_MAX_DEPTH = 8


def lost_attributes(value: Any) -> str | None:
    """A warning for an unregistered array, container or record that has attributes beside its contents."""
    cls = value.__class__
    if not _may_have_more(cls) or not (found := attributes(value)):
        return None
    container = container_of(value)
    if container.tag in _OWN_CLASS if container else not isinstance(value, np.ndarray):
        return None
    sent = dict(container.items(value)) if container and container.keys else {}
    storage = [name for base, names in _STORAGE.items() if isinstance(value, base) for name in names]
    lost = [
        name
        for name, held in found.items()
        if held is not None and sent.get(name) is not held and name not in storage and _is_public(cls, name)
    ]
    if not lost:
        return None
    return (
        f"A {full_name(cls)} in the batch arrives without its attributes ({', '.join(lost)}). {how_to_register(cls)}."
    )


@lru_cache(maxsize=1024)
def _may_have_more(cls: type) -> bool:
    """Any other mapping keeps its items in its attributes, in a way of its own."""
    if issubclass(cls, Mapping) and not issubclass(cls, dict | UserDict):
        return False
    return bool(cls.__dictoffset__ or getattr(cls, "__slots__", None))


def _is_public(cls: type, name: Any) -> bool:
    return isinstance(name, str) and (name[:1] != "_" or isinstance(getattr(cls, name[1:], None), property))


def pruned(value: Any, path: str, can_send: Callable[[Any], bool], dropped: set[str], depth: int = 0) -> Any:
    """It without the dict entries that cannot be sent, whose paths join `dropped`. `DROPPED` if that is no help."""
    if can_send(value):
        return value
    if depth < _MAX_DEPTH and type(value) in (list, tuple):
        items = [pruned(item, path, can_send, dropped, depth + 1) for item in value]
        if not any(item is DROPPED for item in items):
            return type(value)(items)
    elif depth < _MAX_DEPTH and isinstance(value, dict):
        dropped.update(f"{path}.<{type(key).__name__}>" for key in value if not can_send(key))
        items = [(key, item) for key, item in value.items() if can_send(key)]
        entries = {key: pruned(item, f"{path}.{key}", can_send, dropped, depth + 1) for key, item in items}
        return {key: item for key, item in entries.items() if item is not DROPPED}
    dropped.add(path)
    return DROPPED
