"""Everything that a training script can observe of a batch, as a flat dict. It uses none of batchwire's code."""

import enum
import hashlib
import weakref
from collections.abc import Mapping
from pathlib import PurePath

import numpy as np
import torch
from PIL import Image, ImageFile
from tensordict import NonTensorData, NonTensorStack, TensorDictBase

from tests.support import tensor_bytes

_ATOMS = (type(None), int, float, str, bytes, slice, type, enum.Enum, PurePath, np.generic, np.dtype)
_TORCH_ATOMS = (torch.dtype, torch.device, torch.layout)


def facts(value, path="batch"):
    """The exact class and the content of every part, by its path."""
    content, parts = _take_apart(value)
    kind = Image.Image if isinstance(value, ImageFile.ImageFile) else type(value)  # Its file stays on the server.
    # MONAI collates the keys of `meta` through a set, so their order changes with the hash seed.
    found = {path: (kind, content, sorted(parts) if path.endswith("meta") else list(parts))}
    for name, part in parts.items():
        # MONAI traces each transform with its address, which no two processes share.
        if not (name == "[id]" and "applied_operations" in path):
            found |= facts(part, path + name)
    return found


def differences(got, expected):
    """Of two lists of batches' facts, as lines to read."""
    assert len(got) == len(expected)
    return [
        f"step {step}, {path}: {one.get(path)} is not {other.get(path)}"
        for step, (one, other) in enumerate(zip(got, expected, strict=True))
        for path in one | other
        if one.get(path) != other.get(path)
    ]


def _take_apart(value):
    if isinstance(value, _ATOMS + _TORCH_ATOMS):
        return repr(value), {}
    if isinstance(value, torch.Tensor):
        return _tensor(value)
    if isinstance(value, np.ndarray):
        return (value.dtype, value.shape, value.tolist() if value.dtype == object else _digest(value.tobytes())), {}
    if isinstance(value, Image.Image):
        pixels, palette = _digest(value.tobytes()), _digest(bytes(value.getpalette() or ()))
        return (value.mode, value.size, pixels, palette), _attributes(info=value.info)
    if isinstance(value, NonTensorData | NonTensorStack):
        return value.batch_size, _attributes(values=value.tolist())
    if isinstance(value, TensorDictBase):
        return (value.batch_size, value.names, value.device, value.is_locked), _items(value.items())
    if isinstance(value, weakref.ref):  # From one of PyG's stores to its graph.
        return type(value()), {}
    own = _attributes(**getattr(value, "__dict__", {}))
    if isinstance(value, Mapping):
        return None, _items(value.items()) | own
    if isinstance(value, list | tuple):
        return None, _items(enumerate(value)) | own
    assert own, f"nothing is known of a {type(value)}"
    return None, own


def _tensor(tensor):
    content = tensor.dtype, tensor.layout, tensor.device, tensor.requires_grad
    if tensor.is_nested:
        return content, _items(enumerate(tensor.unbind()))
    if tensor.layout is torch.sparse_coo:
        parts = _attributes(indices=tensor._indices(), values=tensor._values())
        return (*content, tensor.shape, tensor.is_coalesced()), parts
    if tensor.layout is torch.sparse_csr:
        parts = _attributes(rows=tensor.crow_indices(), columns=tensor.col_indices(), values=tensor.values())
        return (*content, tensor.shape), parts
    plain = tensor.as_subclass(torch.Tensor)
    channels_last = plain.is_contiguous(memory_format=torch.channels_last)
    return (*content, plain.shape, channels_last, _digest(tensor_bytes(plain))), _attributes(**vars(tensor))


def _items(pairs):
    return {f"[{key!r}]": part for key, part in pairs}


def _attributes(**parts):
    return {f".{name}": parts[name] for name in sorted(parts)}


def _digest(raw):
    return hashlib.sha1(raw).hexdigest()[:12]
