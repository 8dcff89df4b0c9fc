"""A sample as a record: a pickle of its structure, and beside that the bytes of its arrays and images."""

import io
import pickle
import struct
from collections.abc import Mapping, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from batchwire_server.caching import pictures
from batchwire_server.caching.arrays import Unkeepable, blocks_of, is_plain_tensor, rebuilt
from batchwire_server.caching.store import Piece

FORMAT = 1  # It must change whenever records are written or read in another way.

_HEAD = struct.Struct("<Q")
_EXACT = (type, FunctionType, BuiltinFunctionType, np.generic, np.dtype, torch.dtype)

Files = Sequence[tuple[str | bytes, bytes]]  # Those that a sample was read from, each with its stamp.
Classes = Mapping[str, type]  # The user's, by name. Pickle cannot find one that a function has defined.


class Undecodable(Exception):
    """An image that was only opened, and whose file is damaged. Its cause is the sample's own failure."""


class Packed(NamedTuple):
    """A sample, ready to be stored."""

    structure: bytes
    slots: list[Any]  # What the pickle leaves out, in order: an array's number, a class's name, or `None` for pixels.
    plan: list[Any]
    blocks: list[Any]  # Those of the plan, and then each image's pixels.
    arrays: list[Any]  # They own the blocks' memory.
    kinds: frozenset[Any] | None  # Of its images. `None` where it holds objects that pickle themselves.

    def pieces(self, files: Files) -> list[Piece]:
        head = pickle.dumps((files, self.structure, self.slots, self.plan, list(map(len, self.blocks))))
        return [_HEAD.pack(len(head)) + head, *self.blocks]

    def sample(self, classes: Classes) -> Any:
        """A copy that shares no memory with anything."""
        arrays, pixels = rebuilt(self.blocks[: len(self.plan)], self.plan), iter(self.blocks[len(self.plan) :])
        named: Mapping[Any, Any] = {**classes, **arrays}
        found = [next(pixels) if slot is None else named[slot] for slot in self.slots]
        return pickle.loads(self.structure, buffers=found)


def pack(sample: Any, classes: Classes) -> Packed:
    """Raises `Unkeepable` or `Undecodable`."""
    pickler = _Pickler(output := io.BytesIO(), classes)
    try:
        pickler.dump(sample)
    except (Unkeepable, Undecodable):
        raise
    except Exception as error:  # An object refuses with whatever its author chose.
        raise Unkeepable(f"a {pickler.last}, which cannot be pickled ({error})") from None
    blocks, plan = blocks_of(pickler.arrays)
    kinds = None if pickler.has_objects else frozenset(pickler.kinds)
    return Packed(output.getvalue(), pickler.slots, plan, [*blocks, *pickler.pixels], pickler.arrays, kinds)


def read(record: memoryview) -> tuple[Files, Packed]:
    start = _HEAD.size + _HEAD.unpack_from(record)[0]
    files, structure, slots, plan, sizes = pickle.loads(record[_HEAD.size : start])
    blocks = []
    for size in sizes:
        blocks.append(record[start : (start := start + size)])
    return files, Packed(structure, slots, plan, blocks, [], None)


def class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _itself(value: Any) -> Any:
    return value


class _Pickler(pickle.Pickler):
    """For each thing that it leaves out it writes an empty buffer, whose place any object can take on loading."""

    def __init__(self, output: io.BytesIO, classes: Classes) -> None:
        awaited: dict[int, pickle.PickleBuffer] = {}
        super().__init__(output, 5, buffer_callback=lambda buffer: id(buffer) not in awaited)
        self._classes, self._awaited = classes, awaited
        self.slots: list[Any] = []
        self.arrays: list[Any] = []
        self.pixels: list[bytes] = []
        self.kinds: set[Any] = set()
        self.has_objects, self.last = False, "value"

    def _slot(self, what: Any) -> pickle.PickleBuffer:
        """It must be the first argument, so that slots are written in the order that they were made."""
        self.slots.append(what)
        buffer = pickle.PickleBuffer(bytearray())
        self._awaited[id(buffer)] = buffer
        return buffer

    def _array(self, array: Any) -> pickle.PickleBuffer:
        self.arrays.append(array)
        return self._slot(len(self.arrays) - 1)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, type) and self._classes.get(class_name(value)) is value:
            return _itself, (self._slot(class_name(value)),)
        if isinstance(value, _EXACT):
            self.last = getattr(value, "__qualname__", self.last) if kind is FunctionType else self.last
            return NotImplemented
        self.last = kind.__qualname__
        if kind in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            return (_itself, (self._array(value),)) if kind is np.ndarray else (_as_memmap, (self._array(value),))
        if isinstance(value, torch.Tensor):
            if not is_plain_tensor(value):
                raise Unkeepable("a tensor that is sparse, nested, quantized, not on the CPU, or requires grad")
            plain = torch.Tensor.as_subclass(value, torch.Tensor)
            made = (_itself, (self._array(plain),)) if kind is torch.Tensor else (_as_kind, (self._array(plain), kind))
            return *made, vars(value) or None, None, None, pictures.set_attributes
        if isinstance(value, Image.Image):
            return self._image(value)
        if kind is object or (isinstance(value, io.IOBase) and kind not in (io.BytesIO, io.StringIO)):
            raise Unkeepable("an open file" if kind is not object else "a bare object()")
        self.has_objects |= not kind.__module__.startswith("PIL.")
        if isinstance(value, Image.Exif):
            state = {name: one for name, one in vars(value).items() if name != "fp"}
            return Image.Exif, (), state, None, None, pictures.set_attributes
        return NotImplemented

    def _image(self, image: Image.Image) -> Any:
        try:
            if getattr(image, "is_animated", False):
                raise Unkeepable("an image file with several frames")
            pixels, arguments, state = pictures.take_apart(image)
        except Unkeepable:
            raise
        except Exception as error:
            raise Undecodable from error
        self.kinds.add((type(image), image.mode, *state))
        self.pixels.append(pixels)
        return pictures.put_together, (self._slot(None), *arguments), state, None, None, pictures.set_attributes


def _as_memmap(array: Any) -> Any:
    return array.view(np.memmap)


def _as_kind(tensor: torch.Tensor, kind: type[torch.Tensor]) -> Any:
    return tensor.as_subclass(kind)
