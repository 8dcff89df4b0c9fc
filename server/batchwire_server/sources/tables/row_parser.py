"""The parser from the cells of one row to checked values, ready to be tokenized and stored."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchwire_server.collate.conventions import IGNORED_LABEL
from batchwire_server.sources.files import Note
from batchwire_server.sources.tables.labels import Classes
from batchwire_server.sources.tables.roles import ColumnRoles
from batchwire_server.sources.tables.table import BadRow, Table, listed
from batchwire_server.sources.tables.values import NumberReader, as_list, as_text, as_token_ids, as_words, unexpected

_IGNORED = IGNORED_LABEL, str(IGNORED_LABEL)
_BETWEEN_CLASSES = r"\s*[,;|]\s*"


class ParsedRow(NamedTuple):
    """The checked values of one row."""

    texts: list[
        Any
    ]  # A string for each text column, or one list of words where each word has a label. Or an `Example`.
    tokens: NDArray[np.int32] | None
    features: list[float] | None
    label: Any
    size: int  # Roughly the characters or values held, to bound a chunk.
    parent: int | None = None  # A digest of the text that a nested row shares with its siblings.


class RowParser:
    """A parser of rows whose cells are in the order of `roles.columns`. `begin` starts each file."""

    def __init__(self, roles: ColumnRoles, known_labels: Sequence[str] | None) -> None:
        self._roles = roles
        self._label_at = len(roles.columns) - len(roles.label)
        self._features_at = self._label_at - len(roles.features)
        self._widths: dict[str, int] = {}
        self.numbers = NumberReader(None, False, ())
        self.classes = None
        if roles.has_classes:
            self.classes = Classes(known_labels, whole=roles.whole_labels, signed=roles.label_kind != "multi")

    def begin(self, table: Table, decimal: str | None, note: Note) -> None:
        """Settles the decimal mark for the rows of a file."""
        if self._roles.numeric and (sample := table.sample()):
            cells = chain.from_iterable(sample[table.position(name)] for name in self._roles.numeric)
            self.numbers = NumberReader(decimal, table.may_group_with_points, cells)
            if self.numbers.mark == "comma" and decimal is None:
                note(f"{table.path.name} has decimal commas.")

    def parse(self, cells: Sequence[Any]) -> ParsedRow:
        roles = self._roles
        if roles.tuning is not None:
            example = roles.tuning.parse(cells)
            return ParsedRow(list(example), None, None, None, sum(len(text) for text, _ in example.texts))
        texts: list[Any] = []
        tokens = features = label = None
        size = 0
        column = ""
        try:
            for column, cell in zip(roles.text, cells, strict=False):
                if roles.label_kind == "token":
                    texts.append(as_words(cell))
                    size += 8 * len(texts[0])
                else:
                    texts.append(as_text(as_list(cell) if column in roles.word_lists else cell))
                    size += len(texts[-1])
            if roles.tokens is not None:
                column = roles.tokens
                tokens = as_token_ids(cells[0])
                size += len(tokens)
            if self.classes is not None:
                column = roles.label[0]
                label = cells[-1]
                if roles.label_kind == "token":
                    label = as_list(label)
                    count, unit = (len(texts[0]), "words") if tokens is None else (len(tokens), "tokens")
                    if len(label) != count:
                        raise BadRow(f"there are {len(label)} labels for {count} {unit}.")
            if roles.mask is not None and tokens is not None:
                column = roles.mask
                real = as_token_ids(cells[1]) != 0
                if len(real) != len(tokens):
                    raise BadRow(f"the mask has {len(real)} values for {len(tokens)} tokens.")
                tokens = tokens[real]
                if roles.label_kind == "token" and label is not None:
                    label = list(compress(label, real))
        except BadRow as fault:
            raise BadRow(f"column {column!r}: {fault}") from None
        if roles.features:
            features = self._numbers("features", roles.features, cells[self._features_at : self._label_at])
            size += 8 * len(features)
        # Classes come last, so that a row which is skipped for another fault adds none.
        if self.classes is not None:
            label = self._class_numbers(self.classes, label)
        elif roles.label:
            label = self._numbers("label", roles.label, cells[self._label_at :])
            size += 8 * len(label)
            if roles.label_kind == "multi" and not set(label) <= {0, 1}:
                raise BadRow(f"columns {listed(roles.label, 5)}: {unexpected('only 0 and 1', label)}")
        return ParsedRow(texts, tokens, features, label, size)

    def _class_numbers(self, classes: Classes, cell: Any) -> int | list[int]:
        try:
            if self._roles.label_kind == "class":
                return classes.number(cell)
            items = [cell] if type(cell) is int else as_list(cell, _BETWEEN_CLASSES)
            if self._roles.label_kind == "token":
                # Kept out of the classes, or -100 among named tags would become one of them.
                return [IGNORED_LABEL if item in _IGNORED else classes.number(item) for item in items]
            return [classes.number(item) for item in items]
        except BadRow as fault:
            raise BadRow(f"column {self._roles.label[0]!r}: {fault}") from None

    def _numbers(self, role: str, columns: list[str], cells: Sequence[Any]) -> list[float]:
        coding, values = self._roles.coding, None
        if coding.is_plain:
            with suppress(BadRow):
                values = self.numbers.read_all(cells, units=False)
        if values is None:
            values = []
            for column, cell in zip(columns, cells, strict=True):
                try:
                    values += coding.read(column, cell, self.numbers, is_feature=role == "features")
                except BadRow as fault:
                    raise BadRow(f"column {column!r}: {fault}") from None
        if not values:
            raise BadRow(f"column {listed(columns, 5)}: expected numbers but found an empty list.")
        if len(values) != (width := self._widths.setdefault(role, len(values))):
            raise BadRow(f"column {listed(columns, 5)}: found {len(values)} numbers, but the rows above have {width}.")
        return values
