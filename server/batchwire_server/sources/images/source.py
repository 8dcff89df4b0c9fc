"""The pipeline of images: in class folders, with a table, or with no labels."""

import logging
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from batchwire.errors import SettingsError
from batchwire_server.collate.padding import PadCollate
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.sources.class_names import NotAList, class_names_in
from batchwire_server.sources.files import named_format
from batchwire_server.sources.images.dataset import ImageCollate, ImageFiles, ImageFolder, collate_images
from batchwire_server.sources.images.decoder import with_cut
from batchwire_server.sources.images.labelled import source as labelled
from batchwire_server.sources.images.labelled.discovery import asks_for_a_table, find_table
from batchwire_server.sources.images.listing import (
    Listing,
    are_splits,
    composed,
    list_all,
    list_images,
    mostly_images,
    top_of,
)
from batchwire_server.sources.images.options import FolderOptions, ImageColumnOptions, ImageSourceOptions, wants_images
from batchwire_server.sources.images.remote import fetch_folder, holds_images, remote_classes
from batchwire_server.sources.registry import as_flags
from batchwire_server.sources.storage.urls import local_path, shown
from batchwire_server.sources.tables.labels import class_name

logger = logging.getLogger(__name__)

_MOST_NUMBERED = 1500  # Past this and the count of folders, a name is a year or a code rather than a class id.


def claims(config: ImageSourceOptions) -> bool:
    """A table of images that comes with none of their options is found out as it is converted."""
    return bool(config.images or config.image_column) or wants_images(config) or recognizes(config.source)


def recognizes(source: str) -> bool:
    """Whether it is a folder of images, and not one of table shards."""
    if (local := local_path(source)) is None:
        return holds_images(source)
    return bool(local) and (path := Path(local).expanduser()).is_dir() and mostly_images(path)


def load(options: ImageSourceOptions, cache_dir: Path) -> Pipeline:
    """Images behind a URL are fetched into `cache_dir` first."""
    options = with_cut(options)
    if not recognizes(options.source):
        return _with_table(options, cache_dir)
    if options.images:
        raise SettingsError(
            f"{shown(options.source)} holds images itself. Leave out --images, or serve a table's file."
        )
    local, copies = local_path(options.source), None
    if local is None:
        copies = fetch_folder(options.source, cache_dir, whole=bool(options.label) or asks_for_a_table(options))
    root = (copies.folder if copies else Path(local or "").expanduser()).absolute()
    with copies.naming_urls() if copies else nullcontext():
        if found := find_table(root, options, is_one_class=_is_one_class(root, options, cache_dir)):
            table = options.model_copy(update={"source": str(found[0])})
            return _with_table(table, cache_dir, replace(found[1], keeper=copies))
        _refuse_table_options(options)
        if options.label:
            dataset = _unlabelled(replace(list_all(root), keeper=copies), options)
        else:
            dataset = _class_folders(root, options, cache_dir, copies)
        dataset.check()
    if options.cache_samples:
        dataset.cache_in(cache_dir, shown(options.source) if local is None else str(root))
    labels, names = (dataset.labels, dataset.label_names) if isinstance(dataset, ImageFolder) else (None, None)
    return Pipeline(
        dataset,
        collate_fn=ImageCollate(PadCollate()) if labels is None else collate_images,
        labels=labels,
        label_names=names,
        on_error=options.on_error,
        fingerprint=options.fingerprint or dataset.fingerprint(names),
    )


def shared_names(source: str, cache_dir: Path, served: ImageColumnOptions | None = None) -> list[str]:
    """The classes of a folder of images, of a table of them, or in a list. `served` may name a table's columns."""
    if (local := local_path(source)) is None:
        if holds_images(source):
            return remote_classes(source)
    elif (path := Path(local).expanduser()).is_dir() and mostly_images(path):
        found = find_table(path, ImageColumnOptions.model_construct())
        return labelled.class_names(str(found[0]), cache_dir, served) if found else list_images(path).class_names
    if named_format(Path(shown(source))) in ("csv", "tsv", "jsonl", "parquet", "arrow"):
        return labelled.class_names(source, cache_dir, served)
    try:
        return class_names_in(source, composed, cache_dir)
    except NotAList as error:
        advice = "Give labels_from the training folder, a .json list of class names, or a .txt file with one a line."
        raise SettingsError(f"{error} {advice}") from None


def _is_one_class(root: Path, options: ImageSourceOptions, cache_dir: Path) -> bool:
    """Whether `labels_from` names the only subfolder, and a table lies beside that."""
    if not options.labels_from or asks_for_a_table(options):
        return False
    folders, tables = top_of(root)
    if len(folders) != 1 or not tables:
        return False
    try:
        return composed(folders[0]) in shared_names(options.labels_from, cache_dir)
    except SettingsError:  # A training table may need the options that it is read with later.
        return False


def _with_table(options: ImageSourceOptions, cache_dir: Path, listing: Listing | None = None) -> Pipeline:
    """A training table is read with the same options, since its columns may have to be named too."""
    names, training = None, options.labels_from
    if training and recognizes(training):
        local = local_path(training)
        if local is not None and (found := find_table(Path(local).expanduser(), options)):
            options = options.model_copy(update={"labels_from": str(found[0])})
        else:
            names = list(map(class_name, shared_names(training, cache_dir)))
    return labelled.load(options, cache_dir, names, listing)


def _refuse_table_options(options: ImageSourceOptions) -> None:
    unused = options.model_dump(exclude_defaults=True, exclude=set(FolderOptions.model_fields))
    if options.label == [""]:
        del unused["label"]
        unused |= {"labels_from": None} if options.labels_from else {}
    if unused:
        raise SettingsError(
            f"{shown(options.source)} is read as an image folder, which has no use for {as_flags(unused)}. For labels "
            "or captions from a table, serve the table's file, and give this folder as --images."
        )


def _unlabelled(listing: Listing, options: ImageSourceOptions) -> ImageFiles:
    source = shown(options.source)
    if listing.ignored:
        logger.warning("%s: ignored %d entries that are not images.", source, listing.ignored)
    folders = sorted({listing.name(index).partition("/")[0] for index in range(len(listing))})
    if len(folders) > 1 and are_splits(folders):
        logger.warning("%s serves several splits as one: %s.", source, ", ".join(folders))
    return ImageFiles(listing, options)


def _class_folders(root: Path, options: ImageSourceOptions, cache_dir: Path, keeper: object) -> ImageFolder:
    names = shared_names(options.labels_from, cache_dir) if options.labels_from else None
    dataset = ImageFolder(replace(list_images(root, names or ()), keeper=keeper), options, names)
    if names is None:
        _warn_of_ids(shown(options.source), dataset.label_names)
    return dataset


def _warn_of_ids(source: str, names: list[str]) -> None:
    """The ids stay those of torchvision, on which checkpoints and trained models rest."""
    if len(names) == 1:
        logger.warning("%s has the one class %r, so every label is 0. --label '' serves none.", source, names[0])
    if len(names) == 1 or not all(name.isascii() and name.isdigit() and len(name) < 10 for name in names):
        return
    numbers = list(map(int, names))
    moved = [label for label, number in enumerate(numbers) if number != label]
    if moved and max(numbers) < max(_MOST_NUMBERED, 2 * len(names)):
        width = max(len(name) for name in names) if any(name != str(int(name)) for name in names) else 0
        logger.warning(
            "%s: ids follow the folders' names in sorted order, so folder %s has the id %d. To make each folder's "
            "number its id, run `seq %s0 %d > classes.txt`, and set --labels-from classes.txt.",
            *(source, names[moved[0]], moved[0], f"-f %0{width}g " * bool(width), max(numbers)),
        )
