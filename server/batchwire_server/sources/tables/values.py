"""Cells as text, lists and numbers. A cell that is not what its column should hold raises `BadRow`."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwire_server.sources.tables.table import BadRow, shown

MAX_TOKEN_ID = 2**31 - 1
MAX_FLOAT = float(np.finfo(np.float32).max)

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ITEM = rf"""{_QUOTED}|[^\s,\[\]'"]++"""
_ITEMS = re.compile(_ITEM)
# A list as Python or NumPy prints it.
_PRINTED_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM})(?:\s*+,\s*+|\s++|(?=\])))*+\]")
_PLAIN_IDS = re.compile(r"\[?\s*+[0-9]{1,9}+(?:(?:\s*+,\s*+|\s++)[0-9]{1,9}+)*+\s*+\]?")
_PLAIN_NUMBER = re.compile(r"-?[0-9]{1,40}(\.[0-9]{1,40})?")  # Nearly every cell of a wide table.
_SPELLINGS = {
    name: re.compile(
        rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group} ']\d{{3}})+)(?:{mark}\d*)?|{mark}\d+)(?:[eE][-+]?\d+)?"
    )
    for name, mark, group in (("point", r"\.", ","), ("comma", ",", "."))
}
_CURRENCY = r"[A-Z]{0,2}\$|[€£¥₹₩₽₺₪]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD"
_WITH_UNIT = re.compile(
    rf"(?P<sign>[-+]?) ?(?P<unit>{_CURRENCY}) ?(?P<digits>[-+(]?[\d.,][\d.,' ]*\)?)"
    rf"|(?P<first>[-+]?[\d.,][\d.,' ]*?) ?(?P<last>{_CURRENCY}|%)"
)
_NO_NUMBER = {
    "",
    "na",
    "n/a",
    "n.a.",
    "#n/a",
    "<na>",
    "nan",
    "null",
    "none",
    "\\n",
    "?",
    "-",
    "--",
    ".",
    "\u2013",
    "\u2014",
}


def as_text(cell: Any) -> str:
    """Text is kept exactly as it is. A list of words is joined with spaces.

    Exporters save a text such as 1984 as a number. A whole one has only one spelling, and 3.10 has lost its own.
    """
    if type(cell) is str:
        if not cell.isascii():
            try:
                cell.encode()
            except UnicodeEncodeError:
                raise BadRow(f"{shown(cell)} holds half of a surrogate pair, which is no character.") from None
        return cell
    if isinstance(cell, bytes):
        try:
            return cell.decode()
        except UnicodeDecodeError:
            raise BadRow(f"{shown(cell)} is not UTF-8 text.") from None
    if type(cell) is int:
        return str(cell)
    if isinstance(cell, float | bool) and cell == cell:
        raise BadRow(f"expected text but found {cell}, which was saved without its spelling. Save it as a string.")
    if isinstance(cell, list):
        return " ".join(as_words(cell))
    raise unexpected("text", cell)


def as_words(cell: Any) -> list[str]:
    """A list of nothing but numbers is more likely token ids, and is refused."""
    items = as_list(cell)
    if items and (not any(isinstance(item, str | bytes) for item in items) or list in set(map(type, items))):
        raise unexpected("text", cell)
    return list(map(as_text, items))


def looks_like_list(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.lstrip().startswith("[") and bool(_PRINTED_LIST.fullmatch(cell.strip()))
    return isinstance(cell, list | np.ndarray)


def as_list(cell: Any, between: str = r"\s+") -> list[Any]:
    """A real list, one printed as `[1, 2]`, `[1 2]` or `['a' 'b']`, or bare items split at the pattern `between`."""
    if isinstance(cell, list):
        return cell
    if isinstance(cell, np.ndarray):
        return list(cell.tolist())
    if not isinstance(cell, str | bytes):
        raise unexpected("a list", cell)
    text = as_text(cell).strip()
    if not text.startswith("["):
        return re.split(between, text) if text else []
    if not _PRINTED_LIST.fullmatch(text):
        raise unexpected("a flat list such as [1, 2]", cell)
    items = _ITEMS.findall(text)
    if "..." in items:
        raise BadRow(f"{shown(cell)} was shortened with '...' when it was saved. Save it again, after .tolist().")
    return [_unquoted(item) if item[0] in "'\"" else item for item in items]


def as_token_ids(cell: Any) -> NDArray[np.int32]:
    if isinstance(cell, str) and _PLAIN_IDS.fullmatch(cell) and cell.startswith("[") == cell.endswith("]"):
        return np.fromstring(cell.strip("[]").replace(",", " "), np.int32, sep=" ")
    ids = cell
    if not isinstance(ids, np.ndarray):
        ids = as_list(cell, r"\s*,\s*|\s+")
        if set(map(type, ids)) - {int}:
            ids = [_token_id(item) for item in ids]
    if len(ids):
        low, high = (ids.min(), ids.max()) if isinstance(ids, np.ndarray) else (min(ids), max(ids))
        if low < 0 or high > MAX_TOKEN_ID:
            raise unexpected(f"token ids from 0 to {MAX_TOKEN_ID:,}", int(low if low < 0 else high))
    return np.asarray(ids, np.int32)


def whole_number(cell: Any) -> int | None:
    """The integer that a cell spells, also as `12.0` or `1.2e1`. Neither `007` nor `1.000` is taken for one."""
    if isinstance(cell, int):
        return int(cell)
    if isinstance(cell, str) and re.fullmatch(r"[-+]?(0|[1-9]\d{0,17})([.,]00?|(\.\d+)?[eE]\+?\d\d?)?", cell.strip()):
        cell = Decimal(cell.strip().replace(",", "."))
    return int(cell) if isinstance(cell, float | Decimal) and math.isfinite(cell) and cell == int(cell) else None


def is_number(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(_PLAIN_NUMBER.fullmatch(cell) or _readings(cell))
    return isinstance(cell, int | float | Decimal)


def is_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def is_no_number(cell: Any) -> bool:
    """Whether a cell is one of the ways in which people and programs say that a number is missing."""
    if isinstance(cell, str):
        return len(cell) < 20 and cell.strip().lower() in _NO_NUMBER
    return cell is None or (isinstance(cell, float) and cell != cell)


def unit_of(cell: Any) -> str:
    """The currency or the percent sign beside a number."""
    return (
        _split_unit(cell)[1] if isinstance(cell, str) and len(cell) < 40 and not _PLAIN_NUMBER.fullmatch(cell) else ""
    )


def unexpected(wanted: str, cell: Any) -> BadRow:
    found = "no value" if is_missing(cell) else shown(cell.tolist() if isinstance(cell, np.ndarray) else cell)
    return BadRow(f"expected {wanted} but found {found}.")


class NumberReader:
    """The reader of one file's numbers, which all have the same decimal mark."""

    def __init__(self, mark: str | None, may_group_with_points: bool, sample: Iterable[Any]) -> None:
        self._may_group_with_points = may_group_with_points
        cells = (cell for cell in sample if isinstance(cell, str) and ("," in cell or "." in cell))
        # A cell such as 12,5 can be read in one way only, and so decides how 1,234 is read.
        self.mark = mark or next((next(iter(found)) for found in map(_readings, cells) if len(found) == 1), None)

    def read_all(self, cells: Sequence[Any], *, units: bool = True) -> list[float]:
        """Many cells at once. A list, printed or real, gives all its numbers. Without `units`, `$5` is a fault."""
        try:
            if self.mark == "point" or not any(type(cell) is str and "." in cell for cell in cells):
                values = list(map(float, cells))
                if sum(map(abs, values)) < MAX_FLOAT:
                    return values
        except (TypeError, ValueError, OverflowError):
            pass
        values = []
        for cell in cells:
            if isinstance(cell, list | np.ndarray) or (isinstance(cell, str) and cell.lstrip().startswith("[")):
                # A printed list comes from a program, and so has decimal points whatever the rest of the file has.
                values += NumberReader("point", False, ()).read_all(as_list(cell))
            elif not units and unit_of(cell):
                raise unexpected("a number with no unit", cell)
            else:
                values.append(self._read(cell))
        return values

    def _read(self, cell: Any) -> float:
        if isinstance(cell, str) and cell.strip().lower() in ("true", "false"):
            return float(cell.strip().lower() == "true")
        if not is_number(cell):
            raise unexpected("a number", cell)
        value = self._spelled(cell) if isinstance(cell, str) else cell
        if value != value or abs(value) >= MAX_FLOAT:
            raise unexpected("a finite number that fits float32", cell)
        return float(value)

    def _spelled(self, cell: str) -> float:
        found = _readings(cell)
        if self.mark is None and ("," in cell or "." in cell):
            if len(found) == 2 and ("," in cell or self._may_group_with_points):
                raise BadRow(
                    f"{shown(cell)} is {found['point']:g} with a decimal point and {found['comma']:g} with a decimal "
                    "comma. Set --decimal to point or comma."
                )
            self.mark = next(iter(found))
        if (value := found.get(self.mark or "point")) is None:
            raise BadRow(f"{shown(cell)} does not fit the file's decimal {self.mark}. Correct it, or set --decimal.")
        return value


class SettledNumbers(NumberReader):
    """The reader of numbers in a part of a file. The mark comes from another file, so it decides no doubtful cell."""

    def _spelled(self, cell: str) -> float:
        if len(set(_readings(cell).values())) == 2 and ("," in cell or self.mark == "comma"):
            return NumberReader(None, True, ())._spelled(cell)
        return super()._spelled(cell)


def _readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that it fits."""
    if len(cell) > 100:
        return {}
    text, unit = _split_unit(cell)
    return {
        name: float(re.sub("[, ']", "", text) if name == "point" else re.sub("[. ']", "", text).replace(",", "."))
        / (100 if unit == "%" else 1)
        for name, spelling in _SPELLINGS.items()
        if spelling.fullmatch(text)
    }


def _split_unit(cell: str) -> tuple[str, str]:
    """A number's own characters, and its unit. Accountants put a negative amount in brackets."""
    text = unicodedata.normalize("NFKC", cell).strip().replace("\u2212", "-")
    is_bracketed = text.startswith("(") and text.endswith(")")
    if not (found := _WITH_UNIT.fullmatch(text[1:-1] if is_bracketed else text)) or (
        is_bracketed and found["last"] == "%"
    ):
        return text, ""
    digits = found["first"] or found["digits"].strip()
    if digits.startswith("(") and digits.endswith(")"):
        digits = f"-{digits[1:-1]}"
    return "-" * is_bracketed + (found["sign"] or "") + digits, found["unit"] or found["last"]


def _token_id(item: Any) -> int:
    if (value := whole_number(item)) is None or isinstance(item, bool):
        raise unexpected("whole numbers as token ids", item)
    return value


def _unquoted(item: str) -> str:
    if "\\" not in item:
        return item[1:-1]
    try:
        return as_text(json.loads(item))
    except ValueError:
        pass
    try:
        # One string literal, by the pattern that found it, so there is nothing here that could run.
        return as_text(ast.literal_eval(item))
    except (SyntaxError, ValueError):
        raise unexpected("a quoted string", item) from None
