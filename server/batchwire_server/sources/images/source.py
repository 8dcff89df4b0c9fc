"""The pipeline of an image folder."""

import json
import logging
import unicodedata
from contextlib import suppress
from pathlib import Path

from batchwire.errors import SettingsError
from batchwire_server.config.datasets import IMAGE_OPTIONS, DatasetConfig
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.sampling.keys import digest
from batchwire_server.sources.images.dataset import ImageFolder, collate_images
from batchwire_server.sources.images.listing import list_images

logger = logging.getLogger(__name__)

_OWN_OPTIONS = {*IMAGE_OPTIONS, "source", "labels_from", "on_error", "fingerprint"}
# Reading every image would take as long as an epoch, so the fingerprint holds all names and sizes, and these bytes.
_FILES_READ = 16
_BYTES_READ = 1 << 16


def image_pipeline(config: DatasetConfig, cache_dir: Path) -> Pipeline:
    """Serves the class folders in `config.source`. Images are read in place, so nothing goes in `cache_dir`."""
    if misplaced := list(config.model_dump(exclude_defaults=True, exclude=_OWN_OPTIONS)):
        raise SettingsError(f"{config.source} is an image folder, which has no use for {misplaced}. Leave them out.")
    if len(cuts := [name for name in ("crop", "center_crop", "keep_shape") if getattr(config, name)]) > 1:
        raise SettingsError(f"{' and '.join(cuts)} exclude each other. Keep one.")
    if config.resize and not cuts:
        # Whatever the shapes, so that the batch's shape never depends on which files happen to be there.
        logger.info("%s: serving the central square of each image. keep_shape serves all of it.", config.source)
        config = config.model_copy(update={"center_crop": config.resize})
    dataset = ImageFolder(
        list_images(Path(config.source).expanduser()),
        label_names=_shared_names(Path(config.labels_from).expanduser()) if config.labels_from else None,
        resize=config.resize,
        crop=config.crop or config.center_crop,
        centered=config.center_crop is not None,
        flip=config.flip,
    )
    dataset.check_sizes()
    return Pipeline(
        dataset,
        collate_fn=collate_images,
        labels=dataset.labels,
        label_names=dataset.label_names,
        on_error=config.on_error,
        fingerprint=config.fingerprint or _fingerprint(dataset, config),
    )


def _shared_names(path: Path) -> list[str]:
    if path.is_dir():
        return list_images(path).class_names
    advice = "Give labels_from the training folder, a .json list of class names, or a .txt file with one a line."
    if path.suffix.lower() not in (".json", ".txt"):
        raise SettingsError(f"{path} is neither a folder nor a list of names. {advice}")
    try:
        text = path.read_text("utf-8-sig")
        if path.suffix.lower() == ".json":
            names = json.loads(text)
        else:
            names = [line.strip() for line in text.splitlines() if line.strip()]
    except (OSError, ValueError) as error:
        raise SettingsError(f"Cannot read class names from {path}: {error}. {advice}") from error
    if not isinstance(names, list) or not all(isinstance(name, str | int) for name in names):
        raise SettingsError(f"{path} does not hold a list of names. {advice}")
    names = [unicodedata.normalize("NFC", str(name)) for name in names]
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise SettingsError(f"{path} lists the class {repeated!r} more than once. Keep one.")
    return names


def _fingerprint(dataset: ImageFolder, config: DatasetConfig) -> str:
    """Holds no absolute path and no time, so that a moved or copied folder still matches its checkpoints."""
    listing = dataset.listing
    parts = [
        json.dumps([dataset.label_names, config.resize, config.crop, config.center_crop, config.flip]).encode(),
        listing.paths,
        listing.file_sizes.astype("<i8").tobytes(),
    ]
    for index in dataset.spread(_FILES_READ):
        with suppress(OSError), open(listing.path(index), "rb") as file:
            parts.append(file.read(_BYTES_READ))
    return digest(b"images", *parts)
