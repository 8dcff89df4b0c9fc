"""The variables that both `set_epoch` and the loading of a sample mention. With a cache, none of them may change."""

import dis
from collections.abc import Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

from batchwire_server.caching.identity import codes_in, digest_of
from batchwire_server.pipeline.epochs import Epochs, find_targets, names_used
from batchwire_server.pipeline.reach import Place, is_a, namespace, walk

_NOT_LOADING = ("__init__", "__post_init__", "__repr__", "__str__", "set_epoch", "state_dict", "load_state_dict")


class Schedules:
    """The state of those variables before any call."""

    def __init__(self, dataset: Any) -> None:
        self._roots = {"dataset": dataset}
        self._names: set[str] = set()
        self._holders: dict[int, Any] = {}
        self._first: dict[str, str] = {}
        self._calls = Epochs.calls

    def follow(self, roots: Mapping[str, Any]) -> None:
        """Adds the `set_epoch` methods of one pipeline that holds the dataset."""
        if targets := find_targets(roots):
            self._names |= names_used(targets) & _loaded_names(self._roots)
            holders = (one for place in walk(targets) for one in (place.holder, namespace(place.value)))
            self._holders |= {id(one): one for one in holders}
            self._first = self._state()

    def changed(self) -> str | None:
        """The path of one that has changed. It looks again only after a call."""
        if self._names and self._calls != Epochs.calls:
            now = self._state()
            for path in sorted(now.keys() | self._first.keys()):
                if now.get(path) != self._first.get(path):
                    return path
            self._calls = Epochs.calls
        return None

    def _state(self) -> dict[str, str]:
        return {place.path: digest_of(place.value) for place in walk(self._roots) if self._counts(place)}

    def _counts(self, place: Place) -> bool:
        """An object's own variables count for themselves, and a container's items with it."""
        if not (isinstance(place.key, str) and place.key in self._names) or is_a(place.value, (MethodType, ModuleType)):
            return False
        is_code = place.in_code and is_a(place.value, (type, FunctionType))
        is_dataset = hasattr(type(place.value), "set_epoch")
        return not (is_code or is_dataset) and id(place.holder) in self._holders


def _loaded_names(roots: Mapping[str, Any]) -> set[str]:
    """The names and the texts that any code within reach reads, other than that which loads no sample."""
    names = set()
    for place in walk(roots):
        for value in vars(place.value).values() if is_a(place.value, type) else [place.value]:
            if type(value := getattr(value, "fget", value) if is_a(value, property) else value) is FunctionType:
                codes = () if value.__name__ in _NOT_LOADING else codes_in(value.__code__)
                steps = (step for code in codes for step in dis.get_instructions(code))
                names |= {step.argval for step in steps if type(step.argval) is str and _is_read(step.opname)}
    return names


def _is_read(operation: str) -> bool:
    return operation.startswith("LOAD") and "FAST" not in operation
