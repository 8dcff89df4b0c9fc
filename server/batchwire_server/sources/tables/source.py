"""A pipeline for a data file, a glob or a folder, from its options alone."""

import hashlib
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from batchwire.errors import SettingsError
from batchwire_server.collate.padding import PadCollate
from batchwire_server.collate.pairs import PairCollate
from batchwire_server.collate.tokenize import Encoder
from batchwire_server.collate.tokenizer_files import load_encoder
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.sources.class_names import NotAList, class_names_in
from batchwire_server.sources.feature_orders import FeatureColumns
from batchwire_server.sources.registry import Opened
from batchwire_server.sources.storage.fetched import Fetched, listing_stamp
from batchwire_server.sources.storage.urls import shown
from batchwire_server.sources.tables.cache import CachedTable, CacheWriter, Facts, Origin, cached_table, on_disk
from batchwire_server.sources.tables.conversion import Conversion
from batchwire_server.sources.tables.dataset import CachedDataset
from batchwire_server.sources.tables.discovery import find_files
from batchwire_server.sources.tables.fields import LENGTHS, PARENTS
from batchwire_server.sources.tables.formats.partitions import partition_values
from batchwire_server.sources.tables.labels import class_name
from batchwire_server.sources.tables.options import TableOptions
from batchwire_server.sources.tables.roles import check_options
from batchwire_server.sources.tables.table import BadRow, loose
from batchwire_server.sources.tables.tuning.task import tuning_recipe
from batchwire_server.transforms.pack import packed

# Raise this whenever the same file and options would be converted differently, to retire old cache entries.
_CONVERSION_VERSION = 5

_log = logging.getLogger("batchwire")


def claims(config: TableOptions) -> bool:
    """Whatever no other kind has taken, so that the error for a missing file comes from here."""
    return True


def load(options: TableOptions, cache_dir: Path) -> Opened:
    """Converts the source if the cache lacks it. Leaves no thread or open reader behind, so a fork may follow."""
    check_options(options)
    encoder = load_encoder(options.tokenizer, options.max_length, options.end_token)
    table = converted(options, encoder, cache_dir)
    pipeline = pipeline_of(table, options, encoder)
    if options.pack is None:
        features = feature_columns(table.facts.features, table.facts.ids, options, encoder, cache_dir)
        return Opened(pipeline, features=features)
    separator = None if options.tuning_columns else encoder.separator  # An example has its own ending.
    return Opened(pipeline, partial(packed, row_length=options.pack, pad_value=encoder.pad_id, separator=separator))


def pipeline_of(table: CachedTable, options: TableOptions, encoder: Encoder) -> Pipeline:
    facts, columns = table.facts, dict(table.columns)
    for note in facts.notes:
        _log.info("%s: %s", Path(shown(options.source)).name, note)
    for warning in facts.warnings:
        _log.warning("%s: %s", Path(shown(options.source)).name, warning)

    lengths, parents = columns.pop(LENGTHS, None), columns.pop(PARENTS, None)
    kind, names = facts.label_kind, facts.label_names
    multi_hot = len(names or ()) if kind == "multi" and columns["labels"].offsets is not None else None
    fixed = [name for name, column in columns.items() if column.values.ndim > 1 or (name, kind) == ("labels", "multi")]
    content = hashlib.sha256(f"{facts.digest} {kind} {encoder.pad_id}".encode()).hexdigest()[:32]
    return Pipeline(
        CachedDataset(table.rows, columns, multi_hot, parents),
        collate_fn=PairCollate(encoder.pad_id) if options.chosen else PadCollate(pad_value=encoder.pad_id, stack=fixed),
        lengths=None if lengths is None else lengths.values,
        labels=columns["labels"].values if kind == "class" else None,
        label_names=names,
        on_error=options.on_error,
        fingerprint=options.fingerprint or content,
        decode=encoder.decode if facts.has_text or options.tokenizer else None,
    )


def shared_labels(
    options: TableOptions, encoder: Encoder, cache_dir: Path, conversion: type[Conversion] = Conversion
) -> tuple[TableOptions, list[str] | None]:
    """The class names that `labels_from` gives, and the options with the kind of label that goes with them."""
    if not isinstance(found := _training(options, encoder, cache_dir, conversion), Facts):
        return options, found
    if found.label_names is None and not found.features:
        origin = shown(options.labels_from or "")
        raise SettingsError(f"--labels-from needs classes, and {origin} has none in its label column.")
    return options.model_copy(update={"label_kind": found.label_kind}), found.label_names


def feature_columns(
    features: Sequence[str], ids: Sequence[str], options: TableOptions, encoder: Encoder, cache_dir: Path
) -> FeatureColumns | None:
    """`None` where there is no order to choose, or the options have chosen it."""
    names = _by_key(features)
    if not 0 < len(names) == len(features) or names.keys() == set(map(loose, options.features)):
        return None
    found = _training(options, encoder, cache_dir, Conversion)
    training = None
    if isinstance(found, Facts):
        training = FeatureColumns(options.labels_from or "", _by_key(found.features), _by_key(found.ids))
    return FeatureColumns(options.source, names, _by_key(ids), training)


def _by_key(names: Sequence[str]) -> dict[str, str]:
    return {loose(name): name for name in names}


def _training(
    options: TableOptions, encoder: Encoder, cache_dir: Path, conversion: type[Conversion]
) -> list[str] | Facts | None:
    """What `labels_from` holds: a list of names, or a table."""
    if options.labels_from is None:
        return None
    try:
        return class_names_in(options.labels_from, class_name, cache_dir)
    except BadRow as fault:
        raise SettingsError(f"{shown(options.labels_from)}: {fault}") from None
    except NotAList:
        # With the same options as the training set, this is the same cache entry, and so costs nothing.
        training = options.model_copy(update={"source": options.labels_from, "labels_from": None})
        return converted(training, encoder, cache_dir, conversion).facts


def converted(
    options: TableOptions,
    encoder: Encoder,
    cache_dir: Path,
    conversion: type[Conversion] = Conversion,
    known_labels: list[str] | None = None,
) -> CachedTable:
    """`known_labels` are the classes of `labels_from`, where it is neither a list nor a table."""
    if known_labels is None:
        options, known_labels = shared_labels(options, encoder, cache_dir, conversion)
    source, files = options.source, find_files(options.source, options.format, _log.info)
    options = options.model_copy(update={"source": shown(source)})

    def convert(paths: list[Path], writer: CacheWriter) -> Facts:
        megabytes = sum(file.size for file in files) / 1e6
        _log.info("Converting %s (%s MB) into the cache.", options.source, f"{megabytes:,.1f}")
        named = {file.name: path for file, path in zip(files, paths, strict=True)}
        return conversion(named, options, encoder, known_labels).run(writer)

    def fetch_and_convert(writer: CacheWriter) -> Facts:
        # If the conversion fails, the copies stay for the next start, which may have other options.
        copies = Fetched(source, files, cache_dir)
        with copies.naming_urls():
            facts = convert([copies.folder / file.name for file in files], writer)
        copies.discard()
        notes, warnings = (list(map(copies.with_urls, lines)) for lines in (facts.notes, facts.warnings))
        return facts._replace(notes=notes, warnings=warnings)

    apart = {"source", "tokenizer", "labels_from", "fingerprint", "pack", "holdout"}
    reading = options.model_dump(mode="json", exclude=apart)
    recipe = [_CONVERSION_VERSION, reading, options.pack is not None, encoder.identity, known_labels]
    recipe += tuning_recipe(options)
    recipe.append(partition_values(file.name for file in files))  # They depend on the folder that the source names.
    if files[0].is_local:
        paths = [Path(file.url) for file in files]
        return cached_table(cache_dir, on_disk(paths), recipe, partial(convert, paths))
    stamp = listing_stamp(files)
    return cached_table(cache_dir, Origin(files[0].url, source, lambda: stamp), recipe, fetch_and_convert)
