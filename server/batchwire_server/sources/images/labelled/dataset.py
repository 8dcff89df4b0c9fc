"""Images with the fields of a table's rows, as a dataset."""

import copy
from typing import Any, Self

import numpy as np

from batchwire_server.sampling.keys import Indices
from batchwire_server.sources.images.dataset import Images
from batchwire_server.sources.images.options import ImageOptions
from batchwire_server.sources.tables.cache import Column
from batchwire_server.sources.tables.repeats import originals_of
from batchwire_server.transforms.holdout import Augmenting, Repeating


class StoredImages(Images, Repeating):
    """The images whose files are the rows of a cached column. `source` names them in messages."""

    def __init__(self, column: Column, source: str, options: ImageOptions) -> None:
        super().__init__(options)
        assert column.offsets is not None
        self._values, self._offsets, self._source = column.values, column.offsets, source

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def file(self, index: int) -> tuple[str, bytes]:
        data = self._values[self._offsets[index] : self._offsets[index + 1]].tobytes()
        return f"Image {index + 1} of {self._source}", data

    def originals(self) -> Indices:
        return originals_of([Column(self._values, self._offsets)], len(self))


class LabelledImages(Augmenting, Repeating):
    """A dataset whose sample `i` is image `i` with the fields of row `rows[i]` of `table`."""

    file_numbers: Indices | None = None  # Of each image in its folder, where the table names files.

    def __init__(self, images: Images, table: Any, rows: Indices, label_names: list[str] | None) -> None:
        self.images, self._table, self._rows = images, table, rows
        if label_names is not None:  # As torchvision names them.
            self.classes, self.class_to_idx = label_names, {name: label for label, name in enumerate(label_names)}

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {**self.images[index], **self._table[int(self._rows[index])]}

    def originals(self) -> Indices | None:
        if self.file_numbers is not None:
            return np.unique(self.file_numbers, return_inverse=True)[1]
        return self.images.originals() if isinstance(self.images, Repeating) else None

    def unaugmented(self) -> Self:
        plain = copy.copy(self)
        plain.images = self.images.unaugmented()
        return plain
