"""The samples of a tar file, or of a range of its bytes. A sample is a run of members that share a key.

A tar has no index, so a range finds its way in by scanning for a header. It cannot know whether the first member at or
after its start begins a sample. So it leaves that member's sample to the range before, and itself reads on through the
sample of the first member at or after its stop. As it does, it checks that the next range's scan meets a true header.
"""

import re
import tarfile
from collections.abc import Iterator
from typing import IO, NamedTuple, Protocol

from batchwire.errors import DataError, SettingsError
from batchwire_server.sources.files import open_bytes
from batchwire_server.sources.shards.shard_bytes import ShardBytes

BLOCK = tarfile.BLOCKSIZE
_MAGIC, _MAGIC_AT = b"ustar", 257
_LOOK_BACK = 16 * BLOCK  # A scan begins early enough to meet the header that holds a member's long name.
_MOST_ZEROS = 2**21  # The padding of the largest records that tar writes.
_SLACK, _SCAN_BYTES, _BULK_BYTES = 2**12, 2**15, 8 * 2**20
_ZEROS = bytes(BLOCK)
_PAX = (tarfile.XHDTYPE, tarfile.SOLARIS_XHDTYPE)
_PAX_LENGTH = re.compile(rb"(\d{1,9}) ")
_NO_SAMPLE = re.compile(r"(^|/)(__MACOSX/|(readme|licen[cs]e)\.(md|txt)$)|^__[^/]*__(/|$)", re.IGNORECASE)


class Sample(NamedTuple):
    """The members of one key, by what follows the first dot of their names. A link has no bytes."""

    offset: int
    key: str
    members: list[tuple[str, bytes | None]]


class _Member(NamedTuple):
    offset: int  # Of its own header, which any extension comes before.
    key: str
    ending: str
    size: int | None


class _Source(Protocol):
    def take(self, start: int, size: int) -> bytes:
        """Fewer bytes only at the end of the archive. No call starts before the one before it."""


def is_header(block: bytes) -> bool:
    """Whether a scan would take these bytes for a header."""
    return block[_MAGIC_AT:].startswith(_MAGIC) and _parse(block[:BLOCK]) is not None


def find_header(data: bytes) -> int | None:
    """The first in bytes that begin at a block's edge."""
    at = -1
    while (at := data[_MAGIC_AT::BLOCK].find(_MAGIC[:1], at + 1)) >= 0:
        if is_header(data[at * BLOCK : (at + 1) * BLOCK]):
            return at * BLOCK
    return None


def all_samples(data: ShardBytes) -> Iterator[Sample]:
    with open_bytes(data) as (stream, _):
        yield from _Walk(data, _Stream(stream), None).samples(0, None)


def samples_in(data: ShardBytes, start: int, stop: int, usual_size: int) -> Iterator[Sample]:
    """`usual_size` is that of a sample. It decides only how bytes are fetched."""
    if data.size % BLOCK:
        raise SettingsError(f"{data} is cut short: its {data.size:,} bytes are no whole number of a tar's blocks.")
    source = _Ranged(data, stop)
    # Where samples are large, it pays to step over the one that is left to the range before.
    source.in_bulk = not start or 25 * usual_size < stop - start
    at = _scan_start(start)
    while start:
        if at >= stop:
            return
        if (found := find_header(source.take(at, min(_SCAN_BYTES, _padded(stop) - at)))) is not None:
            at += found
            break
        at += _SCAN_BYTES
    yield from _Walk(data, source, stop if stop < data.size else None).samples(at, start or None)


class _Walk:
    """A walk along the chain of headers, through the sample of the first member at or after `stop`."""

    def __init__(self, data: ShardBytes, source: _Source, stop: int | None) -> None:
        self._data, self._source, self._stop = data, source, stop
        self._scanned = None if stop is None else _scan_start(stop)  # From here on, until the last sample begins.

    def samples(self, at: int, start: int | None) -> Iterator[Sample]:
        sample, is_ours, is_last, has_begun = None, False, False, start is None
        for member in self._members(at):
            if sample is None or member.key != sample.key:
                if sample is not None and is_ours:
                    yield sample
                if is_last:
                    return
                sample, is_ours = Sample(member.offset, member.key, []), has_begun
            if self._stop is not None and member.offset >= self._stop:
                if not has_begun:
                    return
                is_last, self._scanned = True, None
            has_begun = has_begun or member.offset >= (start or 0)
            if is_ours:
                if isinstance(self._source, _Ranged):
                    self._source.in_bulk = True
                content = None if member.size is None else self._take(member.offset + BLOCK, member.size)
                sample.members.append((member.ending, content))
        if sample is not None and is_ours:
            yield sample

    def _members(self, at: int) -> Iterator[_Member]:
        extension: dict[str, str] = {}
        zeros, extension_at = 0, at
        while block := self._source.take(at, BLOCK):
            if block == _ZEROS[: len(block)]:  # An archive's end, which another may follow.
                at += BLOCK
                if (zeros := zeros + len(block)) > _MOST_ZEROS:
                    raise self._damage(at - zeros, "megabytes of zeros follow, as in a download that did not finish")
                continue
            if (header := _parse(block)) is None:
                raise self._damage(at, "there is no header" if len(block) == BLOCK else "it is cut short")
            zeros, kind, size = 0, header.type, header.size
            is_extension = kind in (*_PAX, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XGLTYPE)
            is_link = header.islnk() or header.issym()
            if not is_extension and extension.get("size", "").isdecimal():
                size = int(extension["size"])
            if kind in tarfile.SUPPORTED_TYPES and not is_extension and not header.isreg():
                size = 0
            if (scanned := self._scanned) is not None and at >= scanned:
                loses_name = extension and extension_at < scanned and at >= (self._stop or 0)
                if loses_name or not is_header(block) or size != header.size > 0 or size > header.size:
                    raise self._unsplittable(at)
            if is_extension:
                extension_at = extension_at if extension else at
                extension.update(self._extension(kind, self._take(at + BLOCK, size), at))
            else:
                if kind == tarfile.GNUTYPE_SPARSE or any(key.startswith("GNU.sparse") for key in extension):
                    raise self._damage(at, "a member is sparse. Make the archive without --sparse")
                name, extension = extension.get("path", header.name), {}
                folder, slash, base = name.removeprefix("./").rpartition("/")
                stem, _, ending = base.partition(".")
                if (header.isreg() or is_link) and stem and ending and not _NO_SAMPLE.search(folder + slash + base):
                    yield _Member(at, folder + slash + stem, ending.lower(), None if is_link else size)
            body, at = at + BLOCK, at + BLOCK + _padded(size)
            if (scanned := self._scanned) is not None and at > (body := max(body, scanned)):
                self._check_no_header(body, at)
        if not zeros:
            raise self._damage(at, "it is cut short, with no mark of its end")

    def _check_no_header(self, start: int, stop: int) -> None:
        for at in range(start, min(stop, self._data.size), _BULK_BYTES):
            if (found := find_header(self._source.take(at, min(_BULK_BYTES, stop - at)))) is not None:
                raise self._unsplittable(at + found)

    def _extension(self, kind: bytes, body: bytes, offset: int) -> dict[str, str]:
        if kind == tarfile.GNUTYPE_LONGNAME:
            return {"path": body.partition(b"\0")[0].decode(errors="surrogateescape")}
        fields, at = {}, 0
        while kind in _PAX and body[at : at + 1].strip(b"\0"):
            if not (length := _PAX_LENGTH.match(body, at)) or (end := at + int(length[1])) <= length.end():
                raise self._damage(offset, "an extended header cannot be read")
            key, _, value = body[length.end() : end - 1].decode(errors="surrogateescape").partition("=")
            fields[key], at = value, end
        return fields

    def _take(self, start: int, size: int) -> bytes:
        if len(content := self._source.take(start, size)) < size:
            raise self._damage(start + len(content), "it is cut short")
        return content

    def _damage(self, offset: int, cause: str) -> SettingsError:
        return SettingsError(f"Cannot read {self._data} as a tar file at byte {offset}: {cause}.")

    def _unsplittable(self, offset: int) -> DataError:
        # Not damage: leaving this chunk out would not stop the next from serving what is no sample.
        return DataError(
            f"{self._data} cannot be read in parts, since the headers near byte {offset} are not plain to find, as "
            "where a member is itself a tar file. Compress the shards, or read them with shards(files, read)."
        )


class _Stream:
    """An archive that is read from its start."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._at = stream, 0

    def take(self, start: int, size: int) -> bytes:
        while self._at < start and (skipped := self._stream.read(min(start - self._at, _BULK_BYTES))):
            self._at += len(skipped)
        parts = []
        while self._at < start + size and (part := self._stream.read(min(start + size - self._at, _BULK_BYTES))):
            parts.append(part)
            self._at += len(part)
        return b"".join(parts)


class _Ranged:
    """A plain archive. Bytes before `stop` are fetched in bulk once `in_bulk` is set, and others as they are needed."""

    def __init__(self, data: ShardBytes, stop: int) -> None:
        self._data, self._stop, self.in_bulk = data, stop, False
        self._held, self._start = b"", 0

    def take(self, start: int, size: int) -> bytes:
        if start + size > (end := self._start + len(self._held)) and end < self._data.size:
            stop = max(start + size, min(self._stop, start + _BULK_BYTES) if self.in_bulk else 0) + _SLACK
            self._held, self._start = self._held[start - self._start :] + self._data.read(max(start, end), stop), start
        return self._held[start - self._start : start - self._start + size]


def _parse(block: bytes) -> tarfile.TarInfo | None:
    try:
        header = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return None
    return header if header.size >= 0 else None


def _padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def _scan_start(start: int) -> int:
    return max(0, _padded(start) - _LOOK_BACK)
