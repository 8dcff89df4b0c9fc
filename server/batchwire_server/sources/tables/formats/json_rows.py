"""JSON Lines, and JSON arrays read one element at a time."""

import json
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

from batchwire.errors import SettingsError
from batchwire_server.sources.files import BLOCK_BYTES, MAX_ROW_SIZE, TextFile, too_long
from batchwire_server.sources.tables.table import SAMPLE_ROWS, BadRow, Row, Table, loose, shown

# Levels of lists and objects in one row. Well inside what the parser's own recursion allows.
MAX_NESTING = 64
_TOO_DEEP = f"the value is nested deeper than the limit of {MAX_NESTING} levels."
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder()

_Values = Generator[tuple[int, Any], None, None]


class JsonTable(Table):
    """A JSON or JSON Lines file.

    Rows are objects, whose nested keys are named like `meta.label`, or lists, or bare strings.
    """

    def __init__(self, file: TextFile) -> None:
        super().__init__(file.path, [])
        self._file, self.encoding = file, file.encoding
        self.is_array = self._is_array()
        self._values = self._array if self.is_array else self._lines
        paths: dict[tuple[str, ...], None] = {}
        with closing(self._values(lambda _: None)) as values:
            for _, value in islice(values, SAMPLE_ROWS):
                if not isinstance(value, BadRow):
                    paths.update(dict.fromkeys(key_paths(_as_object(value))))
        self.paths = list(paths)
        self.columns = [".".join(path) for path in paths]

    def rows(self, positions: Sequence[int], progress: Callable[[float], None]) -> Generator[Row, None, None]:
        paths = [self.paths[at] for at in positions]
        with closing(self._values(progress)) as values:
            for number, value in values:
                yield number, cells_of(value, paths)

    def _is_array(self) -> bool:
        """Goes by the content, since both layouts are often saved under the other's extension."""
        with self._file.open() as (text, _):
            head = text.read(BLOCK_BYTES).lstrip()
        first, _, rest = head.partition("\n")
        # One object of lists holds columns or wraps the rows. Read as a row, it would merge them all.
        is_lone = not rest.strip() and ".json" in self.path.name.lower() and ".jsonl" not in self.path.name.lower()
        if first.strip() == "{" or (is_lone and re.match(r'\{\s*"[^"]*"\s*:\s*[\[{]', first)):
            raise SettingsError(
                f"{self.path}, line 1: found an object that is not a row on a line of its own. "
                "Save the rows as one array of objects, or as one object a line in a .jsonl file."
            )
        if not head.startswith(("[", "{", '"')) and rest.lstrip().startswith("["):
            raise SettingsError(
                f"{self.path}, line 1: {shown(first)} is not JSON. Remove all that is outside the array."
            )
        if not head.startswith("["):
            return False
        if not rest.strip():
            return not (self.path.name.lower().endswith(".jsonl") and re.match(r'\[\s*["\d]', head))
        return not (first.rstrip().endswith("]") and rest.lstrip().startswith("["))

    def _lines(self, progress: Callable[[float], None]) -> _Values:
        with closing(self._file.lines(progress)) as lines:
            for number, line in enumerate(lines, 1):
                if not line.isspace():
                    yield number, parse_json(line)

    def _array(self, progress: Callable[[float], None]) -> _Values:
        with self._file.open() as (text, share):
            buffer, at, line = "", 0, 1

            def advance(end: int) -> None:
                nonlocal at, line
                line += buffer.count("\n", at, end)
                at = end

            def read_more() -> bool:
                nonlocal buffer, at
                more = text.read(max(BLOCK_BYTES, len(buffer) - at))
                buffer, at = buffer[at:] + more, 0
                progress(share())
                return bool(more)

            def peek() -> str:
                while True:
                    advance(_SPACE.match(buffer, at).end())  # type: ignore[union-attr]
                    if at < len(buffer) or not read_more():
                        return buffer[at : at + 1]

            def element() -> tuple[Any, int]:
                while True:
                    try:
                        value, end = _DECODER.raw_decode(buffer, at)
                    except RecursionError:
                        raise SettingsError(f"{self.place(line)}: {_TOO_DEEP}") from None
                    except ValueError as error:
                        # A fault well before the end of the buffer is real. Any other may be where the block ends.
                        fault = getattr(error, "pos", at)
                        cut = fault > len(buffer) - 16 or str(error).startswith("Unterminated")
                        if cut and len(buffer) - at > MAX_ROW_SIZE:
                            raise too_long(self.place(line)) from None
                        place, cause = self.place(line + buffer.count("\n", at, fault)), _invalid(error, buffer, at)
                        if not (cut and read_more()):
                            raise SettingsError(f"{place}: {cause}") from None
                        continue
                    length = end - at
                    if length > MAX_ROW_SIZE:
                        raise too_long(self.place(line))
                    if end < len(buffer) - 16 or not read_more():
                        return value, at + length

            peek()
            advance(at + 1)
            while peek() not in ("]", ""):
                value, end = element()
                deep = buffer.count("[", at, end) + buffer.count("{", at, end) > MAX_NESTING and _too_deep(value)
                yield line, BadRow(_TOO_DEEP) if deep else value
                advance(end)
                if peek() == ",":
                    advance(at + 1)
                elif peek() not in ("]", ""):
                    raise SettingsError(
                        f"{self.place(line)}: expected ',' or ']' before {shown(buffer[at : at + 40])}."
                    )
            if not peek():
                raise SettingsError(f"{self.place(line)}: the array is never closed, so the file may be cut short.")
            advance(at + 1)
            if peek():
                raise SettingsError(f"{self.place(line)}: found {shown(buffer[at : at + 40])} after the array's end.")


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


def cells_of(value: Any, paths: Sequence[tuple[str, ...]]) -> list[Any] | BadRow:
    if isinstance(value, BadRow):
        return value
    row = _as_object(value)
    return [_find(row, path) for path in paths]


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


def _as_object(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    if not isinstance(value, list):
        return {"text": value}
    # A list of whole numbers is one row of tokens, not a row of as many columns.
    if all(type(item) is int for item in value):
        return {"tokens": value}
    return {str(at): item for at, item in enumerate(value)}


def key_paths(row: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    for key, value in row.items():
        if isinstance(value, dict) and value:
            yield from ((key, *path) for path in key_paths(value))
        else:
            yield (key,)


def _find(value: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        if not isinstance(value, dict):
            return None
        if key not in value:
            key = next((other for other in value if loose(other) == loose(key)), key)
        value = value.get(key)
    return value
