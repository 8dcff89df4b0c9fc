"""The defaults of a Hugging Face `datasets.Dataset`, read from its schema and Arrow columns.

All use of that library's internals is here.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, default_collate

from batchwire.errors import SettingsError
from batchwire_server.collate.conventions import HUGGING_FACE_LABEL_COLUMNS, IGNORED_LABEL, is_token_ids
from batchwire_server.collate.padding import PadCollate

_ROW_FORMATS = (None, "torch", "numpy", "custom")


@dataclass(frozen=True)
class Inferred:
    """The defaults for a pipeline's arguments of these names."""

    collate_fn: Callable[[Any], Any] = default_collate
    lengths: Any = None
    labels: Any = None
    label_names: list[str] | None = None

    def transformed(self) -> "Inferred":
        """What still holds after a transform, which may return anything."""
        collate_fn = default_collate if self.collate_fn is default_collate else collate_transformed
        return Inferred(collate_fn, None, self.labels, self.label_names)


def infer_from(dataset: Any) -> Inferred:
    """Loads no sample. Any other kind of dataset gets nothing but torch's collate."""
    # Whoever made one has imported the library, which takes seconds that nobody else should pay.
    if (datasets := sys.modules.get("datasets")) is None or not hasattr(datasets, "DatasetDict"):
        return Inferred()
    selections = []
    while type(dataset) is Subset:
        selections.append(dataset.indices)
        dataset = dataset.dataset
    if isinstance(dataset, datasets.DatasetDict | datasets.IterableDatasetDict):
        kind = type(dataset).__name__
        raise SettingsError(f"This {kind} holds the splits {list(dataset)}. Serve each under a name of its own.")
    if isinstance(dataset, datasets.IterableDataset):
        return _of_stream(dataset.features)
    if not isinstance(dataset, datasets.Dataset):
        return Inferred()
    form = dataset.format
    if form["type"] not in _ROW_FORMATS:
        raise SettingsError(f'A Dataset in the format {form["type"]!r} cannot be served. Call with_format("torch").')
    # shuffle, select and filter leave the table as it is, and keep a list of its rows that has no public name.
    if dataset._indices is not None:
        selections.append(dataset._indices.column(0).to_numpy())

    def served(values: Any) -> Any:
        for rows in reversed(selections if values is not None else []):
            values = values[np.asarray(rows, np.int64)]
        return values

    shown = [name for name in dataset.column_names if form["output_all_columns"] or name in form["columns"]]
    features = {name: dataset.features[name] for name in shown}
    columns = {name: dataset.data.column(name) for name in shown}
    labels, names = _classes(features, columns)
    if form["type"] == "custom":  # A transform may return anything, so the columns say nothing of shapes.
        return Inferred(collate_transformed, None, served(labels), names)
    sizes = {name: size for name, column in columns.items() if (size := _list_sizes(column)) is not None}
    tokens = [size for name, size in sizes.items() if is_token_ids(name)]
    lengths = np.max(tokens, axis=0) if tokens else None
    return Inferred(_collate(features, columns, sizes), served(lengths), served(labels), names)


def _of_stream(features: Mapping[str, Any] | None) -> Inferred:
    """A streaming dataset may not know its columns, as after `map`, and never knows its rows' lengths."""
    named = {name: names for name, one in (features or {}).items() if (names := _class_names(one)) is not None}
    usual = [name for name in HUGGING_FACE_LABEL_COLUMNS if name in (features or ())]
    label = usual[0] if usual else next(iter(named)) if len(named) == 1 else ""
    tags = tuple(name for name in named if features and hasattr(features[name], "feature"))
    return Inferred(CollateRows(tags), label_names=named.get(label))


@dataclass(frozen=True)
class CollateRows:
    """The collate function of a streaming dataset. It goes by the values, where `CollateColumns` has a schema."""

    tags: tuple[str, ...] = ()  # Lists of classes.

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> Any:
        images = tuple(name for name, value in rows[0].items() if hasattr(value, "getbands"))
        keep = [name for name in rows[0] if name not in images and not _holds_numbers([row[name] for row in rows])]
        pad = PadCollate(pad_value=dict.fromkeys(self.tags, IGNORED_LABEL) or 0, stack=images, keep=keep)
        return CollateColumns(pad, images)(rows)


def _holds_numbers(values: Any) -> bool:
    if isinstance(values, list | tuple):
        first = next((value for value in values if not isinstance(value, list | tuple) or value), 0)
        return _holds_numbers(first)
    is_text = isinstance(values, np.ndarray | np.generic) and values.dtype.kind not in "biuf"
    return isinstance(values, int | float | np.ndarray | np.generic | torch.Tensor) and not is_text


def _classes(features: Mapping[str, Any], columns: Mapping[str, Any]) -> tuple[Any, list[str] | None]:
    """The class of each row, and the names of the classes, where it is plain which column holds them."""
    import pyarrow as pa

    named = [name for name, feature in features.items() if _class_names(feature) is not None]
    usual = [name for name in HUGGING_FACE_LABEL_COLUMNS if name in features]
    if not usual and len(named) != 1:
        return None, None
    name = (usual or named)[0]
    column = columns[name]
    one_a_row = pa.types.is_integer(column.type) or pa.types.is_boolean(column.type)
    return column.to_numpy() if one_a_row and not column.null_count else None, _class_names(features[name])


def _class_names(feature: Any) -> list[str] | None:
    """Those of a `ClassLabel`, or of a list of them."""
    return getattr(getattr(feature, "feature", feature), "names", None)


def _is_list(kind: Any) -> bool:
    import pyarrow as pa

    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _list_sizes(column: Any) -> Any:
    import pyarrow.compute as pc

    return pc.list_value_length(column).fill_null(0).to_numpy() if _is_list(column.type) else None


def _is_numeric(kind: Any) -> bool:
    import pyarrow as pa

    kind = getattr(kind, "storage_type", kind)
    if _is_list(kind):
        return _is_numeric(kind.value_type)
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def _collate(features: Mapping[str, Any], columns: Mapping[str, Any], sizes: Mapping[str, Any]) -> "CollateColumns":
    images = [name for name, feature in features.items() if type(feature).__name__ == "Image" and feature.decode]
    keep = [name for name, column in columns.items() if not _is_numeric(column.type) and name not in images]
    stack = list(images)
    # Beside token ids no other field gets a mask, so there padding a field of one shape is stacking it.
    if not any(map(is_token_ids, sizes)):
        stack += [name for name, size in sizes.items() if name not in keep and not np.diff(size).any()]
        stack += [name for name, feature in features.items() if None not in getattr(feature, "shape", [None])]
    # 0 is a real class.
    tags = {name: IGNORED_LABEL for name in sizes if _class_names(features[name]) is not None}
    return CollateColumns(PadCollate(pad_value=tags or 0, stack=stack, keep=keep), tuple(images))


@dataclass(frozen=True)
class CollateColumns:
    """A collate function that gives the same batch whether rows hold Python values, NumPy arrays or tensors."""

    pad: PadCollate
    images: tuple[str, ...]

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> Any:
        if self.images:
            rows = [{**row, **{name: _pixels(row[name]) for name in self.images}} for row in rows]
        batch = self.pad(rows)
        for name in self.pad.keep:
            batch[name] = [_plain(value) for value in batch[name]]
        return batch


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        value = value.tolist()
    return [_plain(item) for item in value] if isinstance(value, list) else value


def _pixels(image: Any) -> Any:
    """Channels first, as the torch format has them."""
    return image if isinstance(image, torch.Tensor) else np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def collate_transformed(rows: Sequence[Mapping[str, Any]]) -> Any:
    return PadCollate()(rows) if any(map(is_token_ids, rows[0])) else default_collate(list(rows))
