"""A range of the bytes of a text or JSON Lines file in UTF-8. It owns the lines that begin in it."""

import codecs
import re
from collections.abc import Callable, Generator, Iterator, Sequence

from batchwire_server.sources.files import MAX_ROW_SIZE, begins_compressed, log_cautions, too_long
from batchwire_server.sources.shards.shard_bytes import ShardBytes
from batchwire_server.sources.tables.formats.json_rows import cells_of
from batchwire_server.sources.tables.formats.json_scanner import parse_json
from batchwire_server.sources.tables.formats.totals import TotalRows
from batchwire_server.sources.tables.table import BadRow, Row, Table

_BLOCK_BYTES = 4 * 2**20
_LEAST_STEP, _MOST_SLACK = 2**9, 2**14
# Marks of UTF-16 and UTF-32, and the signatures that `open_table` goes by.
_NOT_LINES = (b"\xff\xfe", b"\xfe\xff", b"PAR1\x15", b"\xff\xff\xff\xff", b"version https://git-lfs")
_JSON_ROW = re.compile(rb'\s*(\{[ \t]*["}]|"|\[.*\][ \t]*[\r\n]+\[)')
_WRAPPER = re.compile(rb'\s*\{\s*"[^"]*"\s*:\s*[\[{][^\r\n]*\s*')


def is_lines(head: bytes, name: str, is_json: bool) -> bool:
    """Whether a file that begins so has one row a line. Any other is left to the reader of whole files."""
    if begins_compressed(head) or head.startswith(_NOT_LINES) or b"\0" in head:
        return False
    head = head.removeprefix(codecs.BOM_UTF8)
    if not is_json:
        return not head.lstrip().startswith((b'{"', b"[{"))
    return bool(_JSON_ROW.match(head)) and not (name.lower().endswith(".json") and _WRAPPER.fullmatch(head))


class LineRange(Table):
    """The lines that begin in a range. `paths` are the keys of JSON's columns, and `None` means plain text."""

    is_part = True

    def __init__(self, data: ShardBytes, start: int, stop: int, paths: Sequence[tuple[str, ...]] | None) -> None:
        super().__init__(data, ["text"] if paths is None else [".".join(path) for path in paths])
        self._data, self._start, self._stop, self._paths = data, start, stop, paths

    def add_key(self, name: str) -> None:
        if self._paths is not None:
            self._paths, self.columns = [*self._paths, tuple(name.split("."))], [*self.columns, name]

    def place(self, number: int) -> str:
        return f"{self.path}, the line at byte {number}"

    def rows(self, positions: Sequence[int], progress: Callable[[float], None]) -> Generator[Row, None, None]:
        paths = None if self._paths is None else [self._paths[at] for at in positions]
        totals = TotalRows(self)
        for offset, raw in self._lines():
            try:
                line = raw.decode("utf-8" if offset else "utf-8-sig")
            except UnicodeDecodeError:
                yield offset, BadRow("the text is not valid utf-8. Save the file as UTF-8, or set --encoding.")
                continue
            if len(line) > MAX_ROW_SIZE:
                raise too_long(self.place(offset))
            if not line or line.isspace():
                continue
            if paths is None:
                yield offset, [line.rstrip("\r\n")] * len(positions)
            else:
                value = parse_json(line)
                totals.see(offset, value.values() if isinstance(value, dict) else ())
                yield offset, cells_of(value, paths)
        totals.report(log_cautions, is_at_end=self._stop >= self._data.size)

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        """A cut through CRLF makes one more blank line, which is no row."""
        start, stop = self._start, self._stop
        slack = min((stop - start) // 64, _MOST_SLACK)  # Mostly enough for the last line, which saves a request.
        at, begin = max(start - 1, 0), None if start else 0
        parts: list[bytes] = []
        while at < self._data.size and (at + 1 if begin is None else begin) < stop:
            if begin is not None and at - begin > 4 * MAX_ROW_SIZE:
                raise too_long(self.place(begin))
            end = min(at + _BLOCK_BYTES, stop + slack) if at < stop else at + max(_LEAST_STEP, (at - stop) // 2, slack)
            for piece in self._data.read(at, end).splitlines(keepends=True):
                at += len(piece)
                if piece[-1] not in b"\r\n":
                    parts += [] if begin is None else [piece]
                    continue
                if begin is not None:
                    yield begin, b"".join([*parts, piece]) if parts else piece
                    parts.clear()
                if (begin := at) >= stop:
                    return
        if parts and begin is not None:
            yield begin, b"".join(parts)
