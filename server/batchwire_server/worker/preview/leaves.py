"""The fields of the sample or batch that is previewed, and what has been learnt of each."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch

from batchwire.wire.codec.arrays import Array
from batchwire.wire.codec.fields import as_array, flatten

MAX_LEAVES = 2**17  # Read of one batch: 4,096 samples of 32 fields each.

Json = dict[str, Any]


@dataclass(eq=False)
class Leaf:
    """One field. A sample is named by its row, which is its place in the batch's `indices`."""

    path: str
    value: Any
    array: Array | None  # Its values, if it is a tensor, a picture or a list of numbers.
    shown: Json = field(default_factory=dict)  # Its entry in the document.

    row: int | None = None  # The one sample that all of it belongs to.
    group: str | None = None  # Then its path with a star for the sample, such as targets.*.boxes.
    axis: int | None = None  # Or else the dimension that runs over samples,
    order: list[int] = field(default_factory=list)  # and the sample at each place along it.
    guess: bool = False  # Whether that goes by shapes alone.
    sides: tuple[str, ...] = ()  # What each run of the samples holds, where they come more than once.
    list_path: str | None = None  # The samples' list that it holds one item of, after default collation.

    origins: list[Any] = field(default_factory=list)  # What it was in the samples, or at least in the first.
    real: Array | None = None  # Rows by positions: True where the samples themselves had data.

    @property
    def name(self) -> str:
        """The last key of its path that is no position, if any."""
        return next((key for key in reversed(self.path.split(".")) if not key.isdigit()), "")

    @property
    def origin(self) -> Any:
        return self.origins[0] if self.origins else None

    @property
    def parent(self) -> str:
        return self.path.rpartition(".")[0]

    @property
    def by_sample(self) -> Array | None:
        """Its values, with the samples first."""
        return self.array.swapaxes(0, 1) if self.axis == 1 and self.array is not None else self.array


def leaves_of(value: Any) -> dict[str, Leaf]:
    leaves: dict[str, Leaf] = {}
    for path, leaf in islice(walk(value), MAX_LEAVES):
        while path in leaves:  # The keys 1 and "1" have the same path.
            path += "'"
        leaves[path] = Leaf(path, leaf, numbers(leaf))
    return leaves


def walk(value: Any) -> Iterator[tuple[str, Any]]:
    """As `flatten`, and a jagged tensor also gives its rows, as a strided nested one does."""
    for path, leaf in flatten(value, details=False):
        yield path, leaf
        if isinstance(leaf, torch.Tensor) and leaf.is_nested and leaf.layout is not torch.strided:
            within = "" if leaf is value else f"{path}."
            yield from ((f"{within}{row}", part) for row, part in enumerate(leaf.detach().unbind()))


def numbers(leaf: Any) -> Array | None:
    if not isinstance(leaf, list | tuple):
        return as_array(leaf)
    if not leaf or not all(isinstance(item, int | float | np.number | np.bool_) for item in leaf):
        return None
    array = np.array(leaf)
    # Whole numbers that no integer type holds become objects, or floats that are not quite them.
    return array if array.dtype.kind != "O" and (array.dtype.kind != "f" or _exact(leaf)) else None


def _exact(items: Any) -> bool:
    return all(abs(int(item)) <= 2**53 for item in items if isinstance(item, int | np.integer))


def is_one_value(values: Array) -> bool:
    if not values.size:
        return True
    first = values.flat[0]
    return bool((values == first).all() or (values.dtype.kind == "f" and np.isnan(values).all()))


def is_binary(values: Array) -> bool:
    return values.dtype.kind in "biuf" and bool(((values == 0) | (values == 1)).all())


def titled(path: str) -> str:
    """A field's path, for use in a sentence."""
    return f"field {path}" if path.isdigit() else path
