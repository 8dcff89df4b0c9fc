"""The class of each sample: from the pipeline's labels, or else from a field."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from batchwire_server.collate.conventions import PREVIEWED_LABELS
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.worker.columns import by_position
from batchwire_server.worker.preview.leaves import Json, Leaf, titled

_MAX_NAME = 200  # Characters.


def class_names(labels: Iterable[Any], pipeline: Pipeline) -> list[str]:
    names = dict(enumerate(pipeline.label_names or []))
    return [names.get(label, str(label))[:_MAX_NAME] for label in labels]


def classes(leaves: Iterable[Leaf], indices: list[int], pipeline: Pipeline, lengths: Collection[str]) -> Json:
    """The document's `labels`, in the order of `indices`, and where they are from."""
    if (given := _given(pipeline.labels, indices)) is not None:
        return {"labels": class_names(given, pipeline), "labels_source": "the pipeline's labels", "labels_guess": False}
    columns = {leaf: column for leaf in leaves if (column := _column(leaf, len(indices))) and leaf.path not in lengths}
    found = [leaf for leaf in columns if leaf.path.rpartition(".")[2] in PREVIEWED_LABELS][:1]
    if not found:
        # A tuple's only column that could be classes. Many datasets also return the index.
        found = [leaf for leaf in columns if leaf.path.isdigit() and not leaf.list_path and columns[leaf] != indices]
        if names := pipeline.label_names:
            found = [leaf for leaf in found if 0 <= min(columns[leaf]) <= max(columns[leaf]) < len(names)]
    if len(found) != 1:
        return {"labels": None}
    (leaf,) = found
    guess = leaf.guess or leaf.name not in ("label", "labels")
    return {"labels": class_names(columns[leaf], pipeline), "labels_source": titled(leaf.path), "labels_guess": guess}


def _given(labels: Any, indices: list[int]) -> list[Any] | None:
    if labels is not None:
        with suppress(Exception):  # A column of the user's own may hold anything.
            values = [np.asarray(by_position(labels)[index]) for index in indices]
            if all(one.ndim == 0 and (one.dtype.kind != "f" or float(one).is_integer()) for one in values):
                return [one.item() for one in values]
    return None


def _column(leaf: Leaf, count: int) -> list[int] | None:
    """One whole number for each sample, in the samples' order."""
    values = np.array(leaf.value) if type(leaf.value) is int else leaf.array
    if values is None or values.dtype.kind not in "iu" or leaf.row is not None:
        return None
    if values.ndim == 0 and count == 1:
        return [values.item()]
    if values.shape != (count,) or sorted(leaf.order) != list(range(count)):
        return None
    column: list[int] = values[np.argsort(leaf.order)].tolist()
    return column
