"""A file as bytes or as text, whatever its compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import logging
import lzma
import re
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import lru_cache
from itertools import islice
from pathlib import Path, PurePath
from typing import IO, Any, Literal, Protocol

import pyarrow as pa

from batchwire.errors import SettingsError
from batchwire_server.sources.options import COMPRESSED_ENDING

Note = Callable[[str], None]


class Caution(str):
    """A note that is logged as a warning, since the samples may not be what was meant."""


# Characters or values. Far above any training sample, and low enough that a file with no line ends fails at once.
MAX_ROW_SIZE = 16 * 2**20
BLOCK_BYTES = 2**20
_ENDINGS = {
    "csv": ("csv",),
    "tsv": ("tsv", "tab"),
    "jsonl": ("jsonl", "ndjson"),
    "json": ("json",),
    "parquet": ("parquet", "pq"),
    "arrow": ("arrow", "arrows", "feather", "ipc"),
    "text": ("txt", "text"),
    "conll": ("conll", "conllu", "conllx", "conllup", "iob", "iob2", "bio"),
}
_DECOMPRESSORS: list[tuple[re.Pattern[bytes], Callable[[Any], Any]]] = [
    (re.compile(rb"\x1f\x8b"), gzip.open),
    (re.compile(rb"\x28\xb5\x2f\xfd"), lambda raw: pa.CompressedInputStream(raw, "zstd")),
    (re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"), bz2.open),
    (re.compile(rb"\xfd7zXZ\x00"), lzma.open),
]
# UTF-32 comes first, since its little-endian mark begins with UTF-16's.
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
]
_UNDECODED = re.compile("[\udc80-\udcff]")
_FOREIGN_RUN = re.compile(rb"[\x80-\xff]{3,}")
_ASCII = bytes(range(128))


class StreamedFile(Protocol):
    """A file that is read as it is served, so that only its top may be looked at in advance. `str` gives its place."""

    name: str
    size: int

    def open(self, mode: Literal["rb"]) -> io.BufferedReader: ...


DataFile = Path | StreamedFile


def named_format(path: PurePath | StreamedFile) -> str | None:
    ending = COMPRESSED_ENDING.sub("", path.name.lower()).rpartition(".")[2]
    return next((name for name, endings in _ENDINGS.items() if ending in endings), None)


def level_of(note: str) -> int:
    return logging.WARNING if isinstance(note, Caution) else logging.INFO


def log_cautions(note: str) -> None:
    """For a file that is read again in each epoch: other notes are dropped, and a process gives each warning once."""
    if isinstance(note, Caution):
        _warn_once(note)


@lru_cache(maxsize=1024)
def _warn_once(message: str) -> None:
    logging.getLogger("batchwire").warning("%s", message)


def too_long(place: str) -> SettingsError:
    return SettingsError(f"{place}: the row is longer than the limit of {MAX_ROW_SIZE:,} characters.")


def is_compressed(path: DataFile) -> bool:
    with path.open("rb") as file:
        return begins_compressed(file.read(16))


def begins_compressed(head: bytes) -> bool:
    return any(magic.match(head) for magic, _ in _DECOMPRESSORS)


@contextmanager
def open_bytes(path: DataFile) -> Iterator[tuple[IO[bytes], Callable[[], float]]]:
    """The decompressed bytes, and a function that tells what share of the file has been read."""
    with ExitStack() as stack:
        try:
            raw = stack.enter_context(path.open("rb"))
            size = max(path.stat().st_size if isinstance(path, Path) else path.size, 1)
            head = raw.peek(16)
            stream: IO[bytes] = raw
            for magic, decompress in _DECOMPRESSORS:
                if magic.match(head):
                    stream = stack.enter_context(decompress(raw))
            yield stream, lambda: raw.tell() / size
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
            raise SettingsError(f"Cannot read {path}: {cause}.") from None


class TextFile:
    """A text file whose encoding is settled."""

    def __init__(self, path: DataFile, encoding: str | None, note: Note) -> None:
        self.path = path
        self.encoding = encoding or _detect_encoding(path, note)

    @contextmanager
    def open(self, newline: str | None = None) -> Iterator[tuple[IO[str], Callable[[], float]]]:
        encoding = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
        try:
            with open_bytes(self.path) as (stream, share), io.TextIOWrapper(stream, encoding, newline=newline) as text:
                yield text, share
        except UnicodeError:
            raise _undecodable(self.path, self.encoding) from None

    def head(self, most_lines: int, most_size: int) -> list[str]:
        """The first lines, up to the one that passes `most_size` characters."""
        head, size = [], 0
        with closing(self.lines()) as lines:
            for line in islice(lines, most_lines):
                head.append(line)
                if (size := size + len(line)) > most_size:
                    break
        return head

    def lines(self, progress: Callable[[float], None] = lambda _: None) -> Generator[str, None, None]:
        """Each line with its own line end, which is any of LF, CRLF and CR."""
        with self.open(newline="") as (text, share):
            number = unreported = 0
            while line := text.readline(MAX_ROW_SIZE + 1):
                number += 1
                unreported += len(line)
                if unreported > BLOCK_BYTES:
                    if len(line) > MAX_ROW_SIZE:
                        raise too_long(f"{self.path}, line {number}")
                    unreported = 0
                    progress(share())
                yield line


def _detect_encoding(path: DataFile, note: Note) -> str:
    with open_bytes(path) as (stream, _):
        block = stream.read(BLOCK_BYTES)
        for mark, encoding in _MARKS:
            if block.startswith(mark):
                return encoding
        even, odd = block[0::2].count(0), block[1::2].count(0)
        if max(even, odd) > len(block) / 8 and min(even, odd) < max(even, odd) / 4:
            return "utf-16-be" if even > odd else "utf-16-le"
        if even + odd > max(len(block) / 50, 8):
            raise SettingsError(f"{path} is not a text, Parquet or Arrow file. If it is text, set --encoding.")
        # The whole file is read, since the only accent may be in its last row.
        decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        high = invalid = in_runs = unbroken = 0
        while block:
            unbroken = 0 if b"\n" in block or b"\r" in block or b"}" in block else unbroken + len(block)
            if unbroken > 4 * MAX_ROW_SIZE:
                break  # The reader refuses this row, and need not wait for the rest of the file to do so.
            text = decoder.decode(block)
            if not text.isascii():
                high += len(block.translate(None, _ASCII))
                if bad := len(text) - len(text.encode("utf-8", "ignore").decode()):
                    invalid += bad
                    in_runs += sum(map(len, _FOREIGN_RUN.findall(block)))
            if not invalid and len(block) == BLOCK_BYTES and not isinstance(path, Path):
                break  # A stream cannot wait for that, and refuses a later row that is not UTF-8.
            block = stream.read(BLOCK_BYTES)
        else:
            tail = len(decoder.decode(b"", final=True))
            invalid, high = invalid + tail, max(high, invalid + tail)
    if not invalid:
        return "utf-8"
    # Western text has accents one or two at a time, and they hardly ever form valid UTF-8.
    if invalid < 0.9 * high or in_runs > 0.25 * high:
        raise _undecodable(path, "utf-8")
    note(f"{path.name} is not UTF-8, so it is read as Windows-1252. Set --encoding if that is wrong.")
    return "cp1252"


def _undecodable(path: DataFile, encoding: str) -> SettingsError:
    """Reads the file again to find the line, since a decoder runs a block ahead of its reader."""
    line = 1
    errors = "replace" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    marker = re.compile("\ufffd") if errors == "replace" else _UNDECODED
    with open_bytes(path) as (stream, _), io.TextIOWrapper(stream, encoding, errors) as text:
        try:
            while (block := text.read(BLOCK_BYTES)) and not marker.search(block):
                line += block.count("\n")
            line += marker.split(block, maxsplit=1)[0].count("\n")
        except UnicodeError:
            pass  # UTF-16 with no byte-order mark fails whatever the error handler, on its first line.
    return SettingsError(
        f"{path}, line {line}: the text is not valid {encoding}. Save the file as UTF-8, or set --encoding."
    )
