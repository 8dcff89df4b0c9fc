"""The reader of JSON that is larger than memory: it steps through lists and objects, a value at a time."""

import json
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

from batchwire.errors import SettingsError
from batchwire_server.sources.files import BLOCK_BYTES, MAX_ROW_SIZE, DataFile, too_long
from batchwire_server.sources.tables.table import BadRow, shown

# Levels of lists and objects in one row. Well inside what the parser's own recursion allows.
MAX_NESTING = 64
_TOO_DEEP = f"the value is nested deeper than the limit of {MAX_NESTING} levels."
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder()


class JsonScanner:
    """A place in a JSON text. `on_read` is called for each block."""

    def __init__(self, path: DataFile, text: IO[str], on_read: Callable[[], None] = lambda: None) -> None:
        self._path, self._text, self._on_read = path, text, on_read
        self._buffer, self._at = "", 0
        self.line = 1
        self.taken = 0  # Characters.

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            self._advance(_SPACE.match(self._buffer, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def value(self) -> Any:
        """The next value, or a `BadRow` if it is too deep."""
        self.peek()
        value, end = self._decode()
        opened = self._buffer.count("[", self._at, end) + self._buffer.count("{", self._at, end)
        self._advance(end)
        return BadRow(_TOO_DEEP) if opened > MAX_NESTING and _too_deep(value) else value

    def items(self) -> Iterator[int]:
        """Stops before each item of the list that comes next, and gives its line. The caller takes the item."""
        return self._members("]", "array")

    def keys(self) -> Iterator[str]:
        """Stops before each value of the object that comes next, and gives its key. The caller takes the value."""
        for _ in self._members("}", "object"):
            if self.peek() != '"':
                raise self.fault(f"expected a key in double quotes before {self.ahead()}.")
            key = self.value()
            if self.peek() != ":":
                raise self.fault(f"expected ':' before {self.ahead()}.")
            self._advance(self._at + 1)
            yield key

    def ahead(self) -> str:
        return shown(self._buffer[self._at : self._at + 40])

    def fault(self, cause: str) -> SettingsError:
        return SettingsError(f"{self._place(self.line)}: {cause}")

    def _members(self, closer: str, kind: str) -> Iterator[int]:
        self.peek()
        self._advance(self._at + 1)
        while self.peek() not in (closer, ""):
            yield self.line
            if self.peek() == ",":
                self._advance(self._at + 1)
            elif self.peek() not in (closer, ""):
                raise self.fault(f"expected ',' or {closer!r} before {self.ahead()}.")
        if not self.peek():
            raise self.fault(f"the {kind} is never closed, so the file may be cut short.")
        self._advance(self._at + 1)

    def _decode(self) -> tuple[Any, int]:
        while True:
            buffer, at = self._buffer, self._at
            try:
                value, end = _DECODER.raw_decode(buffer, at)
            except RecursionError:
                raise self.fault(_TOO_DEEP) from None
            except ValueError as error:
                # A fault well before the end of the buffer is real. Any other may be where the block ends.
                fault = getattr(error, "pos", at)
                cut = fault > len(buffer) - 16 or str(error).startswith("Unterminated")
                if cut and len(buffer) - at > MAX_ROW_SIZE:
                    raise too_long(self._place(self.line)) from None
                place, cause = self._place(self.line + buffer.count("\n", at, fault)), _invalid(error, buffer, at)
                if not (cut and self._read_more()):
                    raise SettingsError(f"{place}: {cause}") from None
                continue
            if end - at > MAX_ROW_SIZE:
                raise too_long(self._place(self.line))
            if end < len(buffer) - 16 or not self._read_more():
                return value, self._at + end - at

    def _advance(self, end: int) -> None:
        self.line += self._buffer.count("\n", self._at, end)
        self.taken += end - self._at
        self._at = end

    def _read_more(self) -> bool:
        more = self._text.read(max(BLOCK_BYTES, len(self._buffer) - self._at))
        self._buffer, self._at = self._buffer[self._at :] + more, 0
        self._on_read()
        return bool(more)

    def _place(self, line: int) -> str:
        return f"{self._path}, line {line}"


def parse_json(text: str) -> Any:
    """The value that a text holds, or a `BadRow`."""
    try:
        # Files joined end to end keep the byte-order mark of each.
        value = _DECODER.decode(text.removeprefix("\ufeff"))
    except RecursionError:
        return BadRow(_TOO_DEEP)
    except ValueError as error:
        return BadRow(_invalid(error, text, 0))
    may_be_deep = len(text) > 2 * MAX_NESTING and text.count("[") + text.count("{") > MAX_NESTING
    return BadRow(_TOO_DEEP) if may_be_deep and _too_deep(value) else value


def _invalid(error: ValueError, text: str, start: int) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error}."
    near = text[max(start, error.pos - 25) : error.pos + 25].strip()
    return f"not valid JSON: {error.msg.removesuffix(' at')}, near {shown(near)}."


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        children = (
            each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
        )
        level = [child for group in children for child in group if isinstance(child, dict | list)]
        if not level:
            return False
    return True
