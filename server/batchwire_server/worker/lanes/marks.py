"""The mark of a sample: a digest that is cheap enough for every batch. Checkpoints hold marks, so none may change."""

import os
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any
from uuid import UUID

import numpy as np

from batchwire.wire.codec.fields import as_array
from batchwire_server.pipeline.reach import ABSENT, attributes
from batchwire_server.sampling.keys import digest

_MAX_DEPTH = 8
_MAX_PARTS = 256
_ITEMS = 32  # Of a container.
_VALUES = 1024  # Of an array.
_CHARACTERS = 4096
_RANDOM_ID = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}")
_WEIGHTS = np.arange(_VALUES) * 37 % 101 + 1.0


def mark(sample: Any) -> str:
    return digest(*islice(_parts(sample, 0, False), _MAX_PARTS))


def _parts(value: Any, depth: int, in_object: bool) -> Iterator[bytes]:
    """What an object keeps for itself may be made anew each time, so there ids and addresses are left out."""
    if isinstance(value, bytes | bytearray):
        yield bytes(value[:: len(value) // _CHARACTERS + 1])
    elif isinstance(value, str | os.PathLike):
        yield _text(str(value), in_object).encode(errors="replace")
    elif isinstance(value, float):
        yield b"%.6g" % value if value % 1 else b"%r" % float(value)
    elif value is None or isinstance(value, int):
        yield b"" if in_object and value and value > 2**40 and not value % 16 else str(value).encode()
    elif (values := as_array(value)) is not None and not values.dtype.hasobject:
        yield str(values.shape).encode() + _numbers(values)
    elif depth < _MAX_DEPTH and not isinstance(value, UUID | type):
        children: Any
        if isinstance(value, Mapping):
            children = islice(value.values(), _ITEMS)
        elif isinstance(value, list | tuple) or values is not None:
            items = value if values is None else values.ravel()
            yield b"%d" % len(items)
            children = [items[at] for at in range(0, len(items), len(items) // _ITEMS + 1)]
        else:
            children, in_object = [one for _, _, one in attributes(value) if one is not ABSENT], True
        for child in children:
            yield from _parts(child, depth + 1, in_object)


def _text(text: str, in_object: bool) -> str:
    if len(text) > _CHARACTERS:
        return text[:: len(text) // _CHARACTERS + 1]
    if os.sep in text and "\n" not in text and os.path.exists(text):  # Data may move.
        return os.path.basename(text)
    return _RANDOM_ID.sub("", text) if in_object else text


def _numbers(values: Any) -> bytes:
    some = values.flat[:: values.size // _VALUES + 1]
    if some.dtype.kind not in "fc":
        return bytes(some.tobytes())
    real = some.real.astype(np.float64)
    real[~np.isfinite(real)] = 0
    if not (real % 1).any():
        return bytes((real + 0).tobytes())
    # Computed floats differ in their last bits between processors, so two coarse sums stand for them.
    sizes = np.abs(real)
    return b"%.3e %.3e" % (sizes.sum(), (sizes * (1 + (real < 0))) @ _WEIGHTS[: len(real)])
