"""Class names and their ids. Ids depend on the set of names alone, never on the order of the rows."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwire.errors import SettingsError
from batchwire_server.collate.conventions import IGNORED_LABEL
from batchwire_server.sources.files import Note
from batchwire_server.sources.tables.table import BadRow, listed, shown
from batchwire_server.sources.tables.values import as_text, is_missing, unexpected, whole_number

# Names are held in memory and sent to each trainer. A column with more is a text or an id, not a class.
MAX_CLASSES = 1_000_000
MAX_NAME_LENGTH = 1000


class Classes:
    """The classes of a label column.

    Each gets a number as it is met, and `finish` maps those numbers to the ids that are served.

    Args:
        known: The names in the order of their ids, where another file has fixed them.
        whole: The top of the file had only whole numbers, so anything else is a fault rather than a new class.
        signed: Negative numbers, such as -100 for "ignore", are let through.
    """

    _origin = "--labels-from"

    def __init__(self, known: Sequence[str] | None, *, whole: bool, signed: bool) -> None:
        self._known = None if known is None else {name: at for at, name in enumerate(known)}
        self._named_by_words = known is not None and any(whole_number(name) is None for name in known)
        self._whole, self._signed = whole, signed
        self._numbers: dict[str, int] = {}
        self._spellings: dict[str | int, int] = {}

    @property
    def met(self) -> list[str]:
        return list(self._numbers)

    @property
    def are_whole(self) -> bool:
        return all(whole_number(name) is not None for name in self._numbers)

    def number(self, cell: Any) -> int:
        if type(cell) is not str and type(cell) is not int:
            return self._add(cell)
        if (number := self._spellings.get(cell)) is None:
            number = self._spellings[cell] = self._add(cell)
        return number

    def finish(self, warn: Note) -> tuple[list[str], NDArray[np.int64]]:
        """The names in the order of their ids, and the id for each number given out."""
        met = self.met
        if self._known is not None:
            return list(self._known), np.array([self._known_id(name) for name in met], np.int64)
        wholes = [whole for name in met if (whole := whole_number(name)) is not None]
        count = max([-1, *wholes]) + 1
        if self._whole and count > min(max(1000, 10 * len(met)), MAX_CLASSES):
            raise SettingsError(
                f"the labels are {len(met):,} different whole numbers up to {count - 1:,}, which do not look like "
                "class ids. Set --label-kind to float or class."
            )
        if len(wholes) == len(met) and count <= MAX_CLASSES:
            if negative := sorted(
                whole for whole in wholes if whole < 0 and (whole != IGNORED_LABEL or not self._signed)
            ):
                if not self._signed:
                    raise SettingsError(f"a set of classes cannot hold the negative ids {listed(negative)}.")
                warn(f"The negative labels {listed(negative)} are served as they are. Most losses refuse them.")
            return [str(at) for at in range(count)], np.array(wholes, np.int64)
        names = sorted(met)
        first: dict[str, str] = {}
        if twins := [(twin, name) for name in names if (twin := first.setdefault(_folded(name), name)) != name]:
            warn(f"These labels look alike, but are separate classes: {listed(twins, 3)}.")
        ranks = {name: at for at, name in enumerate(names)}
        return names, np.array([ranks[name] for name in met], np.int64)

    def _add(self, cell: Any) -> int:
        name = class_name(cell)
        if name not in self._numbers:
            if self._known is not None:
                self._known_id(name)
            elif self._whole and whole_number(name) is None:
                raise BadRow(
                    f"expected a whole number, like most labels at the top of the file, but found {shown(cell)}. "
                    "Set --label-kind to float for numbers, or to class for names."
                )
            if len(self._numbers) == MAX_CLASSES:
                raise SettingsError(f"the labels have more than the limit of {MAX_CLASSES:,} different values.")
            self._numbers[name] = len(self._numbers)
        return self._numbers[name]

    def _known_id(self, name: str) -> int:
        assert self._known is not None
        if name in self._known:
            return self._known[name]
        whole = whole_number(name)
        if whole is not None and (self._signed if whole < 0 else self._named_by_words and whole < len(self._known)):
            return whole
        raise BadRow(f"the label {shown(name)} is not among those of {self._origin}: {listed(list(self._known), 8)}.")


class FixedClasses(Classes):
    """Classes whose ids are settled before any row is read: by `known` names, else as whole numbers are their own."""

    def __init__(self, known: Sequence[str] | None, *, signed: bool, origin: str) -> None:
        super().__init__(known, whole=known is None, signed=signed)
        self._origin = origin

    def _add(self, cell: Any) -> int:
        name = class_name(cell)
        if self._known is not None:
            return self._known_id(name)
        if (whole := whole_number(name)) is None or not -(2**31) <= whole < MAX_CLASSES:
            raise BadRow(
                f"expected a class id below {MAX_CLASSES:,}, like the labels at the top of the first shard, but found "
                f"{shown(cell)}. Set --label-kind float for numbers, or give --labels-from for names."
            )
        return whole


def with_saved_names(names: list[str], saved: list[str] | None) -> list[str]:
    """`saved` in place of `names`, if those are bare ids and it names each of them."""
    if saved is None or not len(names) <= len(set(saved)) == len(saved) <= MAX_CLASSES:
        return names
    # A file that takes its ids from this one could not tell the id 1 from a class that is named "1".
    usable = all(len(name) <= MAX_NAME_LENGTH and whole_number(name) is None for name in saved)
    return saved if usable and names == [str(at) for at in range(len(names))] else names


def class_name(cell: Any) -> str:
    """One spelling for a class, so that ` café`, a decomposed `café`, `3` and `3.0` make no extra ones."""
    if is_missing(cell) or (isinstance(cell, float) and cell != cell):
        raise unexpected("a label", cell)
    if (whole := whole_number(cell)) is not None:
        if abs(whole) >= 2**63:
            raise unexpected("a label that fits int64", cell)
        return str(whole)
    if isinstance(cell, list | dict | tuple | np.ndarray):
        raise unexpected("one label", cell)
    name = as_text(cell) if isinstance(cell, str | bytes) else str(cell)
    if len(name) > MAX_NAME_LENGTH:
        raise unexpected(f"a label of at most {MAX_NAME_LENGTH:,} characters", cell)
    return " ".join(unicodedata.normalize("NFC", name).split())


def _folded(name: str) -> str:
    return re.sub(r"[ _-](?=\w)", " ", unicodedata.normalize("NFKC", name)).casefold().removesuffix(".")
