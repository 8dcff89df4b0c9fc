"""The test of whether some bytes can be token ids of a given type. A flat file has nothing else to tell it by."""

import codecs
import logging
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwire.errors import SettingsError
from batchwire_server.sources.tokens.headers import Layout

logger = logging.getLogger(__name__)

# Eight times Gemma's vocabulary, and less than most pairs of 16-bit ids make, even those of 65 characters.
MAX_IDS = 2**21
_FEWEST = 16  # Ids, for a pattern among them to mean anything.
_FEWEST_BYTES = 2048  # For their histogram to.
_MOST_SKEW = 0.25  # The distance between the histograms of even and odd bytes. Chance gives about 0.05.
_CONTROLS = bytes(code for code in range(32) if chr(code) not in "\t\n\r\f\x1a\x1b")


def check_ids(path: Path, layout: Layout, sample: bytes) -> None:
    """`sample` is pieces of the file's ids, each from a multiple of 8 bytes."""
    ids, name = np.frombuffer(sample, layout.dtype), layout.dtype.name
    if layout.told_by is not None or not ids.size:
        return
    if ids.itemsize > 1 and _is_text(sample):
        raise SettingsError(f"{path} is text, not {name} ids. To tokenize it, set --format text and leave out --dtype.")
    if not _are_ids(ids):
        problem = f"Read as {name}, {path} has ids from {ids.min():,} to {ids.max():,}, which no vocabulary has."
    elif _are_halves(ids):
        problem = f"Read as {name}, every other id in {path} is 0 or close to it, as the halves of wider ids are."
    else:
        if ids.itemsize == 1 and _skew(ids) > _MOST_SKEW:
            logger.warning("The even and odd bytes of %s differ, as those of wider ids do. Check --dtype uint8.", path)
        return
    fitting = next((other for other in ("int64", "uint32", "uint16") if _fits(sample, other)), None)
    advice = f"Set --dtype {fitting}, or if" if fitting else "Check --dtype and the byte order. If"
    raise SettingsError(f"{problem} {advice} {name} is right, save the ids with numpy.save, whose header says so.")


def _fits(sample: bytes, name: str) -> bool:
    dtype = np.dtype(name).newbyteorder("<")
    ids = np.frombuffer(sample, dtype, len(sample) // dtype.itemsize)
    return bool(ids.size) and _are_ids(ids) and not _are_halves(ids)


def _are_ids(ids: NDArray[Any]) -> bool:
    return int(ids.min()) >= 0 and int(ids.max()) < MAX_IDS


def _are_halves(ids: NDArray[Any]) -> bool:
    if ids.size < _FEWEST:
        return False
    upper, lower = sorted((int(ids[0::2].max()), int(ids[1::2].max())))  # In either byte order.
    return lower > 0 if upper == 0 else ids.itemsize == 2 and upper < MAX_IDS >> 16 and lower >= 2**12


def _skew(ids: NDArray[Any]) -> float:
    if ids.size < _FEWEST_BYTES:
        return 0.0
    even, odd = (np.bincount(half >> 3, minlength=32) / half.size for half in (ids[0::2], ids[1::2]))
    return float(np.abs(even - odd).sum() / 2)


def _is_text(sample: bytes) -> bool:
    """Ids have control bytes all over. Text has next to none, in any encoding, beside the zeros of UTF-16 and 32."""
    if sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        sample = sample.replace(b"\0", b"")
    controls = len(sample) - len(sample.translate(None, _CONTROLS))
    return len(sample) >= 4 * _FEWEST and controls <= len(sample) // 1000 and (b" " in sample or b"\n" in sample)
