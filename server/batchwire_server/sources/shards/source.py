"""A pipeline for files that are streamed, from its options alone."""

import json
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from batchwire.errors import SettingsError
from batchwire_server.collate.padding import PadCollate
from batchwire_server.collate.pairs import PairCollate
from batchwire_server.collate.tokenize import Encoder
from batchwire_server.collate.tokenizer_files import load_encoder
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.sampling.keys import digest
from batchwire_server.sources.files import level_of, named_format
from batchwire_server.sources.images import source as image_folders
from batchwire_server.sources.images.dataset import ImageCollate, collate_images
from batchwire_server.sources.images.decoder import ImageDecoder, with_cut
from batchwire_server.sources.images.labelled.columns import HoldsImages
from batchwire_server.sources.images.options import later_options, wants_images
from batchwire_server.sources.registry import Opened
from batchwire_server.sources.shards.dataset import ImageShards, TableShards
from batchwire_server.sources.shards.formats import TAR_ENDING
from batchwire_server.sources.shards.numbering import numbered
from batchwire_server.sources.shards.options import ShardOptions
from batchwire_server.sources.shards.rows import RowCodec
from batchwire_server.sources.shards.survey import Survey, survey
from batchwire_server.sources.storage.listing import list_files
from batchwire_server.sources.storage.stored import StoredFile
from batchwire_server.sources.storage.urls import shown
from batchwire_server.sources.tables.discovery import table_shards
from batchwire_server.sources.tables.labels import class_name
from batchwire_server.sources.tables.options import TableOptions
from batchwire_server.sources.tables.roles import check_options
from batchwire_server.sources.tables.source import feature_columns, shared_labels
from batchwire_server.sources.tables.tuning.task import tuning_recipe
from batchwire_server.transforms.pack import packed

_IMAGE_WINDOW_MB = 128.0  # About a thousand photos, as WebDataset shuffles.
_GLANCE = 100  # Entries looked at to tell a folder of tar shards.
# Named one by one, so that a later option leaves the fingerprints of checkpoints as they are.
_RECIPE_OPTIONS = (
    *("max_length", "format", "encoding", "separator", "header", "skip_lines", "quotes", "decimal"),
    *("resize", "crop", "center_crop", "flip"),
)
_LATER_OPTIONS = ("records", "escapes", "categories", "missing")  # Each counts only where it is set.

_log = logging.getLogger("batchwire")


def claims(config: ShardOptions) -> bool:
    return bool(config.stream) or recognizes(config.source)


def recognizes(source: str) -> bool:
    """Tar shards, which are always streamed."""
    if source and (path := Path(source).expanduser()).is_dir():
        names = [entry.name for entry in islice(path.iterdir(), _GLANCE)] if os.access(path, os.R_OK) else []
        return bool(_tar_shards(names, preferred=False)) and not image_folders.recognizes(source)
    return any(TAR_ENDING.search(text) for text in (source, source.partition("?")[0]))


def load(options: ShardOptions, cache_dir: Path) -> Opened:
    """Reads the listing and the top of one shard. Leaves no thread or open reader behind, so a fork may follow."""
    if options.stream is False:
        raise SettingsError(
            f"{shown(options.source)} holds tar shards, which can only be streamed. Leave out --no-stream."
        )
    if image_folders.recognizes(options.source):
        raise SettingsError(f"{shown(options.source)} is an image folder, which is read in place. Leave out --stream.")
    check_options(options)
    options = with_cut(options)
    encoder = load_encoder(options.tokenizer, options.max_length, options.end_token)
    files = _files(options)
    options = options.model_copy(update={"source": shown(options.source)})
    options, known_labels = _known_labels(options, files, encoder, cache_dir)

    noted: set[str] = set()

    def note(message: str) -> None:
        if message not in noted:  # The top of the first shard is read more than once.
            noted.add(message)
            _log.log(level_of(message), "%s: %s", Path(options.source).name, message)

    found = survey(files, options, known_labels, note)
    roles, names = found.roles, found.label_names
    if roles.has_text and options.tokenizer is None:
        note("No --tokenizer was given, so the token ids are UTF-8 bytes, from 0 to 255.")
    codec = RowCodec(roles, encoder, options.max_length, found.example, len(names or ()))
    collate: Callable[[Any], Any] = PadCollate(pad_value=encoder.pad_id, stack=codec.fixed)
    if options.chosen:
        collate = PairCollate(encoder.pad_id)
    if found.image is None:
        dataset = TableShards(files, found, codec)
    else:
        (decoder := ImageDecoder(options)).check(found.first_images)
        dataset = ImageShards(files, found, codec, decoder)
        collate = collate_images if dataset.is_like_a_folder else ImageCollate(collate)
    if megabytes := options.shuffle_mb or (found.image and _IMAGE_WINDOW_MB):
        dataset.window_bytes = max(1, int(megabytes * 2**20))
    dataset.recipe = _recipe(options, found, encoder)
    pipeline = Pipeline(
        dataset,
        collate_fn=collate,
        lengths=codec.length if codec.sequences else None,
        label_names=names,
        on_error=options.on_error,
        fingerprint=options.fingerprint,
        decode=encoder.decode if roles.has_text or options.tokenizer else None,
    )
    if options.pack is None:
        has_order = found.image is None and not TAR_ENDING.search(files[0].name)  # Else `labels_from` is no table.
        features = roles.features if has_order else ()
        return Opened(pipeline, features=feature_columns(features, roles.ids, _as_table(options), encoder, cache_dir))
    separator = None if roles.tuning else encoder.separator  # An example has its own ending.
    return Opened(packed(pipeline, options.pack, pad_value=encoder.pad_id, separator=separator))


def _files(options: ShardOptions) -> list[StoredFile]:
    def choose(folder: str, names: list[str]) -> list[str]:
        preferred = wants_images(options) or all(named_format(Path(name)) in (None, "json") for name in names)
        tars = _tar_shards(names, preferred=preferred) if options.format is None else []
        return tars or table_shards(folder, names, options.format)

    return list_files(numbered(options.source), choose)


def _tar_shards(names: list[str], *, preferred: bool) -> list[str]:
    """A folder's tar files, unless the rest of it is a table, which may have been unpacked from them."""
    formats = {named_format(Path(name)) for name in names} - {None}
    return [name for name in names if TAR_ENDING.search(name)] if preferred or len(formats) != 1 else []


def _known_labels(
    options: ShardOptions, files: list[StoredFile], encoder: Encoder, cache_dir: Path
) -> tuple[ShardOptions, list[str] | None]:
    if options.labels_from is None:
        return options, None
    has_images = options.asks_for_images or TAR_ENDING.search(files[0].name)
    if not has_images and not image_folders.recognizes(options.labels_from):
        with suppress(HoldsImages):
            as_table, names = shared_labels(_as_table(options), encoder, cache_dir)
            return options.model_copy(update={"label_kind": as_table.label_kind}), names
    return options, list(map(class_name, image_folders.shared_names(options.labels_from, cache_dir, options)))


def _as_table(options: ShardOptions) -> TableOptions:
    return TableOptions(**options.model_dump(exclude_unset=True, include=set(TableOptions.model_fields)))


def _recipe(options: ShardOptions, found: Survey, encoder: Encoder) -> str:
    roles = found.roles
    columns = [roles.text, roles.combine, roles.tokens, roles.mask, roles.features, roles.label, roles.label_kind]
    settings = [getattr(options, name) for name in _RECIPE_OPTIONS] + later_options(options)
    settings += [[name, value] for name in _LATER_OPTIONS if (value := getattr(options, name)) not in (None, [])]
    facts: list[Any] = [columns, found.image, found.label_names, encoder.identity, encoder.pad_id, settings]
    if roles.tuning or roles.is_causal:
        facts += [roles.tuning and roles.tuning.recipe, tuning_recipe(options)]
    return digest(b"shards", json.dumps(facts).encode())
