"""Rows that lie in nested lists, as SQuAD's questions do in `data.paragraphs.qas`."""

import re
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Self

from batchwire.errors import SettingsError
from batchwire_server.sources.files import BLOCK_BYTES, Caution, DataFile, Note, TextFile
from batchwire_server.sources.tables.formats.columnar import ColumnarTable
from batchwire_server.sources.tables.formats.json_rows import (
    Values,
    as_object,
    cells_of,
    json_layout,
    json_values,
    outline,
    paths_at_top,
    record_paths,
    records_advice,
)
from batchwire_server.sources.tables.formats.json_scanner import JsonScanner
from batchwire_server.sources.tables.table import BadRow, Row, Table, listed, loose

_Read = Callable[[Callable[[float], None]], Values]


class RecordsTable(Table):
    """A row for each item at the end of a path of keys, with the fields of all the objects around it.

    A field of an outer object keeps its name, unless an inner one has it. It is then named like `paragraphs.id`.

    Args:
        read: Gives the outermost values, each with its line or row.
        outer_unit: What those numbers count.
    """

    unit = "record"

    def __init__(self, path: DataFile, keys: list[str], read: _Read, outer_unit: str, note: Note) -> None:
        super().__init__(path, [])
        self._keys, self._read, self._outer_unit, self._note = keys, read, outer_unit, note
        found = paths_at_top(self._records(lambda _: None, Counter()))
        # Each path begins with how deep its object lies. The innermost come first, and so get the plain names.
        self._paths = sorted((each for each in found if len(each) > 1), key=lambda each: -int(each[0]))
        taken: set[str] = set()
        for depth, *inner in self._paths:
            name = ".".join(inner)
            self.columns.append(f"{['top', *keys][int(depth)]}.{name}" if loose(name) in taken else name)
            taken.add(loose(name))
        self.outer_columns = self.columns[sum(int(each[0]) == len(keys) for each in self._paths) :]

    @classmethod
    def of_json(cls, file: TextFile, path: str, note: Note) -> Self:
        keys, layout = _keys(path), json_layout(file)
        with file.open() as (text, _):
            head = text.read(BLOCK_BYTES).strip()
        read: _Read = partial(json_values, file, layout == "array")
        # A first line that fills the block is most likely the whole file, and too long to decode at once.
        if is_object := layout == "object" or (head.startswith("{") and "\n" not in head):
            read = _LargeObjects(file, keys).read
        table = cls(file.path, keys, read, "line", note)
        table._check_path(lambda: outline(file) if is_object else _first_value(read))
        return table

    @classmethod
    def of_rows(cls, rows: ColumnarTable, path: str, note: Note) -> Self:
        table = cls(rows.path, _keys(path), rows.objects, rows.unit, note)
        table._check_path(lambda: _first_value(rows.objects))
        return table

    def rows(self, positions: Sequence[int], progress: Callable[[float], None]) -> Generator[Row, None, None]:
        paths = [self._paths[at] for at in positions]
        empty: Counter[str] = Counter()
        with closing(self._records(progress, empty)) as records:
            for number, record in records:
                yield number, cells_of(record, paths)
        for key, count in empty.items():
            self._note(Caution(f"{self.path.name}: objects that give no row, since their {key!r} is empty: {count:,}."))

    def _check_path(self, example: Callable[[], Any]) -> None:
        if self.columns:
            return
        with closing(self._records(lambda _: None, Counter())) as records:
            if next(records, None) is None:
                return  # An empty shard.
        if paths := record_paths(example()):
            raise SettingsError(f"{self.path} has no rows at {'.'.join(self._keys)!r}. {records_advice(paths)}")

    def _records(self, progress: Callable[[float], None], empty: Counter[str]) -> Values:
        """Each as one object, with the fields of each level under its depth."""
        count = 0
        with closing(self._read(progress)) as values:
            for number, value in values:
                for record in self._below(value, 0, {}, empty):
                    count += 1
                    is_bad = isinstance(record, BadRow)
                    yield count, BadRow(f"in {self._outer_unit} {number}, {record}") if is_bad else record

    def _below(self, value: Any, depth: int, outer: dict[str, Any], empty: Counter[str]) -> Iterator[Any]:
        if isinstance(value, BadRow):
            yield value
        elif depth == len(self._keys):
            yield {**outer, str(depth): as_object(value)}
        elif isinstance(value, list):
            for item in value:
                yield from self._below(item, depth, outer, empty)
        elif not isinstance(value, dict) or (key := _key_in(value, self._keys[depth])) is None:
            found = f"the keys {listed(list(value), 8)}" if isinstance(value, dict) else listed([value])
            yield BadRow(f"expected an object with {self._keys[depth]!r}, as --records says, but found {found}.")
        elif value[key] is None or (isinstance(value[key], list) and not value[key]):
            empty[key] += 1
        else:
            outer = {**outer, str(depth): {name: cell for name, cell in value.items() if name != key}}
            for item in value[key] if isinstance(value[key], list) else [value[key]]:
                yield from self._below(item, depth + 1, outer, empty)


class _LargeObjects:
    """A file of objects that may exceed memory, as copies that each hold one item of the first list on the path.

    An object's other fields may follow that list, so a first pass collects them.
    """

    def __init__(self, file: TextFile, keys: list[str]) -> None:
        self._file, self._keys = file, keys
        self._shells: list[Any] = []
        with file.open() as (text, _):
            scanner = JsonScanner(file.path, text)
            while scanner.peek():
                self._shells.append(self._shell(scanner, keys))

    def read(self, progress: Callable[[float], None]) -> Values:
        with self._file.open() as (text, share):
            scanner = JsonScanner(self._file.path, text, lambda: progress(share()))
            for shell in self._shells:
                yield from self._filled(scanner, self._keys, shell)

    def _shell(self, scanner: JsonScanner, keys: list[str]) -> Any:
        """The next value without its long lists, which no row would want as a field."""
        if scanner.peek() == "[":
            start, kept = scanner.taken, []
            for _ in scanner.items():
                item = scanner.value()
                kept += [item] if scanner.taken - start < BLOCK_BYTES else []
            return kept if scanner.taken - start < BLOCK_BYTES else None
        if scanner.peek() != "{" or not keys:
            return scanner.value()
        names = scanner.keys()
        return {name: self._shell(scanner, keys[1:] if loose(name) == loose(keys[0]) else []) for name in names}

    def _filled(self, scanner: JsonScanner, keys: list[str], shell: Any) -> Iterator[tuple[int, Any]]:
        first, line = scanner.peek(), scanner.line
        if first == "[":
            is_empty = True
            for at in scanner.items():
                is_empty = False
                yield at, [scanner.value()]
            if is_empty:
                yield line, []
        elif first == "{" and keys and (key := _key_in(shell, keys[0])) is not None:
            for name in scanner.keys():  # noqa: SIM118
                if name == key:
                    yield from ((at, {**shell, key: part}) for at, part in self._filled(scanner, keys[1:], shell[key]))
                else:
                    self._shell(scanner, [])
        else:
            yield line, self._shell(scanner, keys)


def _keys(path: str) -> list[str]:
    """The marks that jq and JSONPath put on a list are allowed, and say nothing more."""
    if not (keys := [key for key in re.sub(r"^\$|\[\*?\]", "", path.strip()).split(".") if key]):
        raise SettingsError(f"--records {path!r} names no key. Give keys with dots between, as in data.paragraphs.")
    return keys


def _key_in(value: dict[str, Any], key: str) -> str | None:
    return key if key in value else next((other for other in value if loose(other) == loose(key)), None)


def _first_value(read: _Read) -> Any:
    with closing(read(lambda _: None)) as values:
        return next(values, (0, None))[1]
