"""The client's stand-ins for container classes that live on the server. They hold data and no user code."""

import dataclasses
from collections import UserDict, namedtuple
from functools import cache, lru_cache, partial
from typing import Any

import torch


def make_record(tag: str, name: str, fields: tuple[str, ...], values: list[Any]) -> Any:
    """A namedtuple or dataclass with the name and the fields of the server's."""
    return _record_class(tag, name, fields)(*values)


@lru_cache(maxsize=256)
def _record_class(tag: str, name: str, fields: tuple[str, ...]) -> Any:
    # Both factories refuse a name that is not a plain identifier; special names could replace methods.
    if not name.isidentifier() or any(field.startswith("__") for field in fields):
        raise ValueError(f"{name!r} with fields {fields!r} is not a record")
    # Hashed by value, since the server's may be frozen and serve as a key.
    make_dataclass = partial(dataclasses.make_dataclass, unsafe_hash=True)
    factory: Any = partial(namedtuple, rename=True) if tag == "namedtuple" else make_dataclass
    kind = factory(name, fields)
    kind.__reduce__ = lambda self: (make_record, (tag, name, fields, [getattr(self, field) for field in fields]))
    return kind


class TensorDict(UserDict[str, Any]):
    """A stand-in for `BatchEncoding` and `BatchFeature` where the trainer has no transformers."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["data"][name]
        except KeyError:
            raise AttributeError(name) from None

    def to(self, device: Any, *, non_blocking: bool = False) -> "TensorDict":
        for key, value in self.data.items():
            if isinstance(value, torch.Tensor):
                self.data[key] = value.to(device=device, non_blocking=non_blocking)
        return self


@cache
def transformers_mappings() -> dict[str, Any]:
    try:
        from transformers import BatchEncoding, BatchFeature
    except ImportError:
        return {"BatchEncoding": TensorDict, "BatchFeature": TensorDict}
    return {"BatchEncoding": BatchEncoding, "BatchFeature": BatchFeature}
