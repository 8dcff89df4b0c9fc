"""The labels of a torchvision `ImageFolder`, or any `DatasetFolder`. All use of that library's internals is here."""

import sys
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
from torch.utils.data import Subset


def folder_classes(dataset: Any) -> tuple[Any, list[str] | None]:
    """Each sample's label and the labels' names, where the samples are sure to carry those. It loads no sample."""
    selections = []
    while type(dataset) is Subset:
        selections.append(dataset.indices)
        dataset = dataset.dataset
    if not _keeps_its_labels(dataset):
        return None, None
    try:
        # Not `targets`, a copy that is left behind when a script filters or relabels `samples`.
        labels = np.array([label for _, label in dataset.samples])
        if labels.shape != (len(dataset),) or labels.dtype.kind not in "iu":
            return None, None
        for rows in reversed(selections):
            labels = labels[np.asarray(rows, np.int64)]
    except (ValueError, TypeError, IndexError):
        return None, None
    names = _names(getattr(dataset, "class_to_idx", None))
    if names is not None and not _is_current(dataset):
        return labels, None
    return labels, names if names is not None and np.isin(labels, range(len(names))).all() else None


def _keeps_its_labels(dataset: Any) -> bool:
    """A `target_transform`, or a subclass's own `__getitem__`, may merge, renumber or replace the labels."""
    stock = getattr(sys.modules.get("torchvision.datasets.folder"), "DatasetFolder", None)
    if stock is None or not isinstance(dataset, stock) or hasattr(dataset, "__getitems__"):
        return False
    return type(dataset).__getitem__ is stock.__getitem__ and getattr(dataset, "target_transform", None) is None


def _is_current(dataset: Any) -> bool:
    """A script that relabels the samples may rewrite `classes` and leave `class_to_idx` as it was."""
    ids = dataset.class_to_idx
    try:
        groups = [one if isinstance(one, tuple | list) else (one,) for one in getattr(dataset, "classes", ids)]
        listed = {name: label for label, names in enumerate(groups) for name in names}
        if listed == ids or listed.keys() != ids.keys():
            return bool(listed == ids)
        # A `find_classes` of the user's own may number the folders in any way.
        return all(ids.get(PurePath(path).parent.name) == label for path, label in dataset.samples)
    except TypeError:
        return False


def _names(class_to_idx: Any) -> list[str] | None:
    """Several names of one label, as ImageNet has, are joined."""
    names: dict[Any, list[str]] = {}
    for name, label in class_to_idx.items() if isinstance(class_to_idx, Mapping) else ():
        names.setdefault(label, []).append(str(name))
    if not names or names.keys() != set(range(len(names))):
        return None
    return [", ".join(names[label]) for label in range(len(names))]
