"""The images in a shard's rows: which column holds them, and what is served beside them."""

from collections.abc import Callable, Sequence
from typing import Any

from batchwire.errors import SettingsError
from batchwire_server.collate.conventions import LABEL_COLUMNS
from batchwire_server.collate.image_rows import stack_images
from batchwire_server.sources.files import Note
from batchwire_server.sources.images.dataset import check_one_size
from batchwire_server.sources.images.reading import opened
from batchwire_server.sources.shards.options import ShardOptions
from batchwire_server.sources.shards.webdataset import IMAGE, TarTable
from batchwire_server.sources.tables.table import Table, listed, loose

_LABELS = ("cls", *LABEL_COLUMNS)
_CAPTIONS = ("txt", "text", "caption")
_CELLS_TRIED = 8


def wants_images(options: ShardOptions) -> bool:
    cuts = options.crop, options.center_crop, options.random_resized_crop, options.keep_shape
    return any([options.resize, *cuts, options.flip])


def names_inputs(options: ShardOptions) -> bool:
    return bool(options.text or options.tokens or options.features or options.tuning_columns)


def image_column(table: Table, sample: list[list[Any]], options: ShardOptions) -> str | None:
    """The column of images, if they are to be served."""
    is_tar = isinstance(table, TarTable)
    flag = "Fine-tuning" if options.tuning_columns else options.own_labels_flag
    if not wants_images(options) and (flag or (names_inputs(options) and not is_tar)):
        return None
    if flag:
        raise SettingsError(f"{flag} serves tokens alone, so it takes no option for images.")
    if is_tar:
        found = [name for name in table.columns if name == IMAGE]
    else:
        found = [name for name, cells in zip(table.columns, sample, strict=True) if _holds_images(cells)]
    if len(found := [name for name in found if _bare(name) == IMAGE] or found) > 1:
        raise SettingsError(f"{table.path} has images in {listed(found)}. Choose among them with shards(files, read).")
    if not found and wants_images(options):
        raise SettingsError(
            f"The options for images need a column of image bytes, and {table.path} has none among "
            f"{listed(table.columns)}. Images that are given only by their paths are not read."
        )
    return next(iter(found), None)


def with_companions(options: ShardOptions, table: Table, image: str, note: Note) -> ShardOptions:
    """The options with what goes with an image by default: its label, or else its caption."""
    label = options.label or _first_named(table, _LABELS)
    text = options.text
    if not names_inputs(options) and (options.tokenizer or options.max_length or not any(label)):
        text = [name for name in _first_named(table, _CAPTIONS) if name not in label]
    served = [
        f"images from {image!r}",
        *(f"text {name!r}" for name in text),
        *(f"label {name!r}" for name in label if name),
    ]
    note(f"Serving {' and '.join(served)}, of the columns {listed(table.columns, 10)}.")
    # A few images are too few to tell class ids from measurements, and .cls says which it is.
    kind = options.label_kind or ("class" if label == ["cls"] else None)
    return options.model_copy(update={"label": label or [""], "text": text, "label_kind": kind})


def _first_named(table: Table, names: Sequence[str]) -> list[str]:
    candidates = (each for name in names for each in (name, f"json.{name}"))
    return next(([column] for each in candidates for column in table.columns if loose(column) == each), [])


def _bare(name: str) -> str:
    """Hugging Face saves an image as a struct of `bytes` and `path`."""
    return loose(name).removesuffix(".bytes")


def _holds_images(cells: list[Any]) -> bool:
    for cell in [cell for cell in cells if isinstance(cell, bytes)][:_CELLS_TRIED]:
        try:
            with opened("", cell):
                return True
        except SettingsError:
            continue
    return False


class ImageCollate:
    """Stacks images, and leaves their companions to `collate`."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, batch: Sequence[dict[str, Any]]) -> dict[str, Any]:
        check_one_size(images := [sample["pixel_values"] for sample in batch])
        others = [{key: value for key, value in sample.items() if key != "pixel_values"} for sample in batch]
        return {"pixel_values": stack_images(images), **(self._collate(others) if others[0] else {})}
