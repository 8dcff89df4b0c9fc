"""The pipeline of a table of images."""

import os
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from batchwire.errors import SettingsError
from batchwire_server.collate.tokenizer_files import load_encoder
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.sampling.keys import digest
from batchwire_server.sources.images.dataset import ImageCollate, ImageFiles, Images, collate_images
from batchwire_server.sources.images.labelled.conversion import FILE_NAMES, IMAGE_BYTES, ImageConversion
from batchwire_server.sources.images.labelled.dataset import LabelledImages, StoredImages
from batchwire_server.sources.images.labelled.matching import match
from batchwire_server.sources.images.listing import Listing, list_all
from batchwire_server.sources.images.options import ImageColumnOptions, ImageSourceOptions
from batchwire_server.sources.images.remote import fetch_all
from batchwire_server.sources.storage.listing import list_files
from batchwire_server.sources.storage.urls import local_path, shown
from batchwire_server.sources.tables.roles import check_options
from batchwire_server.sources.tables.source import converted, pipeline_of
from batchwire_server.sources.tables.table import NoSuchColumn


def load(options: ImageSourceOptions, cache_dir: Path, names: list[str] | None, listing: Listing | None) -> Pipeline:
    """`names` are the classes, and `listing` the images, where those are known already."""
    if flag := "Fine-tuning" if options.tuning_columns else options.own_labels_flag:
        raise SettingsError(f"{flag} serves tokens alone, so it takes no images, and no option for them.")
    check_options(reading := _for_the_table(options))
    source, encoder = shown(options.source), load_encoder(options.tokenizer, options.max_length, options.end_token)
    table = converted(reading, encoder, cache_dir, ImageConversion, names)
    columns = dict(table.columns)
    stored, file_names = columns.pop(IMAGE_BYTES, None), columns.pop(FILE_NAMES, None)
    fields = pipeline_of(replace(table, columns=columns), reading, encoder)
    rows, file_numbers = np.arange(table.rows), None
    images: Images
    if stored is not None:
        if options.images or options.cache_samples:
            flag = "--images" if options.images else "--cache-samples"
            raise SettingsError(f"{source} holds its images itself, and {flag} is for image files. Leave it out.")
        images = StoredImages(stored, source, options)
    else:
        assert file_names is not None and file_names.offsets is not None
        folder = options.images or _folder_of(options.source)
        listing = listing or _listing(folder, cache_dir)
        text = file_names.values.tobytes()
        named = [text[start:stop].decode() for start, stop in pairwise(file_names.offsets.tolist())]
        found = match(source, named, listing, shown(folder), skips=options.on_error == "skip")
        rows = np.flatnonzero(found >= 0)
        images = ImageFiles(listing.select(file_numbers := found[rows]), options)
        if options.cache_samples:
            images.cache_in(cache_dir, source if local_path(options.source) is None else str(Path(source).absolute()))
    images.check()
    dataset = LabelledImages(images, fields.dataset, rows, fields.label_names)
    dataset.file_numbers = file_numbers
    is_like_a_folder = fields.labels is not None and list(columns) == ["labels"]
    return Pipeline(
        dataset,
        collate_fn=collate_images if is_like_a_folder else ImageCollate(fields.collate_fn),
        lengths=None if fields.lengths is None else fields.lengths[rows],
        labels=None if fields.labels is None else fields.labels[rows],
        label_names=fields.label_names,
        on_error=options.on_error,
        fingerprint=options.fingerprint or digest(str(fields.fingerprint).encode(), images.fingerprint(None).encode()),
        decode=fields.decode,
    )


def class_names(table: str, cache_dir: Path, served: ImageColumnOptions | None) -> list[str]:
    """Those of a table of images, in the order of their ids. It is read by the columns that `served` names."""
    label = served.model_dump(include={"label", "label_kind"}) if served and any(served.label) else {}
    image = {"image_column": served.image_column} if served and served.image_column else {}
    # The table may have other names for them, as it has beside a tar's `json.label`.
    for named in [*filter(None, [label | image, label, image]), {}]:
        options = ImageColumnOptions.model_construct(source=table, **named)
        try:
            found = converted(options, load_encoder(None, None), cache_dir, ImageConversion)
            break
        except NoSuchColumn:
            if not named:
                raise
    if found.facts.label_names is None:
        raise SettingsError(f"--labels-from needs classes, and {shown(table)} has none in its label column.")
    return found.facts.label_names


def _for_the_table(options: ImageSourceOptions) -> ImageColumnOptions:
    """Without those for pixels, so that another crop needs no new conversion."""
    return ImageColumnOptions(**options.model_dump(exclude_unset=True, include=set(ImageColumnOptions.model_fields)))


def _folder_of(source: str) -> str:
    """The one that holds the table, or in which its glob begins."""
    first = list_files(source, note=lambda _: None)[0]
    folder = first.url.partition("::")[0].removesuffix(first.name)
    if first.is_local:
        return os.path.normpath(folder)
    return "/".join(source.split("/")[: folder.count("/")])  # With the password, if any.


def _listing(folder: str, cache_dir: Path) -> Listing:
    if (local := local_path(folder)) is not None:
        return list_all(Path(local).expanduser())
    copies = fetch_all(folder, cache_dir)
    return replace(list_all(copies.folder), keeper=copies)
