"""The format of a dataset's shards, which says how a range of one becomes a table.

Whether a shard is cut into ranges follows from its name and from the first shard. One that then turns out to be of
another kind, such as gzip under a plain name, is read whole by the range that holds its first byte.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from batchwire_server.sources.files import Note, log_cautions, named_format, open_bytes
from batchwire_server.sources.options import COMPRESSED_ENDING
from batchwire_server.sources.shards.lines import LineRange, is_lines
from batchwire_server.sources.shards.memo import Memo
from batchwire_server.sources.shards.parquet import MAGIC, Footer, RowGroups
from batchwire_server.sources.shards.shard_bytes import ShardBytes
from batchwire_server.sources.shards.tar import BLOCK, all_samples, is_header, samples_in
from batchwire_server.sources.shards.webdataset import TarLayout, TarTable
from batchwire_server.sources.tables.discovery import open_table
from batchwire_server.sources.tables.formats.json_rows import JsonTable
from batchwire_server.sources.tables.formats.lines import LinesTable
from batchwire_server.sources.tables.formats.partitions import own_columns
from batchwire_server.sources.tables.options import TableOptions
from batchwire_server.sources.tables.roles import named_columns
from batchwire_server.sources.tables.table import Table

TAR_ENDING = re.compile(r"\.(tar(\.(gz|gzip|zst|zstd|bz2|xz))?|tgz|tzst|tbz2|txz)$", re.IGNORECASE)
_SMALL_BYTES = 2**16
_HEADS = Memo(32 * 2**20)


@dataclass(frozen=True)
class Whole:
    """Shards that are each read from the start, and each settle their own encoding, dialect and decimal mark."""

    options: TableOptions
    # Keeps what is remembered of these shards apart from what was of an earlier listing.
    listing: object = field(default_factory=object, kw_only=True)

    def splits(self, name: str) -> bool:
        return False

    def table(self, data: ShardBytes, start: int, stop: int, columns: Sequence[str]) -> Table | None:
        """The rows that a range owns, if any."""
        if start:
            return None
        table = open_table(data, self.options, own_columns(columns, data.stored.name), log_cautions)
        return table if table.columns or table.sample() else None

    def head(self, data: ShardBytes, start: int) -> bytes:
        size = data.size if not start and data.size <= _SMALL_BYTES else BLOCK  # One request reads a small shard.
        return _HEADS.get((self.listing, data.stored), lambda: data.read(0, size)[:BLOCK])


@dataclass(frozen=True)
class Lines(Whole):
    """Text or JSON Lines in UTF-8."""

    named_as: str | None
    paths: list[tuple[str, ...]] | None

    def splits(self, name: str) -> bool:
        is_alike = self.options.format is not None or named_format(PurePosixPath(name)) == self.named_as
        return is_alike and not COMPRESSED_ENDING.search(name)

    def table(self, data: ShardBytes, start: int, stop: int, columns: Sequence[str]) -> Table | None:
        if self.splits(data.name) and is_lines(self.head(data, start), data.name, self.paths is not None):
            return LineRange(data, start, stop, self.paths)
        return super().table(data, start, stop, columns)


@dataclass(frozen=True)
class Parquet(Whole):
    """Parquet, whatever its name: `.parquet.gz` mostly means gzip inside."""

    footer_size: int
    group_bytes: int  # Of a row group in the first shard, on average.

    def splits(self, name: str) -> bool:
        return named_format(PurePosixPath(name)) in ("parquet", None)

    def table(self, data: ShardBytes, start: int, stop: int, columns: Sequence[str]) -> Table | None:
        footer = Footer(data, (self.listing, data.stored), self.footer_size)
        if (groups := footer.groups_in(start, stop)) is None:
            return super().table(data, start, stop, columns)
        return RowGroups(data, footer.metadata(), groups) if groups else None


@dataclass(frozen=True)
class Tars(Whole):
    """WebDataset shards."""

    layout: TarLayout

    def splits(self, name: str) -> bool:
        ending = TAR_ENDING.search(name)
        return not self.layout.has_nested_tars and (ending is None or ending[1].lower() == "tar")

    def table(self, data: ShardBytes, start: int, stop: int, columns: Sequence[str]) -> Table | None:
        if self.splits(data.name) and is_header(self.head(data, start)):
            return TarTable(data, samples_in(data, start, stop, self.layout.usual_size), self.layout)
        return None if start else TarTable(data, all_samples(data), self.layout)


def first_look(data: ShardBytes, options: TableOptions, note: Note) -> tuple[Whole, Table]:
    """The format that a shard has, and a table of its top."""
    stored_head = data.read(0, BLOCK)
    if stored_head.startswith(MAGIC + b"\x15") and options.format in (None, "parquet") and not options.records:
        footer = Footer(data, (listing := object(), data.stored), 0)
        groups = RowGroups(data, footer.metadata(), footer.groups_in(0, data.size) or [], glance=True)
        group_bytes = data.size // max(1, footer.metadata().num_row_groups)
        return Parquet(options, len(footer.stored()) * 17 // 16, group_bytes, listing=listing), groups
    with open_bytes(data) as (stream, _):
        head = stream.read(BLOCK)
    if options.format is None and (is_header(head) or TAR_ENDING.search(data.name)):
        tar = TarTable.top_of(data)
        return Tars(options, tar.layout), tar
    table = open_table(data, options, own_columns(named_columns(options), data.stored.name), note)
    is_text = isinstance(table, LinesTable) and not options.skip_lines
    paths = table.paths if isinstance(table, JsonTable) and not table.is_array else None
    # Compressed content under a plain name says that the others' names mean nothing either.
    is_as_named = head == stored_head or COMPRESSED_ENDING.search(data.name)
    if (is_text or paths) and is_as_named and is_lines(head, data.name, not is_text) and table.encoding == "utf-8":
        return Lines(options, named_format(data), paths), table
    return Whole(options), table
