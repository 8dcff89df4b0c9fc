"""The pipeline of an image folder."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from batchwire.errors import SettingsError
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.sampling.keys import digest
from batchwire_server.sources.class_names import NotAList, class_names_in
from batchwire_server.sources.images.dataset import ImageFolder, collate_images
from batchwire_server.sources.images.decoder import with_cut
from batchwire_server.sources.images.listing import composed, list_images, mostly_images
from batchwire_server.sources.images.options import FolderOptions, ImageOptions, later_options
from batchwire_server.sources.images.remote import holds_images, list_remote_images
from batchwire_server.sources.storage.fetched import Fetched
from batchwire_server.sources.storage.urls import local_path, shown

# Reading every image would take as long as an epoch, so the fingerprint holds all names and sizes, and these bytes.
_FILES_READ = 16
_BYTES_READ = 1 << 16


def claims(config: FolderOptions) -> bool:
    return recognizes(config.source)


def recognizes(source: str) -> bool:
    """Whether it is a folder of images, and not one of table shards."""
    if (local := local_path(source)) is None:
        return holds_images(source)
    return bool(local) and (path := Path(local).expanduser()).is_dir() and mostly_images(path)


def load(options: FolderOptions, cache_dir: Path) -> Pipeline:
    """Serves the class folders in `options.source`. Those behind a URL are fetched into `cache_dir` first."""
    options = with_cut(options)
    names = shared_names(options.labels_from, cache_dir) if options.labels_from else None
    if (local := local_path(options.source)) is not None:
        dataset = ImageFolder(list_images(Path(local).expanduser()), options, names)
        dataset.check_sizes()
    else:
        copies = Fetched(options.source, list_remote_images(options.source)[0], cache_dir)
        with copies.naming_urls():
            dataset = ImageFolder(replace(list_images(copies.folder), keeper=copies), options, names)
            dataset.check_sizes()
    if options.cache_samples:
        dataset.cache_in(cache_dir, shown(options.source) if local is None else str(dataset.listing.root))
    return Pipeline(
        dataset,
        collate_fn=collate_images,
        labels=dataset.labels,
        label_names=dataset.label_names,
        on_error=options.on_error,
        fingerprint=options.fingerprint or _fingerprint(dataset, options),
    )


def shared_names(source: str, cache_dir: Path) -> list[str]:
    if (local := local_path(source)) is None:
        if holds_images(source):
            return list_remote_images(source)[1]
    elif (path := Path(local).expanduser()).is_dir():
        return list_images(path).class_names
    try:
        return class_names_in(source, composed, cache_dir)
    except NotAList as error:
        advice = "Give labels_from the training folder, a .json list of class names, or a .txt file with one a line."
        raise SettingsError(f"{error} {advice}") from None


def _fingerprint(dataset: ImageFolder, options: ImageOptions) -> str:
    """Holds no absolute path and no time, so that a moved or copied folder still matches its checkpoints."""
    listing = dataset.listing
    settings = [dataset.label_names, options.resize, options.crop, options.center_crop, options.flip]
    parts = [
        json.dumps([*settings, *later_options(options)]).encode(),
        listing.paths,
        listing.file_sizes.astype("<i8").tobytes(),
    ]
    for index in dataset.spread(_FILES_READ):
        with suppress(OSError), open(listing.path(index), "rb") as file:
            parts.append(file.read(_BYTES_READ))
    return digest(b"images", *parts)
