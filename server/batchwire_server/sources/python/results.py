"""A served function's result, taken apart: each loader in it under a name of its own, and the shape around them.

`batchwire.offloading.shapes` puts it together again.
"""

import base64
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from batchwire.errors import BatchwireError, SettingsError
from batchwire.wire.codec.encode import encode_batch
from batchwire.wire.params import pack
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.pipeline.reach import attributes, is_a

_MOST_PARTS = 256  # A longer list is a dataset of samples.
_MOST_BYTES = 2**23  # Of one value beside the loaders.
_VIEWS = ("sampler", "batch_sampler", "dataset")

Shape = dict[str, Any]


class Parts(dict[str, Any]):
    """What is to be served of one result, by name, and its `shape`."""

    def __init__(self, name: str, result: Any) -> None:
        super().__init__()
        self._views: dict[int, Shape] = {}
        if not _holds_loader(result):
            self[name], self.shape = result, {"loader": name}
            return
        found = list(_loaders(name, result))
        loaders = [(path, one) for path, one in found if not _is_dataset(one)]
        for path, loader in loaders:
            self._add(path, loader, "loader")
        for path, dataset in found:  # Beside loaders, a dataset is there to be asked for its length or its classes.
            self._add(path, dataset, "dataset" if loaders else "loader")
        self.shape = self.shape_of(result, "its result")

    def _add(self, path: str, value: Any, kind: str) -> None:
        if id(value) in self._views:
            return
        name, number = path, 1
        while name in self:  # Keys such as "a b" and "a-b", or 1 and "1".
            name = f"{path}-{(number := number + 1)}"
        self[name], self._views[id(value)] = value, {kind: name}
        if (loader := inner_loader(value)) is not None:
            for view in _VIEWS:
                if (part := getattr(loader, view)) is not None:
                    self._views.setdefault(id(part), {view: name})
            if (inner := getattr(loader.batch_sampler, "sampler", None)) is not None:
                self._views.setdefault(id(inner), {"sampler": name})

    def shape_of(self, value: Any, path: str) -> Shape:
        """Raises `SettingsError` for what cannot go to the trainer."""
        if id(value) in self._views:
            return self._views[id(value)]
        is_group = isinstance(value, tuple | list | dict) and len(value) <= _MOST_PARTS
        if not is_group:
            return _data_shape(value, path)
        if isinstance(value, dict):
            keys = [_data_shape(key, f"a key of {path}") for key in value]
            items = [self.shape_of(one, f"{path}[{key!r}]") for key, one in value.items()]
            return {"dict": items, "keys": keys}
        items = [self.shape_of(one, f"{path}[{at}]") for at, one in enumerate(value)]
        if fields := getattr(value, "_fields", None):
            return {"tuple": items, "type": type(value).__name__, "fields": list(fields)}
        return {"list" if isinstance(value, list) else "tuple": items}


def inner_loader(value: Any) -> DataLoader[Any] | None:
    """The `DataLoader` that this is, or that it wraps."""
    if isinstance(value, Pipeline):
        value = value.defaults.loader
    if isinstance(value, DataLoader):
        return value
    if hasattr(type(value), "__iter__") and not hasattr(type(value), "__getitem__"):
        return next((one for _, _, one in attributes(value) if is_a(one, DataLoader)), None)
    return None


def _data_shape(value: Any, path: str) -> Shape:
    with suppress(BatchwireError):
        if isinstance(value, torch.Tensor | np.ndarray):
            frame = encode_batch(value, {"step": 0, "consumed": 0}, ("types",), max_bytes=_MOST_BYTES)
            return {"array": base64.b64encode(b"".join(frame)).decode()}
        if len(text := json.dumps(pack(path, value))) <= _MOST_BYTES:
            return {"value": text}
    raise SettingsError(
        f"{path} is a {type(value).__name__}, which cannot go to the trainer. Loaders can, with their own samplers and "
        f"datasets, and so can plain data, tensors and arrays of up to {_MOST_BYTES >> 20} MB. Make it outside the "
        "served function, or return what it is made from."
    )


def _is_dataset(value: Any) -> bool:
    bases = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(value).__mro__}
    return isinstance(value, Dataset) or bool(bases & {("datasets", "Dataset"), ("datasets", "IterableDataset")})


def _is_loader(value: Any) -> bool:
    return isinstance(value, Pipeline) or _is_dataset(value) or inner_loader(value) is not None


def _holds_loader(value: Any) -> bool:
    return next(_loaders("", value), None) is not None


def _loaders(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if _is_loader(value):
        yield path, value
    elif isinstance(value, tuple | list | dict) and len(value) <= _MOST_PARTS:
        keys = value if isinstance(value, Mapping) else getattr(value, "_fields", range(len(value)))
        for key, one in zip(keys, value.values() if isinstance(value, Mapping) else value, strict=True):
            yield from _loaders(f"{path}.{re.sub(r'[^A-Za-z0-9_-]+', '-', str(key))}", one)
