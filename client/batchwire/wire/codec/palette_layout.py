"""The wire form of the `palette` encoding, which `palettes` writes and `expansion` reads."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

TABLE_SIZE = 256
MAX_CHANNELS = 16
PREFIX = "palette-"

_MIN_VALUES = 8192  # Below this, tables and their upkeep cost more than they save.
_ITEMSIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
_CARRIER = ("numpy", "int16")  # Of a bfloat16 tensor that is to stay on the host.
_ENCODING = re.compile(r"palette-(all|[0-9]{1,2})-([0-9]{1,10})")
_ALIGNMENT = 8


def may_have_palette(library: str, name: str, count: int) -> bool:
    return count >= _MIN_VALUES and (name in _ITEMSIZES or (library, name) == _CARRIER)


class PaletteLayout(NamedTuple):
    """The parts of one array's `bin`."""

    shape: Sequence[int]
    itemsize: int
    axis: int | None  # Along which each index has its own table.
    patches: int

    @classmethod
    def of(cls, spec: Sequence[object]) -> "PaletteLayout | None":
        """`None` for another encoding, or for one that does not go with its array."""
        library, name, shape, encoding = spec
        itemsize = 2 if (library, name) == _CARRIER else _ITEMSIZES.get(str(name))
        if not (itemsize and isinstance(shape, list | tuple) and (match := _ENCODING.fullmatch(str(encoding)))):
            return None
        axis, patches = None if match[1] == "all" else int(match[1]), int(match[2])
        if (count := math.prod(shape)) < _MIN_VALUES or patches >= count:
            return None
        if axis is not None and (axis >= len(shape) or shape[axis] > MAX_CHANNELS):
            return None
        return cls(shape, itemsize, axis, patches)

    @property
    def encoding(self) -> str:
        return f"{PREFIX}{'all' if self.axis is None else self.axis}-{self.patches}"

    @property
    def channels(self) -> int:
        return 1 if self.axis is None else self.shape[self.axis]

    @property
    def spans(self) -> list[slice]:
        """Of the bytes, the tables, the patches' values and the patches' positions."""
        tables = self.channels * TABLE_SIZE
        spans, start = [], 0
        for size in (math.prod(self.shape), tables * self.itemsize, self.patches * self.itemsize, self.patches * 4):
            spans.append(slice(start, start + size))
            start += size + -size % _ALIGNMENT
        return spans

    @property
    def size(self) -> int:
        size: int = self.spans[-1].stop
        return size
