"""Files of token ids as a dataset of rows, read through memory maps that all workers share."""

import mmap
import os
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchwire.errors import SettingsError
from batchwire_server.collate.conventions import IGNORED_LABEL
from batchwire_server.pipeline.reach import Inert
from batchwire_server.sources.tokens.headers import Layout
from batchwire_server.transforms.holdout import Consecutive

_MAPPED_FILES = 256  # Each map holds a descriptor, of which a process often has 1,024.


class TokenFile(NamedTuple):
    """A file as it was at start-up."""

    path: str
    layout: Layout
    stamp: tuple[int, int, int]


def stamp_of(path: str) -> tuple[int, int, int]:
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns


class TokenRows(Consecutive):
    """A dataset of rows with the fields of `PackedRows`. No row spans two files.

    Args:
        end: The token after which a new document begins. Without one, each row is one document.
        id_count: Every id must be below this.
        keeper: Whatever must live for the files to stay where they are.
    """

    def __init__(
        self, files: Sequence[TokenFile], row_length: int, end: int | None, id_count: int, keeper: object = None
    ) -> None:
        self.row_length, self._files, self._end, self._id_count = row_length, Inert(files), end, id_count
        self._starts = Inert(accumulate((file.layout.ids // row_length for file in files), initial=0))
        self._keeper = keeper

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> dict[str, NDArray[np.int64]]:
        index = range(len(self))[index]
        file = self._files[number := bisect_right(self._starts, index) - 1]
        if stamp_of(file.path) != file.stamp:  # A map shows every write, and kills its reader past a file's new end.
            raise SettingsError(f"{file.path} has changed since the server started. Start it again.")
        start = (index - self._starts[number]) * self.row_length
        ids = _mapped(file)[start : start + self.row_length]
        check_range(file.path, ids, self._id_count, f", in the row from token {start:,}")
        input_ids = ids.astype(np.int64)
        position_ids = np.arange(self.row_length)
        if self._end is not None:
            begins = np.append(True, input_ids[:-1] == self._end)
            position_ids -= np.maximum.accumulate(np.where(begins, position_ids, 0))
        # The model shifts labels by one, so a first token would be predicted from the document before it.
        labels = np.where(position_ids == 0, IGNORED_LABEL, input_ids)
        return {"input_ids": input_ids, "position_ids": position_ids, "labels": labels}


def check_range(path: str, ids: NDArray[Any], id_count: int, where: str = "") -> None:
    if ids.size and (wrong := [one for one in (int(ids.min()), int(ids.max())) if not 0 <= one < id_count]):
        raise SettingsError(
            f"{path} has the id {wrong[0]:,}{where}, and ids go from 0 to {id_count - 1:,}. Check that --dtype and any "
            "--tokenizer are those that it was written with."
        )


@lru_cache(_MAPPED_FILES)
def _mapped(file: TokenFile) -> NDArray[Any]:
    with open(file.path, "rb") as opened:
        mapping = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    return np.frombuffer(mapping, file.layout.dtype, file.layout.ids, file.layout.offset)
