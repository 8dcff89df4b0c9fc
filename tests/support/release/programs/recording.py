"""Batches and loops as plain data. This module imports nothing of batchwire."""

import dataclasses
import hashlib
import re
import sys
from collections.abc import Mapping
from itertools import islice
from types import SimpleNamespace

import numpy as np
import torch


def plain(value):
    """The same for two values only if their structure, type names, dtypes, shapes and bytes are."""
    return type(value).__name__, _content(value)


def _content(value):
    if isinstance(value, torch.Tensor):
        raw = value.reshape(-1).view(torch.uint8).numpy().tobytes() if value.numel() else b""
        return str(value.dtype), tuple(value.shape), str(value.device), _digest(raw)
    if isinstance(value, np.ndarray | np.generic):
        content = plain(value.tolist()) if value.dtype.hasobject else _digest(value.tobytes())
        return value.dtype.str, value.shape, content
    if isinstance(value, Mapping):
        return [(plain(key), plain(item)) for key, item in value.items()]
    if dataclasses.is_dataclass(value):
        return [(field.name, plain(getattr(value, field.name))) for field in dataclasses.fields(value)]
    if isinstance(value, SimpleNamespace):
        return plain(vars(value))
    if isinstance(value, list | tuple):
        return getattr(value, "_fields", None), [plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value))
    return repr(value)


def _digest(raw):
    return hashlib.sha256(raw).hexdigest()[:16]


def attributes(value, *names):
    return {name: getattr(value, name) for name in names}


def batch_info(last):
    return last and attributes(last, "epoch", "step", "indices", "skipped", "repeated")


def take(loader, steps=None):
    """One loop, or its first steps: each batch with what `loader.last` says of it."""
    return [{**batch_info(loader.last), "batch": plain(batch)} for batch in islice(loader, steps)]


def as_released(state):
    """A state or a dataset's description, without the second part that later releases add to a fingerprint."""
    return {**state, "fingerprint": re.sub(r"\+[0-9a-f.]{34}$", "", state["fingerprint"])}


def hide_transformers():
    """Makes this process a trainer that lacks the package, and so gets stand-ins for its mappings."""
    sys.modules["transformers"] = None
