"""A served function's result, taken apart: each loader in it under a name of its own, and the shape around them."""

import re
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader, Dataset

from batchwire.errors import SettingsError
from batchwire_server.pipeline.definition import Pipeline

_MOST_PARTS = 256  # A longer list is a dataset of samples.


def take_apart(name: str, value: Any) -> tuple[dict[str, Any], Any]:
    """What is to be served, by name, and the shape."""
    if not _is_group(value):
        return {name: value}, {"loader": name}
    parts: dict[str, Any] = {}
    shapes = []
    for key, one in value.items() if isinstance(value, Mapping) else enumerate(value):
        if not (_is_loader(one) or _is_group(one)):
            raise SettingsError(f"its result holds a {type(one).__name__} at {key!r}, which is no loader.")
        found, shape = take_apart(f"{name}.{re.sub(r'[^A-Za-z0-9_-]+', '-', str(key))}", one)
        parts |= found
        shapes.append([key, shape])
    return parts, {"dict" if isinstance(value, Mapping) else "tuple": shapes}


def _is_loader(value: Any) -> bool:
    return isinstance(value, DataLoader | Pipeline | Dataset)


def _is_group(value: Any) -> bool:
    if not isinstance(value, tuple | list | dict) or len(value) > _MOST_PARTS:
        return False
    return any(_is_loader(one) or _is_group(one) for one in (value.values() if isinstance(value, dict) else value))
