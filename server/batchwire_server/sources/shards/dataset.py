"""Shards of tables and of images, as a streamed dataset."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import msgpack

from batchwire.errors import SettingsError
from batchwire_server.pipeline.reach import Inert
from batchwire_server.pipeline.streams.sharded import GROUP_WEIGHT, BadRecord, Record, Sharded
from batchwire_server.sampling.streams.facts import Shard
from batchwire_server.sources.images.decoder import ImageDecoder
from batchwire_server.sources.shards.formats import Parquet
from batchwire_server.sources.shards.rows import RowCodec
from batchwire_server.sources.shards.shard_bytes import reading
from batchwire_server.sources.shards.survey import Survey
from batchwire_server.sources.storage.stored import StoredFile, versions_of
from batchwire_server.sources.tables.formats.partitions import with_partition
from batchwire_server.sources.tables.row_parser import RowParser
from batchwire_server.sources.tables.table import BadRow, Table, listed
from batchwire_server.sources.tables.values import unexpected

_ROW_WEIGHT = 64  # The work that any row takes, however short.


class TableShards(Sharded):
    """Shards whose rows give the samples that a converted table would."""

    is_builtin = True
    group_weight: int | None = GROUP_WEIGHT

    def __init__(self, files: Sequence[StoredFile], found: Survey, codec: RowCodec) -> None:
        self._files, self._format, self._codec = Inert(files), found.format, codec
        self._roles, self._parser, self._saved_names = found.roles, found.parser, found.saved_names
        self._columns = found.roles.columns
        self.versions = versions_of(files)
        self.unit_bytes = found.format.group_bytes if isinstance(found.format, Parquet) else 0
        self.shards = Inert(Shard(file.name, file.size, found.format.splits(file.name)) for file in files)

    def read(self, shard: int, start: int, stop: int) -> Iterator[Record | BadRecord]:
        file = self._files[shard]
        if start >= min(stop, file.size):
            return
        with reading(file) as data:
            if (table := self._format.table(data, start, min(stop, file.size), self._columns)) is None:
                return
            table = with_partition(table, file.name, {})
            self._check_names(table)
            parser = copy.copy(self._parser)
            if not table.is_part:
                parser.begin(table, self._format.options.decimal, lambda _: None)
            with closing(table.named_rows(self._columns, lambda _: None, self._roles.optional)) as rows:
                for number, cells in rows:
                    try:
                        if isinstance(cells, BadRow):
                            raise cells
                        record = self._record(parser, cells, table, number)
                    except BadRow as fault:
                        yield BadRecord(f"{table.place(number)}: {fault}")
                    else:
                        yield Record(record, len(record) + _ROW_WEIGHT)

    def prepare(self, records: list[bytes]) -> Sequence[bytes | BadRecord]:
        return self._codec.rows(records) if records else []

    def load(self, row: bytes) -> dict[str, Any]:
        return self._codec.sample(row)

    def _record(self, parser: RowParser, cells: Sequence[Any], table: Table, number: int) -> bytes:
        return self._codec.record(parser, cells)

    def _check_names(self, table: Table) -> None:
        names = table.class_names(self._roles.label[0]) if self._saved_names else None
        if names is not None and names != self._saved_names:
            raise SettingsError(
                f"{table.path} names its classes {listed(names, 5)}, unlike the first shard, so its label ids mean "
                "something else. Save all shards with one list of classes."
            )


class ImageShards(TableShards):
    """Shards whose rows each hold an image, which is decoded by the worker that makes its batch."""

    group_weight = None  # A caption is tokenized there too, or its image would travel to one more worker and back.

    def __init__(self, files: Sequence[StoredFile], found: Survey, codec: RowCodec, decoder: ImageDecoder) -> None:
        super().__init__(files, found, codec)
        self._decoder, self._columns = decoder, [*self._columns, found.image or ""]
        self.is_like_a_folder = found.roles.label_kind == "class" and found.roles.columns == found.roles.label

    def prepare(self, records: list[bytes]) -> list[bytes]:
        return records

    def load(self, row: bytes) -> dict[str, Any]:
        place, image, record = msgpack.unpackb(row, unicode_errors="surrogateescape")
        sample: dict[str, Any] = {"pixel_values": self._decoder.pixels(place, image)}
        if not self.is_like_a_folder:
            [fields] = self._codec.rows([record])
            assert isinstance(fields, bytes)  # Only what a language model learns from is ever left out.
            sample |= super().load(fields)
        if self._roles.label_kind == "class":
            sample["labels"] = self._codec.class_of(record)
        return sample

    def _record(self, parser: RowParser, cells: Sequence[Any], table: Table, number: int) -> bytes:
        if not isinstance(cells[-1], bytes):
            raise BadRow(f"column {self._columns[-1]!r}: {unexpected('the bytes of an image', cells[-1])}")
        # By the shard's name, so that a record is the same wherever the data is kept.
        place = table.path.name + table.place(number).removeprefix(str(table.path))
        record = super()._record(parser, cells[:-1], table, number)
        return bytes(msgpack.packb([place, cells[-1], record], unicode_errors="surrogateescape"))
