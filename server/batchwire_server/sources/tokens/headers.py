"""What a token file says of itself: where its ids begin, how many there are, and their type."""

import math
import re
import struct
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from batchwire.errors import SettingsError

INDEX_MAGIC = b"MMIDIDX\0\0"
_LLM_C_BYTES = 1024
_LLM_C_TYPES = {20240520: "<u2", 20240801: "<u4"}  # By the magic number: GPT-2's files, and Llama 3's.
_LIT_GPT_MAGIC, _LIT_GPT_BYTES = b"LITPKDS", 24
# As Megatron numbers them, and Lit-GPT after it. 6 and 7 are floats.
_TYPE_CODES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_UNPACK = "is compressed, and so cannot be mapped. Unpack it first."
_SAVE = "Load it, and save the ids with numpy.save."
# Each is at least three bytes, so that a first token is not taken for one.
_OTHERS = [
    (rb"\x1f\x8b\x08[\x00-\x1f]|\x28\xb5\x2f\xfd|BZh[1-9]1AY|\xfd7zXZ\x00|\x04\x22\x4d\x18", _UNPACK),
    (rb"PK\x03\x04", f"is a zip archive, as torch.save and numpy.savez write. {_SAVE}"),
    (rb"\x80\x02\x8a\x0a|\x80[\x04\x05]\x95...\0{5}|\x80[\x02\x03]cnumpy", f"is a pickle. {_SAVE}"),
    (rb'...\0{5}\{"|\x89HDF\r\n', f"is a safetensors or HDF5 file. {_SAVE}"),
    (rb"PAR1\x15|ARROW1\0\0", "is a table. Leave out --format and --dtype, and name its column with --tokens."),
    (rb"version https://git-lfs", "is a Git LFS pointer, not the data. Fetch it with `git lfs pull`."),
    (rb"MMIDIDX\0\0|TNTIDX\0\0", "is Megatron's index. Name the .bin file beside it."),
]


class Layout(NamedTuple):
    """The ids in one file."""

    dtype: np.dtype[Any]
    offset: int  # In bytes.
    ids: int  # How many.
    told_by: str | None = None  # What gave the type, if not the user.
    row_length: int | None = None  # Of an array that has rows of its own.


def layout_of(path: Path, size: int, dtype: str | None) -> Layout:
    """Refuses a file whose header and size disagree, or that contradicts `dtype`."""
    with path.open("rb") as file:
        found = _declared(path, file, size)
    if found is None:
        if dtype is None:
            raise SettingsError(
                f"{path} has no header to give the type of its ids. Set --dtype to the one that it was written with: "
                "nanoGPT's is uint16, and a vocabulary past 65,536 needs uint32."
            )
        kind = np.dtype(dtype).newbyteorder("<")
        found = Layout(kind, 0, size // kind.itemsize)
    elif dtype not in (None, found.dtype.name):
        raise SettingsError(f"{path} holds {found.dtype.name} by {found.told_by}, not {dtype}. Leave out --dtype.")
    if (due := found.offset + found.ids * found.dtype.itemsize) != size:
        if found.told_by is None:
            problem = f"which is no whole number of {dtype} ids. Correct --dtype or, if it was cut short,"
        else:
            problem = f"but {due:,} by {found.told_by}. It may be cut short:"
        raise SettingsError(f"{path} has {size:,} bytes, {problem} write it again.")
    return found


def _declared(path: Path, file: IO[bytes], size: int) -> Layout | None:
    head = file.read(64)
    if head.startswith(npy.MAGIC_PREFIX):
        file.seek(0)
        return _array(path, file)
    magic, version, count = struct.unpack_from("<3i", head.ljust(12, b"\0"))
    if magic in _LLM_C_TYPES:
        return Layout(np.dtype(_LLM_C_TYPES[magic]), _LLM_C_BYTES, count, "its llm.c header")
    if 20240101 <= magic <= 20241231 and 0 < version < 16 and not any(head[48:]):  # Its magic numbers are dates.
        raise SettingsError(f"{path} has the header of an llm.c file that is no run of tokens. Leave it out.")
    if head.startswith(_LIT_GPT_MAGIC) and size >= _LIT_GPT_BYTES:
        code, count = struct.unpack_from("<BQ", head, 15)
        return Layout(_coded(path, code), _LIT_GPT_BYTES, count, "its Lit-GPT header")
    with suppress(FileNotFoundError), (index := path.with_suffix(".idx")).open("rb") as beside:
        if index != path and len(facts := beside.read(34)) == 34 and facts.startswith(INDEX_MAGIC):
            dtype = _coded(path, facts[17])
            return Layout(dtype, 0, _indexed_count(beside, facts, dtype), f"its index {index.name}")
    for pattern, problem in _OTHERS:
        if re.match(pattern, head, re.DOTALL):
            raise SettingsError(f"{path} {problem}")
    return None


def _coded(path: Path, code: int) -> np.dtype[Any]:
    if code not in _TYPE_CODES:
        raise SettingsError(f"{path} holds no whole numbers: its type has the code {code}. Save the ids as integers.")
    return np.dtype(_TYPE_CODES[code])


def _indexed_count(index: IO[bytes], facts: bytes, dtype: np.dtype[Any]) -> int:
    """Where the last sequence ends. After the header come an int32 length for each, and then an int64 offset."""
    (count,) = struct.unpack_from("<Q", facts, 18)
    if not count:
        return 0
    if 12 * count > index.seek(0, 2) - len(facts):
        raise SettingsError(f"{index.name} is damaged or cut short. Write it again, or remove it and set --dtype.")
    index.seek(len(facts) + 4 * (count - 1))
    length = int.from_bytes(index.read(4), "little")
    index.seek(len(facts) + 4 * count + 8 * (count - 1))
    return int.from_bytes(index.read(8), "little") // dtype.itemsize + length


def _array(path: Path, file: IO[bytes]) -> Layout:
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, by_column, dtype = read(file)
    except Exception as error:  # NumPy passes on whatever Python's parser raises.
        raise SettingsError(f"{path} has a damaged NumPy header ({error}). Write it again.") from None
    if dtype.kind not in "iu":
        raise SettingsError(f"{path} holds {dtype.name}, not token ids. Save one flat array of integers.")
    sides = [side for side in shape if side != 1]
    if len(sides) > 2 or (len(sides) == 2 and by_column):
        order = " in Fortran's order" * by_column
        raise SettingsError(f"{path} has the shape {shape}{order}, which is no run of tokens. Save array.ravel().")
    return Layout(dtype, file.tell(), math.prod(shape), "its NumPy header", sides[1] if len(sides) == 2 else None)
