"""JSON Lines, and JSON arrays read one element at a time."""

import re
import shlex
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice
from typing import Any, Literal

from batchwire.errors import SettingsError
from batchwire_server.sources.files import BLOCK_BYTES, Note, TextFile
from batchwire_server.sources.tables.formats.json_scanner import JsonScanner, parse_json
from batchwire_server.sources.tables.formats.totals import TotalRows
from batchwire_server.sources.tables.table import SAMPLE_ROWS, SAMPLE_SIZE, BadRow, Row, Table, loose, shown

_WRAPPER = re.compile(r'\{\s*"[^"]*"\s*:\s*[\[{]')
_HOLDS_ROWS = re.compile(r'\{.*?"\s*:\s*\[\s*\{')
_GOES_ON = re.compile(r"\{.*(:\s*[\[{]|[^}],)")  # The first line of an object that has more.
_ITEMS_TRIED = 20
_OUTLINE_DEPTH = 4

# Each with the number of its line or row. A value that cannot be read is a `BadRow`.
Values = Generator[tuple[int, Any], None, None]


class JsonTable(Table):
    """A JSON or JSON Lines file.

    Rows are objects, whose nested keys are named like `meta.label`, or lists, or bare strings.
    """

    def __init__(self, file: TextFile, note: Note) -> None:
        super().__init__(file.path, [])
        self._file, self.encoding, self._note = file, file.encoding, note
        if (layout := json_layout(file)) == "object":
            raise _not_rows(file)
        self.is_array = layout == "array"
        self.paths = paths_at_top(json_values(file, self.is_array, lambda _: None))
        self.columns = [".".join(path) for path in self.paths]

    def rows(self, positions: Sequence[int], progress: Callable[[float], None]) -> Generator[Row, None, None]:
        paths = [self.paths[at] for at in positions]
        totals = TotalRows(self)
        with closing(json_values(self._file, self.is_array, progress)) as values:
            for number, value in values:
                totals.see(number, value.values() if isinstance(value, dict) else ())
                yield number, cells_of(value, paths)
        totals.report(self._note)

    def add_key(self, name: str) -> None:
        self.paths, self.columns = [*self.paths, tuple(name.split("."))], [*self.columns, name]


def json_layout(file: TextFile) -> Literal["array", "lines", "object"]:
    """Goes by the content, since each layout is often saved under another's extension."""
    with file.open() as (text, _):
        head = text.read(BLOCK_BYTES).lstrip()
    first, _, rest = head.partition("\n")
    name = file.path.name.lower()
    # One object of lists holds columns or wraps the rows. Read as a row, it would merge them all.
    is_lone = not rest.strip() and ".json" in name and ".jsonl" not in name
    is_wrapper = is_lone and (_WRAPPER.match(first) or (len(first) > BLOCK_BYTES / 2 and _HOLDS_ROWS.match(first)))
    if is_wrapper or first.strip() == "{" or (rest.strip() and _GOES_ON.fullmatch(first.rstrip())):
        return "object"
    if not head.startswith(("[", "{", '"')) and rest.lstrip().startswith("["):
        raise SettingsError(f"{file.path}, line 1: {shown(first)} is not JSON. Remove all that is outside the array.")
    if not head.startswith("["):
        return "lines"
    if not rest.strip():
        return "lines" if name.endswith(".jsonl") and re.match(r'\[\s*["\d]', head) else "array"
    return "lines" if first.rstrip().endswith("]") and rest.lstrip().startswith("[") else "array"


def json_values(file: TextFile, is_array: bool, progress: Callable[[float], None]) -> Values:
    """The value on each line, or each item of the array."""
    if not is_array:
        with closing(file.lines(progress)) as lines:
            yield from ((number, parse_json(line)) for number, line in enumerate(lines, 1) if not line.isspace())
        return
    with file.open() as (text, share):
        scanner = JsonScanner(file.path, text, lambda: progress(share()))
        for line in scanner.items():
            yield line, scanner.value()
        if scanner.peek():
            raise scanner.fault(f"found {scanner.ahead()} after the array's end.")


def paths_at_top(values: Values) -> list[tuple[str, ...]]:
    """The keys of the first rows, in the order that they are met."""
    paths: dict[tuple[str, ...], None] = {}
    with closing(values):
        for _, value in islice(values, SAMPLE_ROWS):
            if not isinstance(value, BadRow):
                paths.update(dict.fromkeys(key_paths(as_object(value))))
    return list(paths)


def record_paths(value: Any) -> list[str]:
    """What `--records` could be for this value: the path of each list of objects in it, outermost first."""
    if isinstance(value, list):
        return list(dict.fromkeys(path for item in value[:_ITEMS_TRIED] for path in record_paths(item)))
    found = []
    for key, inner in value.items() if isinstance(value, dict) else ():
        found += [key] if isinstance(inner, list) and inner and isinstance(inner[0], dict) else []
        found += [f"{key}.{path}" for path in record_paths(inner)]
    return found


def outline(file: TextFile) -> dict[str, Any]:
    """The top of a file that is one object, as far as the first item of its first long list."""

    def fill(found: dict[str, Any], depth: int) -> None:
        for key in scanner.keys():  # noqa: SIM118
            if scanner.peek() == "{" and depth < _OUTLINE_DEPTH:
                fill(found.setdefault(key, {}), depth + 1)
            elif scanner.peek() == "[":
                found[key] = []
                for _ in scanner.items():
                    found[key].append(scanner.value())
                    if scanner.taken > SAMPLE_SIZE:
                        raise EOFError
            else:
                found[key] = scanner.value()

    top: dict[str, Any] = {}
    with file.open() as (text, _), suppress(EOFError, SettingsError):
        scanner = JsonScanner(file.path, text)
        fill(top, 0)
    return top


def records_advice(paths: Sequence[str]) -> str:
    choices = " or ".join(f"--records {shlex.quote(path)}" for path in paths[:6])
    return f"For a row from each item of a nested list, set {choices}."


def _not_rows(file: TextFile) -> SettingsError:
    advice = "Save the rows as one array of objects, or as one object a line in a .jsonl file."
    if paths := record_paths(top := outline(file)):
        advice = records_advice(paths)
    elif top and all(isinstance(value, dict | list) for value in top.values()):
        advice += ' For a pandas frame, that is to_json(path, orient="records", lines=True), or use to_parquet.'
    return SettingsError(f"{file.path}, line 1: found an object that is not a row on a line of its own. {advice}")


def cells_of(value: Any, paths: Sequence[tuple[str, ...]]) -> list[Any] | BadRow:
    if isinstance(value, BadRow):
        return value
    row = as_object(value)
    return [_find(row, path) for path in paths]


def as_object(value: Any) -> dict[str, Any]:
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
