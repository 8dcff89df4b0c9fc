"""The choice of the columns that go into a model, where the options leave it open."""

import re
import shlex
from collections.abc import Sequence
from contextlib import closing
from fnmatch import fnmatchcase
from typing import Any

from batchwire.errors import SettingsError
from batchwire_server.collate.conventions import TEXT_COLUMNS
from batchwire_server.sources.files import Caution, Note
from batchwire_server.sources.tables.columns.bookkeeping import is_no_feature, is_surely_an_id, warn_of_row_numbers
from batchwire_server.sources.tables.columns.coding import categories_flags, medians_of_gaps, missing_flags
from batchwire_server.sources.tables.columns.kinds import (
    Columns,
    has_few_values,
    holds_categories,
    holds_numbers,
    is_id_list,
    is_numeric,
    is_text,
    mostly,
    only,
)
from batchwire_server.sources.tables.formats.json_rows import record_paths, records_advice
from batchwire_server.sources.tables.options import TableOptions
from batchwire_server.sources.tables.table import BadRow, Table, listed, loose
from batchwire_server.sources.tables.values import is_no_number, looks_like_list, unexpected

_REMARKS = re.compile(r"remarks?|bemerkung(en)?|remarques?|observaciones")
_NOTES = re.compile(r"notes?|memo")  # These may also be what a model is to read.
_FEATURE_FLAGS_SHOWN = 30


class Inputs:
    """The top of a file, and the columns that could be served from it.

    Args:
        values: Each column's cells that are not empty.
        rows: How many rows those are from.
        categories: The columns that `--categories` names.
    """

    def __init__(
        self, table: Table, values: Columns, rows: int, categories: Sequence[str], options: TableOptions, note: Note
    ) -> None:
        self._table, self._values, self._rows = table, values, rows
        self._categories, self._options, self._note = categories, options, note
        self._ids: list[str] = []

    def matching(self, pattern: str, names: Sequence[str]) -> list[str]:
        """The features among `names` that a pattern of `--features` stands for."""
        found = [name for name in names if fnmatchcase(loose(name), loose(pattern))]
        is_bare = not pattern.strip("*?")
        ids = [name for name in found if (is_bare or name in self._table.index_columns) and self._is_id(name)]
        texts = [name for name in found if name not in ids and self._is_free_text(name)]
        if not (kept := [name for name in found if name not in (*ids, *texts)]):
            return found
        self._say_left_out(ids, texts)
        self._ids += ids
        for name in kept if is_bare else ():
            warn_of_row_numbers(self._table, name, self._values[name], self._note)
        return kept

    def choose(self, columns: Columns, label: Sequence[str]) -> tuple[list[str], str | None, list[str]]:
        """The text, the tokens and the features, of `columns`. Those have no other role, and are no row ids."""
        filled = {name: cells for name, cells in columns.items() if cells or self._is_coded(name)} or columns
        if not (self._categories or self._options.missing) and (found := self._text_or_tokens(filled, bool(label))):
            return *found, []
        usable = [name for name in filled if not self._is_id(name)]
        features = [name for name in usable if self._is_feature(name)]
        others = [name for name in usable if name not in features]
        is_plain = not others or (len(features) > 1 and all(self._is_aside(name, _REMARKS, _NOTES) for name in others))
        if not (label and features and is_plain):
            raise self._open_choice(usable, label)
        unserved = [name for name in self._table.columns if name not in (*usable, *label) and name in self._values]
        self._ids = [name for name in unserved if self._values[name] and self._is_id(name)]
        self._say_left_out(self._ids, others)
        if rest := [name for name in unserved if not self._values[name] or not self._is_id(name)]:
            self._note(f"Not among the features, being empty at the top or only a folder's name: {listed(rest, 10)}.")
        for name in features:
            warn_of_row_numbers(self._table, name, self._values[name], self._note)
        return [], None, features

    def ids(self, used: Sequence[str]) -> list[str]:
        """The columns that were left out of the features as bookkeeping, and have no other role."""
        return [name for name in self._ids if name not in used]

    def check_features(self, features: Sequence[str]) -> None:
        """Refuses a column of words, unless skipping was asked for and leaves some of its rows."""
        words = [name for name in features if mostly(self._values[name], _is_word) and not self._is_feature(name)]
        if self._options.on_error == "skip":
            words = [name for name in words if not any(map(is_numeric, self._values[name]))]
        if texts := [name for name in words if self._is_free_text(name)]:
            raise SettingsError(f"{self._first_word(texts[0])} Most rows have such text. Leave it out of --features.")
        if words:
            raise SettingsError(
                f"{self._first_word(words[0])} {self._causes(words)} Set {self._coding_flags(features)}."
            )

    def _first_word(self, name: str) -> str:
        table = self._table
        with closing(table.rows([table.position(name)], lambda _: None)) as rows:
            found = ((number, cells[0]) for number, cells in rows if not isinstance(cells, BadRow))
            number, cell = next(
                ((number, cell) for number, cell in found if _is_word(cell)), (1, self._values[name][0])
            )
        return f"{table.place(number)}: column {name!r}: {unexpected('a number', cell)}"

    def _text_or_tokens(self, filled: Columns, has_label: bool) -> tuple[list[str], str | None] | None:
        ids = {name: cells for name, cells in filled.items() if mostly(cells, is_id_list)}
        texts = {name: cells for name, cells in filled.items() if mostly(cells, is_text) and name not in ids}
        if not ids and not texts:  # Titles such as 1984 may be half of a short file.
            named = {name: cells for name, cells in filled.items() if loose(name) in TEXT_COLUMNS}
            texts = {
                name: cells for name, cells in named.items() if any(map(is_text, cells)) and not holds_numbers(cells)
            }
        if name := only(ids | texts, lambda name, _: loose(name) in TEXT_COLUMNS):
            return ([], name) if name in ids else ([name], None)
        if len(texts) > 1:
            texts = {name: cells for name, cells in texts.items() if not has_few_values(cells)}
        others = [name for name in filled if name not in ids | texts and not self._is_id(name)]
        # Beside several columns of numbers, a single one of strings may be a name rather than the input.
        if len(ids) + len(texts) != 1 or (has_label and len(others) > 1):
            return None
        is_among_numbers = sum(map(self._is_feature, others)) + has_label > 1
        if is_among_numbers and any(self._is_id(name) or self._describes_rows(name) for name in texts):
            if not all(map(self._is_prose, texts)):
                return None
            self._note(Caution(f"{listed(list(texts))} is served, and the numbers are not. For those, set --features."))
        if paths := self._nested(others):
            if self._rows == 1:
                return None
            self._note(Caution(f"The lists in {listed(paths[:1])} are not served. {records_advice(paths)}"))
        return list(texts), next(iter(ids), None)

    def _open_choice(self, usable: list[str], label: Sequence[str]) -> SettingsError:
        table = self._table
        message = (
            f"Say which columns of {table.path} to serve, with --text, --tokens or --features, and --label. "
            f"Its columns are {listed(table.columns)}."
        )
        if empty := [name for name in table.columns if self._values.get(name) == []]:
            message += f" The first rows have nothing in {listed(empty, 10)}."
        if paths := self._nested(usable):
            return SettingsError(f"{message} {records_advice(paths)}")
        features = [name for name in usable if self._is_clean(name) or holds_categories(self._values[name])]
        if not any(map(self._is_feature, features)) or len(features) + len(label) < 2:
            return SettingsError(message)
        flags, purpose = [], "To serve the numbers"
        if not label:
            full = [name for name in (features[0], features[-1]) if len(self._values[name]) == self._rows]
            ends = [name for name in full if has_few_values(self._values[name])] or full[-1:]
            features.remove(target := min(ends, key=lambda name: len(set(self._values[name])), default=features[-1]))
            flags, purpose = [f"--label {shlex.quote(target)}"], f"To predict {target!r} from the numbers"
        if len(features) + (not label) < len(usable):
            named = features if len(features) <= _FEATURE_FLAGS_SHOWN else ["*"]
            flags += [f"--features {shlex.quote(name)}" for name in named]
        causes = self._causes([name for name in usable if not self._is_clean(name)])
        advice = " ".join(filter(None, [*flags, self._coding_flags(features)]))
        return SettingsError(" ".join(filter(None, [message, causes, f"{purpose}, set {advice}."])))

    def _causes(self, names: Sequence[str]) -> str:
        categories = [name for name in names if holds_categories(self._values[name])]
        kinds = ("categories", categories), ("text", [name for name in names if name not in categories])
        found = [f"{kind} in {listed(columns, 10)}" for kind, columns in kinds if columns]
        return f"Features are numbers, and the file has {' and '.join(found)}." if found else ""

    def _coding_flags(self, features: Sequence[str]) -> str:
        numbers = {name: self._values[name] for name in features if name not in self._categories}
        words = [name for name, cells in numbers.items() if holds_categories(cells)]
        numbers = {name: cells for name, cells in numbers.items() if name not in words and not self._options.missing}
        gaps = medians_of_gaps(self._table, numbers, self._rows, self._options.decimal)
        return " ".join(filter(None, [categories_flags(self._table, words) if words else "", missing_flags(gaps)]))

    def _say_left_out(self, ids: Sequence[str], texts: Sequence[str]) -> None:
        if ids:
            message = f"Not among the features, being row numbers or ids: {listed(ids, 10)}. --features can name one."
            is_sure = all(is_surely_an_id(self._table, name, self._values[name]) for name in ids)
            self._note(message if is_sure else Caution(message))
        if texts:
            advice = "To serve both, name the text with --text and the numbers with --features."
            self._note(Caution(f"The text in {listed(texts, 10)} is left out. {advice}"))

    def _nested(self, names: Sequence[str]) -> list[str]:
        above = f"{self._options.records}." if self._options.records else ""
        return [
            above + path for path in record_paths([{name: cell} for name in names for cell in self._values[name][:3]])
        ]

    def _is_id(self, name: str) -> bool:
        return not self._is_coded(name) and is_no_feature(self._table, name, self._values[name])

    def _is_feature(self, name: str) -> bool:
        return self._is_coded(name) or holds_numbers(self._values[name])

    def _is_coded(self, name: str) -> bool:
        """Whether an option names it as a feature. A small validation file may have nothing in it."""
        filled = (loose(setting.rpartition("=")[0]) for setting in self._options.missing if "=" in setting)
        return name in self._categories or loose(name) in filled

    def _is_clean(self, name: str) -> bool:
        """Whether it is a feature with no more than a stray fault, unlike a column of ticket numbers."""
        faults = sum(not (is_numeric(cell) or is_no_number(cell)) for cell in self._values[name])
        return name in self._categories or (self._is_feature(name) and faults <= self._rows / 50)

    def _is_free_text(self, name: str) -> bool:
        cells = self._values[name]
        return mostly(cells, _is_word) and not self._is_feature(name) and not holds_categories(cells)

    def _is_prose(self, name: str) -> bool:
        """Whether nearly every row has words of its own there, as reviews under the name "Remarks" do."""
        cells = self._values[name]
        has_words = mostly(cells, lambda cell: isinstance(cell, str) and len(cell.split()) > 2)
        return has_words and len(set(map(str, cells))) > 0.9 * self._rows and not self._is_id(name)

    def _describes_rows(self, name: str) -> bool:
        return self._is_aside(name, _REMARKS) or holds_categories(self._values[name]) or self._is_feature(name)

    def _is_aside(self, name: str, *names: re.Pattern[str]) -> bool:
        """Whether it holds remarks on the rows: by its name, or as text that most rows lack."""
        is_sparse = len(self._values[name]) <= self._rows / 2 and self._is_free_text(name)
        return is_sparse or any(pattern.fullmatch(loose(name)) for pattern in names)


def _is_word(cell: Any) -> bool:
    return isinstance(cell, str) and not (is_numeric(cell) or is_no_number(cell) or looks_like_list(cell))
