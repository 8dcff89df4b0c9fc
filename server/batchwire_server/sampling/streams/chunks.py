"""The order of a sharded dataset's chunks, and its windows.

Each chunk has a key, and a lap takes the chunks by rising key. A window is a range of keys. A chunk's key follows from
its own shard alone, so finding a window lists no other chunk, and adding or removing a shard moves no other.

In a shuffled lap, chunk `j` of a shard's `n` has a random key in the `j`th of `n` equal parts of (0, 1), and stands for
a random one of the shard's ranges. So every shard is spread evenly over the lap. Checkpoints rest on this arithmetic.
"""

import base64
import hashlib
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from batchwire_server.sampling.by_length import expand
from batchwire_server.sampling.keys import Indices, Words, derive_key, hash_words
from batchwire_server.sampling.permutation import Permutation
from batchwire_server.sampling.streams.facts import CHUNKS_IN_WINDOW, Shard, ShardFacts

BEFORE_ALL = -1.0  # Less than every key.
_FIRST_WINDOW_PARTS = 4  # The first window is this much smaller than the others.
_SIZE_BITS = 16  # Of a shard's id. The others come from its name.
_SIZE_PRIME = 32_749  # Below 2**15.

Keys = NDArray[np.float64]


class Chunk(NamedTuple):
    """A range of one shard's stored bytes."""

    shard: int
    start: int
    stop: int
    seed: int  # For whatever draws random numbers while it is read.


class Pieces:
    """A part's shards as a roster knows them, each with an id.

    They are the shards themselves, except in a map-style dataset that has grown. There the block in which it once ended
    is cut at that place, so that its old samples stay one piece, with the id that they had.
    """

    def __init__(self, facts: ShardFacts, totals: Sequence[int] = ()) -> None:
        self.shards = list(facts.shards)
        self.origins = [(number, 0) for number in range(len(self.shards))]  # The shard of each, and its start there.
        if facts.is_indexed:
            firsts = [0, *accumulate(shard.size for shard in facts.shards)]
            cuts = sorted({*firsts, *(total for total in totals if 0 < total < firsts[-1])})
            self.shards = [Shard(f"samples from {start}", stop - start, False) for start, stop in pairwise(cuts)]
            self.origins = [(number := bisect_right(firsts, start) - 1, start - firsts[number]) for start in cuts[:-1]]
        self.ids = _ids(self.shards)


def _ids(shards: Sequence[Shard]) -> Words:
    """A distinct number for each shard: from its name, then its size, and in the last bit whether it is split."""
    ids: dict[int, None] = {}
    for name, size, splittable in shards:
        named = hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=6).digest()
        one = int.from_bytes(named, "little") << _SIZE_BITS | size % _SIZE_PRIME << 1 | splittable
        while one in ids:  # A file that is listed twice.
            one = derive_key("shard", one)
        ids[one] = None
    return np.array(list(ids), np.uint64)


def count_recut(removed: Words, added: Words) -> int:
    """The shards that are among both, once as a whole and once as ranges."""
    return int(np.isin(added ^ np.uint64(1), removed).sum())


def count_resized(removed: Words, added: Words) -> int:
    """The shards that are among both under one name."""
    return int(np.isin(added >> np.uint64(_SIZE_BITS), removed >> np.uint64(_SIZE_BITS)).sum())


@dataclass(frozen=True, eq=False)
class Roster:
    """The shards that an epoch has had so far, in the order that they came. A state holds it to tell new from old."""

    ids: Words
    chunk_bytes: int
    first_bytes: int  # Of the epoch's first window, which a trainer waits for.
    recipe: str
    salt: str  # The part's first name in its mix, so that like parts differ in order.
    # Each is a number, a lap and a key: the shards from that number on first come in that lap, after that key.
    joins: tuple[tuple[int, int, float], ...] = ()
    totals: tuple[int, ...] = ()  # Of a map-style dataset: each size that it has had.

    @classmethod
    def of(cls, facts: ShardFacts, ids: Words, name: str) -> Self:
        # Data that fits one window is shuffled whole, and files that are read whole are few enough in a window already.
        total = sum(shard.size for shard in facts.shards)
        is_large = total > facts.window_bytes
        parts = _FIRST_WINDOW_PARTS if is_large and all(shard.splittable for shard in facts.shards) else 1
        return cls(
            ids,
            max(1, facts.window_bytes // CHUNKS_IN_WINDOW),
            max(1, facts.window_bytes // parts),
            facts.recipe,
            name,
            totals=(total,) * facts.is_indexed,
        )

    def joined_by(self, ids: Words, lap: int, key: float) -> Self:
        """With these shards spread over what is left of a lap that has come as far as `key`."""
        return replace(self, ids=np.concatenate([self.ids, ids]), joins=(*self.joins, (len(self.ids), lap, key)))

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "ids": base64.b64encode(self.ids.astype("<u8").tobytes()).decode()}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        ids = np.frombuffer(base64.b64decode(values["ids"], validate=True), "<u8")
        joins = tuple((int(first), int(lap), float(key)) for first, lap, key in values["joins"])
        chunk_bytes, first_bytes = int(values["chunk_bytes"]), int(values["first_bytes"])
        if min(chunk_bytes, first_bytes) < 1 or not all(0 <= key < 2**53 for *_, key in joins):
            raise ValueError("the roster is out of range")
        return cls(
            ids,
            chunk_bytes,
            first_bytes,
            str(values["recipe"]),
            str(values["salt"]),
            joins,
            tuple(map(int, values["totals"])),
        )


class Listing:
    """Today's shards as arrays, each with its number in a roster that holds them all."""

    def __init__(self, facts: ShardFacts, pieces: Pieces, roster: Roster) -> None:
        self.facts, self.ids, self.origins, self.roster = facts, pieces.ids, pieces.origins, roster
        by_id = np.argsort(roster.ids)
        self.numbers = by_id[np.searchsorted(roster.ids[by_id], self.ids)]
        self.sizes = np.array([shard.size for shard in pieces.shards], np.int64)
        splittable = np.array([shard.splittable for shard in pieces.shards], bool)
        self.chunks = np.where(splittable, np.maximum(1, -(-self.sizes // roster.chunk_bytes)), 1)


class Lap:
    """One pass over all chunks."""

    def __init__(self, listing: Listing, seed: int, epoch: int, lap: int, shuffle: bool) -> None:
        self._listing, self._shuffle, roster = listing, shuffle, listing.roster
        self.key = derive_key(f"lap {roster.salt!a}", seed, epoch, lap)
        self._is_first = not lap
        self._shard_keys = hash_words(self.key, listing.ids)
        self._starts: Keys = np.zeros(len(listing.ids)) if shuffle else listing.numbers.astype(np.float64)
        self._counts = listing.chunks.copy()
        self._joins = sorted(key for _, joined, key in roster.joins if joined == lap)
        for first, joined, key in roster.joins:
            if joined > lap:
                self._counts[listing.numbers >= first] = 0
            elif joined == lap and shuffle:
                self._starts[listing.numbers >= first] = key
        self._spans: Keys = np.maximum(1 - self._starts, 2.0**-40) if shuffle else np.ones(len(listing.ids))
        self._end = float((self._starts + self._spans).max(initial=0)) + 2.0**-40

    def window_end(self, after: float) -> float | None:
        """The last key of the window that follows a key, or `None` at the end of the lap."""
        listing = self._listing
        wanted = listing.roster.first_bytes if self._is_first and after == BEFORE_ALL else listing.facts.window_bytes
        reach = self._end * min(1.0, 1.5 * wanted / max(1, int(listing.sizes.sum())))
        while True:
            until = max(after, 0) + reach
            keys, shards, _ = self._between(after, until)
            sums = np.cumsum(listing.sizes[shards] // listing.chunks[shards])
            if len(keys) and (sums[-1] >= wanted or until >= self._end):
                # A window that ended the lap before shards were added still ends there.
                last = float(keys[min(int(np.searchsorted(sums, wanted)), len(keys) - 1)])
                return min([last, *(key for key in self._joins if key >= keys[0])])
            if until >= self._end:
                return None
            reach *= 2

    def chunks(self, after: float, until: float) -> tuple[Chunk, ...]:
        _, shards, places = self._between(after, until)
        return tuple(self._chunk(shard, place) for shard, place in zip(shards.tolist(), places.tolist(), strict=True))

    def _chunk(self, shard: int, place: int) -> Chunk:
        size, count, key = (int(one[shard]) for one in (self._listing.sizes, self._listing.chunks, self._shard_keys))
        if self._shuffle and count > 1:
            place = int(Permutation(count, derive_key("ranges", key)).at(np.array([place]))[0])
        shard, start = self._listing.origins[shard]
        return Chunk(
            shard, start + size * place // count, start + size * (place + 1) // count, derive_key("chunk", key, place)
        )

    def _between(self, after: float, until: float) -> tuple[Keys, Indices, Indices]:
        """The chunks with `after < key <= until`, in order: their keys, their shards, and their places in those."""
        counts = self._counts
        low, high = ((np.clip((key - self._starts) / self._spans, 0, 1) * counts) for key in (after, until))
        firsts = np.maximum(low.astype(np.int64) - 1, 0)  # One more on each side, against rounding.
        sizes = np.maximum(np.minimum(high.astype(np.int64) + 2, counts) - firsts, 0)
        shards, places = np.repeat(np.arange(len(counts)), sizes), expand(firsts, sizes)
        offsets = (hash_words(self._shard_keys[shards], places) >> np.uint64(11)) * 2.0**-53 if self._shuffle else 0.5
        starts = self._starts[shards]
        keys = np.maximum(starts + self._spans[shards] * ((places + offsets) / counts[shards]), np.nextafter(starts, 2))
        inside = np.flatnonzero((keys > after) & (keys <= until))
        inside = inside[np.lexsort((self._listing.ids[shards[inside]], keys[inside]))]
        return keys[inside], shards[inside], places[inside]
