"""The `palette` encoder: a byte a value and a table a channel, for floats that were made from 8-bit pixels.

- Every value is compared, bit for bit, with the table entry that its byte names. One that differs is sent whole, as
  a patch. So tables decide only how many bytes are sent, and never what arrives.
- Patches also carry the rarest of 257 values, as in an image that is padded or erased after `Normalize`.
- Tables come from a sample of one array, and are kept for the next.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from batchwire.wire.codec.arrays import Array, Spec
from batchwire.wire.codec.palette_layout import MAX_CHANNELS, TABLE_SIZE, PaletteLayout, may_have_palette

_BLOCK = 2**15  # Values that are coded at once, so that each pass over them stays in the processor's cache.
_KEY_BITS = 16
_MULTIPLIERS = 32  # That are tried for a table. Six in ten give all its entries different keys.
_GLANCE, _SAMPLE = 1024, 16_384  # Values that are looked at to turn an array or a table down, and to make a table.
_GLANCE_DISTINCT = 384
_PATCHED = 1 / 24  # The most patches, as a share of the values. They then add a third to the bytes.
_PATCHED_BY_KEPT = 1 / 128  # Past this, new tables are worth their cost.
_MIN_PER_CHANNEL = 8 * TABLE_SIZE
_KEPT = 4  # Sets of tables, for one kind of array.
_PATIENCE = 4  # Misses in a row that cost no later array its try, since mixup may take only some batches.
_MOST_SKIPPED = 32

_GOLDEN = 0x9E3779B97F4A7C15
_SPREAD = np.arange(_SAMPLE) * (_GOLDEN / 2**64) % 1  # Any first few of these lie evenly over [0, 1), with no period.


class _Tables:
    """The table of each channel along one axis, and a hash from a value's bits to its byte.

    A value times an odd number is its hash, which no other value has, and whose top 16 bits choose a slot. The slot of
    a table's entry holds the entry's hash, with its byte XORed into the top 8 bits. So a value's hash XOR its slot
    is its byte followed by zeros, exactly when it is that entry. One look-up both codes a value and checks it.
    """

    def __init__(self, axis: int | None, entries: list[Array]) -> None:
        self.axis, self._entries = axis, entries
        dtype = entries[0].dtype
        self._shift, self._top = dtype.type(8 * dtype.itemsize - _KEY_BITS), dtype.type(8 * dtype.itemsize - 8)
        self._rest = dtype.type(np.iinfo(dtype).max >> 8)
        self.tables = np.zeros((len(entries), TABLE_SIZE), dtype)
        self._multipliers = np.ones(len(entries), dtype)
        self._slots = np.empty((len(entries), 2**_KEY_BITS), dtype)
        for channel in range(len(entries)):
            self._index(channel)

    def _index(self, channel: int) -> None:
        entries = self._entries[channel]
        for attempt in range(_MULTIPLIERS):  # The first is 1. That spares a pass, and serves most float32 pixels.
            self._multipliers[channel] = pow(_GOLDEN, attempt, 2**64) >> (64 - 8 * entries.itemsize) | 1
            hashes = entries * self._multipliers[channel]
            if len(np.unique(hashes >> self._shift)) == len(hashes):
                break
        self.tables[channel, : len(entries)] = entries
        slots = self._slots[channel]
        slots[:] = (np.arange(len(slots)) ^ 1).astype(slots.dtype) << self._shift  # No hash that leads here is this.
        slots[hashes >> self._shift] = hashes ^ np.arange(len(hashes), dtype=slots.dtype) << self._top

    def suit(self, bits: Array) -> bool:
        """By a glance."""
        if (1 if self.axis is None else bits.shape[self.axis]) != len(self.tables):
            return False
        places = _places(bits.size, _GLANCE)
        channels = self._channels(bits, places)
        hashes = bits.reshape(-1)[places] * self._multipliers[channels]
        wrong = (self._slots[channels, hashes >> self._shift] ^ hashes) & self._rest
        return bool(np.count_nonzero(wrong) <= _GLANCE * _PATCHED_BY_KEPT)

    def _channels(self, bits: Array, places: Array) -> Array:
        channels: Array = places // _planes(bits, self.axis).shape[2] % len(self.tables)
        return channels

    def code(self, bits: Array, out: Array, most: float) -> Array | None:
        """Writes each value's byte. Returns the places of those that it would get wrong, unless they exceed `most`."""
        flat, patches, count = bits.reshape(-1), [np.empty(0, np.intp)], 0
        scratch = [np.empty(_BLOCK, dtype) for dtype in (bits.dtype, bits.dtype, np.intp)]
        multiplies = (self._multipliers != 1).any()
        for span, first, multipliers, offsets in self._blocks(*_planes(bits, self.axis).shape):
            size = span.stop - span.start
            hashes, work, keys = scratch if size == _BLOCK else [one[:size] for one in scratch]
            hashes = np.multiply(flat[span], multipliers[:size], hashes) if multiplies else flat[span]
            keys[:] = np.right_shift(hashes, self._shift, work) if self._shift else hashes
            if offsets is not None:
                keys += offsets[:size]
            self._slots[first:].take(keys, out=work, mode="wrap")  # No key wraps, but the default mode makes a copy.
            work ^= hashes
            if np.bitwise_or.reduce(work) & self._rest:
                patches.append(((work & self._rest) != 0).nonzero()[0] + span.start)
                if (count := count + len(patches[-1])) > most:
                    return None
            out[span] = np.right_shift(work, self._top, work)
        return np.concatenate(patches)

    def _blocks(self, rows: int, channels: int, run: int) -> Iterator[tuple[slice, int, Array, Array | None]]:
        """Each block's span, its first channel, and its values' multipliers and offsets among the keys."""
        if channels == 1 or channels * run > _BLOCK:
            for plane in range(rows * channels):
                channel, end = plane % channels, (plane + 1) * run
                for start in range(plane * run, end, _BLOCK):
                    yield slice(start, min(start + _BLOCK, end)), channel, self._multipliers[channel, None], None
            return
        repeats = min(rows, _BLOCK // (channels * run))
        multipliers = np.tile(self._multipliers.repeat(run), repeats)
        offsets = np.tile((np.arange(channels) << _KEY_BITS).repeat(run), repeats)
        for start in range(0, size := rows * channels * run, len(offsets)):
            yield slice(start, min(start + len(offsets), size)), 0, multipliers, offsets

    def extend(self, bits: Array, places: Array) -> None:
        """Gives any free entries to these values, which the sample has missed."""
        values, channels = bits.reshape(-1)[places], self._channels(bits, places)
        for channel, entries in enumerate(self._entries):
            if len(entries) < TABLE_SIZE and len(missed := values[channels == channel]):
                self._entries[channel] = np.concatenate([entries, _commonest(missed, TABLE_SIZE - len(entries))[0]])
                self._index(channel)


def _places(size: int, count: int) -> Array:
    return np.arange(size) if size <= count else (_SPREAD[:count] * size).astype(np.intp)


def _planes(bits: Array, axis: int | None) -> Array:
    """A view of three dimensions, with the channels in the middle."""
    return bits.reshape(1, 1, -1) if axis is None else bits.reshape(math.prod(bits.shape[:axis]), bits.shape[axis], -1)


def _sample(planes: Array, channel: int, count: int) -> Array:
    rows, places = np.divmod(_places(planes[:, channel].size, count), planes.shape[2])
    values: Array = planes[rows, channel, places]
    return values


def _commonest(values: Array, most: int) -> tuple[Array, float]:
    """The commonest distinct values, and the share of all that they leave out."""
    distinct, counts = np.unique(values, return_counts=True)
    chosen = np.argsort(-counts, kind="stable")[:most]
    return distinct[chosen], 1 - int(counts[chosen].sum()) / len(values)


def _find_tables(bits: Array) -> _Tables | None:
    """Along whichever short axis leaves the fewest values out, or with one table for all."""
    most = min(MAX_CHANNELS, bits.size // _MIN_PER_CHANNEL)
    axes = sorted((axis for axis, extent in enumerate(bits.shape) if 1 < extent <= most), key=bits.shape.__getitem__)
    best, least = None, _PATCHED
    for axis in (None, *axes):
        planes = _planes(bits, axis)
        channels = range(planes.shape[1])
        if any(len(np.unique(_sample(planes, channel, _GLANCE))) > _GLANCE_DISTINCT for channel in channels):
            continue
        entries, left = zip(*[_commonest(_sample(planes, one, _SAMPLE), TABLE_SIZE) for one in channels], strict=True)
        if (share := sum(left) / len(left)) < least:
            best, least = (axis, list(entries)), share
        if least < _PATCHED_BY_KEPT / 4:
            break
    return None if best is None else _Tables(*best)


@dataclass
class _History:
    """What has become of the arrays of one dtype and number of dimensions."""

    kept: deque[_Tables] = field(default_factory=lambda: deque(maxlen=_KEPT))
    misses: int = 0  # In a row.
    skips: int = 0  # Arrays to pass over before the next try.


class Palettes:
    """The encoder of one dataset's arrays, with the tables and the misses that it remembers."""

    def __init__(self) -> None:
        self._histories: defaultdict[tuple[str, int], _History] = defaultdict(_History)

    @property
    def fitting(self) -> bool:
        """Whether the latest array of some kind did fit."""
        return any(not history.misses for history in self._histories.values())

    @property
    def failing(self) -> bool:
        """Whether there have been arrays to try, and the latest of no kind did fit."""
        return bool(self._histories) and not self.fitting

    def encode(self, spec: Spec, data: Array) -> tuple[Spec, Array]:
        """The palette form of a raw array, or else the array as it is."""
        library, name, shape, encoding = spec
        if encoding != "raw" or not may_have_palette(library, name, data.size):
            return spec, data
        history = self._histories[name, len(shape)]
        if history.skips:
            history.skips -= 1
            return spec, data
        bits = data.view(f"u{data.itemsize}")
        kept = next((tables for tables in history.kept if tables.suit(bits)), None)
        packed = kept and _pack(kept, bits)
        if not packed and (tables := _find_tables(bits)) and (packed := _pack(tables, bits)):
            history.kept.appendleft(tables)
        if not packed:
            history.misses += 1
            history.skips = min(max(0, history.misses - _PATIENCE) ** 2, _MOST_SKIPPED)
            return spec, data
        history.misses = 0
        return (library, name, shape, packed[0]), packed[1]


def _pack(tables: _Tables, bits: Array) -> tuple[str, Array] | None:
    most = int(bits.size * _PATCHED)
    payload = np.empty(PaletteLayout(bits.shape, bits.itemsize, tables.axis, most).size, np.uint8)
    if (places := tables.code(bits, payload[: bits.size], most)) is None:
        return None
    layout = PaletteLayout(bits.shape, bits.itemsize, tables.axis, len(places))
    codes, entries, values, positions = layout.spans
    payload[codes.stop : entries.start] = 0
    payload[entries].view(bits.dtype)[:] = tables.tables.reshape(-1)
    payload[values].view(bits.dtype)[:] = bits.reshape(-1)[places]
    payload[values.stop : positions.start] = 0
    payload[positions].view(np.uint32)[:] = places
    tables.extend(bits, places)
    return layout.encoding, payload[: layout.size]
