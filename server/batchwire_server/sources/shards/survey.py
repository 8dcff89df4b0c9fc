"""What is settled for all shards, from the top of the first that has rows. Nothing depends on what is read later."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from batchwire.errors import SettingsError
from batchwire_server.pipeline.streams.sharded import DamagedShard
from batchwire_server.sources.files import Note
from batchwire_server.sources.images.labelled.columns import names_inputs, roles_unless_images, with_companions
from batchwire_server.sources.shards.formats import Whole, first_look
from batchwire_server.sources.shards.images import image_column
from batchwire_server.sources.shards.options import ShardOptions
from batchwire_server.sources.shards.parquet import RowGroups
from batchwire_server.sources.shards.shard_bytes import reading
from batchwire_server.sources.shards.webdataset import TarTable
from batchwire_server.sources.storage.stored import StoredFile
from batchwire_server.sources.tables.formats.partitions import partition_values, warn_of_lost_partitions, with_partition
from batchwire_server.sources.tables.labels import FixedClasses, with_saved_names
from batchwire_server.sources.tables.roles import ColumnRoles, assign_roles, named_columns
from batchwire_server.sources.tables.row_parser import ParsedRow, RowParser
from batchwire_server.sources.tables.table import BadRow, Table, listed, loose
from batchwire_server.sources.tables.values import NumberReader, SettledNumbers

_MOST_DAMAGED = 20  # Shards in a row. Past that, the options are more likely wrong than the data.
_LIST_THEM = "List them with --labels-from, in a .json list or a .txt file with one a line."

_log = logging.getLogger("batchwire")


@dataclass(frozen=True)
class Survey:
    """The findings at the top of the first shard."""

    format: Whole
    roles: ColumnRoles
    parser: RowParser  # Its classes and widths are fixed, so that copies of it agree.
    example: ParsedRow
    label_names: list[str] | None
    saved_names: list[str] | None  # As the shard has them.
    image: str | None
    first_images: list[tuple[str, bytes]]


def survey(files: Sequence[StoredFile], options: ShardOptions, known_labels: list[str] | None, note: Note) -> Survey:
    found, table, sample = _first_rows(files, options, note)
    if (image := image_column(table, sample, options)) is not None:
        options = with_companions(options, table, image, note)
        roles = assign_roles(table, sample, options, note, has_images=True)
    else:
        roles = roles_unless_images(table, sample, options, note)
    absent = dict.fromkeys(set(roles.optional) - set(table.columns), [None] * len(sample[0]))
    rows = list(zip(*(absent.get(name) or sample[table.position(name)] for name in roles.columns), strict=True)) or [()]

    parser = RowParser(roles, known_labels)
    cells = chain.from_iterable(sample[table.position(name)] for name in roles.numeric)
    parser.numbers = NumberReader(options.decimal, table.may_group_with_points, cells)
    example = _first_good(parser, rows, table)
    if options.decimal is None:
        if parser.numbers.mark == "comma":
            note(f"{table.path.name} has decimal commas.")
        parser.numbers = SettledNumbers(parser.numbers.mark or "point", False, ())

    names, saved = roles.label if roles.label_kind == "multi" else None, None
    if parser.classes is not None:
        saved = table.class_names(roles.label[0])
        names = known_labels or _names_without_a_pass(parser, roles, saved, table)
        origin = "--labels-from" if known_labels else table.path.name
        parser.classes = FixedClasses(names, signed=roles.label_kind != "multi", origin=origin)
    images = [] if image is None else sample[table.position(image)]
    first = [(f"image {at} of {table.path}", data) for at, data in enumerate(images, 1) if isinstance(data, bytes)]
    return Survey(found, roles, parser, example, names, saved, image, first)


def _first_rows(files: Sequence[StoredFile], options: ShardOptions, note: Note) -> tuple[Whole, Table, list[list[Any]]]:
    damaged: list[DamagedShard] = []
    partitions = partition_values(file.name for file in files if file.size)
    for file in (file for file in files if file.size):
        try:
            with reading(file) as data:
                found, table = first_look(data, options, note)
                telling = _telling_columns(table, options)
                if not isinstance(table, TarTable):
                    table = with_partition(table, file.name, partitions)
                if sample := table.sample(telling and [*telling, *map(table.position, table.partitions)]):
                    break
        except DamagedShard as damage:
            damaged.append(damage)
            if options.on_error == "raise" or len(damaged) == _MOST_DAMAGED:
                raise SettingsError(str(damaged[0])) from None
    else:
        raise SettingsError(str(damaged[0]) if damaged else f"{options.source} has no rows of data.")
    if not isinstance(table, TarTable):
        warn_of_lost_partitions(table, partitions, note)
    for fault in damaged:
        _log.warning("%s The columns are taken from %s.", fault, file.name)
    return found, table, sample


def _telling_columns(table: Table, options: ShardOptions) -> list[int] | None:
    """Those that the options name, where they leave nothing to choose and each other column would cost a fetch."""
    # Packed tokens may have a mask of the loss in any column.
    leaves_choice = not options.text if options.own_labels_flag else not (names_inputs(options) and options.label)
    if leaves_choice or options.tuning_columns or options.asks_for_images or not isinstance(table, RowGroups):
        return None
    names = {loose(name) for name in named_columns(options) if name}
    if not names <= set(map(loose, table.columns)):
        return None
    return [at for at, column in enumerate(table.columns) if loose(column) in {*names, "attention_mask"}]


def _first_good(parser: RowParser, rows: Sequence[Sequence[Any]], table: Table) -> ParsedRow:
    """Parses them all, so that the parser has met their classes."""
    good, faults = [], []
    for row in rows:
        try:
            good.append(parser.parse(row))
        except BadRow as fault:
            faults.append(fault)
    if not good:
        raise SettingsError(
            f"None of the first {len(rows):,} rows of {table.path} can be used. In the first, {faults[0]}"
        )
    return good[0]


def _names_without_a_pass(
    parser: RowParser, roles: ColumnRoles, saved: list[str] | None, table: Table
) -> list[str] | None:
    """The names that the shard has saved, or `None` for whole numbers, which are their own ids."""
    assert parser.classes is not None
    where = f"{table.path}, column {roles.label[0]!r}"
    if saved and with_saved_names([], saved) and parser.classes.are_whole:
        return saved
    if roles.label_kind == "class" and (in_listing := table.partitions.get(roles.label[0])):
        try:
            for name in in_listing:
                parser.classes.number(name)
        except BadRow as fault:
            raise SettingsError(f"{where}: {fault}") from None
        if not parser.classes.are_whole:
            return parser.classes.finish(_log.warning)[0]
    if not parser.classes.are_whole:
        raise SettingsError(
            f"{where}: the labels are names, such as {listed(parser.classes.met, 3)}, and a stream cannot read ahead "
            f"to number them. {_LIST_THEM} To serve no labels, set --label ''."
        )
    if roles.label_kind == "multi":
        raise SettingsError(f"{where}: a stream cannot read ahead to count the classes of a set. {_LIST_THEM}")
    try:
        parser.classes.finish(_log.warning)
    except SettingsError as error:
        raise SettingsError(f"{where}: {error}") from None
    return None
