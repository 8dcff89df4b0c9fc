"""The one pass that reads, checks and tokenizes a dataset's files into the cache, in bounded memory."""

import hashlib
import json
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress

from batchwire.errors import SettingsError
from batchwire_server.collate.tokenize import Encoder
from batchwire_server.cpus import usable_cpus
from batchwire_server.sources.files import Caution
from batchwire_server.sources.images.labelled.columns import roles_unless_images
from batchwire_server.sources.tables.cache import CacheWriter, Facts
from batchwire_server.sources.tables.discovery import open_table
from batchwire_server.sources.tables.fields import PARENTS, Fields, build_fields
from batchwire_server.sources.tables.formats.partitions import (
    own_columns,
    partition_values,
    warn_of_lost_partitions,
    with_partition,
)
from batchwire_server.sources.tables.labels import with_saved_names
from batchwire_server.sources.tables.options import TableOptions
from batchwire_server.sources.tables.roles import ColumnRoles, named_columns
from batchwire_server.sources.tables.row_parser import ParsedRow, RowParser
from batchwire_server.sources.tables.table import SAMPLE_ROWS, BadRow, Table, listed

# A tokenizer holds about a hundred bytes for each token of a chunk, so these bound the memory of an import.
_CHUNK_ROWS = 2048
_CHUNK_SIZE = 2**18
_MAX_THREADS = 8
_FAULTS_SHOWN = 3
_MAX_NOTES = 20


class Conversion:
    """The conversion of one dataset's files, which are given by their names below the source's folder."""

    def __init__(
        self, files: Mapping[str, Path], options: TableOptions, encoder: Encoder, known_labels: Sequence[str] | None
    ) -> None:
        self._names, self._files, self._partitions = list(files), list(files.values()), partition_values(files)
        self._options, self._encoder, self._known_labels = options, encoder, known_labels
        self._notes: dict[str, None] = {}
        self._faults: list[str] = []
        self._has_good_rows = False
        self._skipped = self._cut = self._lost_labels = 0
        self._doubts: Counter[str] = Counter()

    def run(self, writer: CacheWriter) -> Facts:
        """Fills `writer`, and returns the facts to keep with it."""
        options = self._options
        warnings: list[str] = []
        with _progress_bar(self._files) as report:
            first, table, sample = self._first_rows()
            roles = self._roles(table, sample)
            del sample
            parser = RowParser(roles, self._known_labels)
            with closing(self._chunks(first, table, roles, parser, report)) as chunks:
                self._store(chunks, roles, writer)
            warnings += [f"{doubt}: {count:,}." for doubt, count in self._doubts.items()]
            if not writer.columns:
                raise SettingsError(f"{options.source} has no usable rows. {' '.join(self._faults[:1] + warnings)}")
            names = roles.label if roles.label_kind == "multi" else None
            if parser.classes is not None:
                try:
                    names, ids = parser.classes.finish(warnings.append)
                except SettingsError as error:
                    raise SettingsError(f"{options.source}, column {roles.label[0]!r}: {error}") from None
                writer.columns["labels"].translate(ids)
                if self._known_labels is None:
                    names = with_saved_names(names, table.class_names(roles.label[0]))
            digest = hashlib.sha256(json.dumps([writer.digest(without=PARENTS), names]).encode()).hexdigest()

        notes = _at_most([note for note in self._notes if not isinstance(note, Caution)], "notes")
        warnings += _at_most([note for note in self._notes if isinstance(note, Caution)], "warnings")
        if self._cut:
            notes.append(f"Sequences cut to {options.max_length} tokens: {self._cut:,}.")
        if self._lost_labels:
            notes.append(f"Labelled words that were cut off or gave no token: {self._lost_labels:,}.")
        if roles.has_text and options.tokenizer is None:
            notes.append("No --tokenizer was given, so the token ids are UTF-8 bytes, from 0 to 255.")
        if self._skipped:
            warnings.append(f"Bad rows skipped: {self._skipped:,}. " + " ".join(self._faults))
        return Facts(digest, roles.label_kind, names, roles.has_text, notes, warnings, roles.features, roles.ids)

    def _note(self, message: str) -> None:
        self._notes[message] = None

    def _roles(self, table: Table, sample: list[list[Any]]) -> ColumnRoles:
        return roles_unless_images(table, sample, self._options, self._note)

    def _columns(self, roles: ColumnRoles) -> list[str]:
        """Those whose cells `_parse` gets."""
        return roles.columns

    def _parse(self, parser: RowParser, cells: Sequence[Any]) -> ParsedRow:
        return parser.parse(cells)

    def _open(self, at: int, wanted: Sequence[str]) -> Table:
        table = open_table(self._files[at], self._options, own_columns(wanted, self._names[at]), self._note)
        return with_partition(table, self._names[at], self._partitions)

    def _first_rows(self) -> tuple[int, Table, list[list[Any]]]:
        """The first file that has any rows, since a job may write empty shards."""
        options = self._options
        for at, path in enumerate(self._files):
            table = self._open(at, named_columns(options))
            if sample := table.sample():
                warn_of_lost_partitions(table, self._partitions, self._note)
                return at, table, sample
            self._note(f"{path.name} has no rows.")
        raise SettingsError(f"{options.source} has no rows of data.")

    def _chunks(
        self, first: int, table: Table, roles: ColumnRoles, parser: RowParser, report: Callable[[int, float], None]
    ) -> Generator[list[ParsedRow], None, None]:
        chunk: list[ParsedRow] = []
        size = 0
        inputs = [*roles.text, roles.tokens] if roles.tuning is None else set(roles.columns) - set(roles.optional)
        shared = [at for at, name in enumerate(roles.columns) if name in inputs and name in table.outer_columns]
        for at in range(first, len(self._files)):
            if at > first:
                table = self._open(at, self._columns(roles))
                if not table.columns and not table.sample():
                    self._note(f"{table.path.name} has no rows.")
                    continue
            found = table.named_rows(self._columns(roles), partial(report, at), roles.optional)
            parser.begin(table, self._options.decimal, self._note)
            with closing(found) as rows:
                for number, row in rows:
                    try:
                        if isinstance(row, BadRow):
                            raise row
                        parsed = self._parse(parser, row)
                    except BadRow as fault:
                        self._bad_row(f"{table.place(number)}: {fault}")
                        continue
                    except SettingsError as error:
                        raise SettingsError(f"{table.place(number)}, column {listed(roles.label)}: {error}") from None
                    self._has_good_rows = True
                    self._stop_at_fault()
                    chunk.append(parsed._replace(parent=_digest_of([row[at] for at in shared])) if shared else parsed)
                    size += parsed.size
                    if size > _CHUNK_SIZE or len(chunk) == _CHUNK_ROWS:
                        yield chunk
                        chunk, size = [], 0
            report(at, 1)
        if chunk:
            yield chunk

    def _stop_at_fault(self) -> None:
        """Skipping is no advice unless it leaves rows, so a fault at the very top waits for a good row."""
        if not self._faults or self._options.on_error == "skip":
            return
        if self._has_good_rows:
            raise SettingsError(f"{self._faults[0]} To leave out such rows, set --on-error skip.") from None
        if self._skipped == SAMPLE_ROWS:
            raise SettingsError(f"{self._faults[0]} None of the first {SAMPLE_ROWS:,} rows can be used.") from None

    def _bad_row(self, message: str) -> None:
        self._skipped += 1
        if len(self._faults) < _FAULTS_SHOWN:
            self._faults.append(message)
        self._stop_at_fault()

    def _store(self, chunks: Iterator[list[ParsedRow]], roles: ColumnRoles, writer: CacheWriter) -> None:
        def write(fields: Fields) -> None:
            for name, (values, lengths) in fields.served().items():
                writer.append(name, values, lengths)
            self._cut += fields.cut
            self._lost_labels += fields.lost_labels
            self._doubts += fields.doubts + Counter(f"Rows left out, with {lack}" for lack in fields.left_out.values())

        build = partial(build_fields, roles=roles, encoder=self._encoder, max_length=self._options.max_length)
        if not (roles.has_text and self._options.tokenizer):
            for chunk in chunks:
                write(build(chunk))
            return
        # The tokenizer releases the GIL. Unlike its own pool, these threads are gone before any worker is forked.
        threads = min(usable_cpus(), _MAX_THREADS)
        with ThreadPoolExecutor(threads) as pool:
            pending: deque[Future[Fields]] = deque()
            for chunk in chunks:
                pending.append(pool.submit(build, chunk))
                if len(pending) > threads:
                    write(pending.popleft().result())
            for future in pending:
                write(future.result())


def _digest_of(cells: list[Any]) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(cells).encode(), digest_size=8).digest(), signed=True)


def _at_most(lines: list[str], kind: str) -> list[str]:
    more = len(lines) - _MAX_NOTES
    return lines if more <= 0 else [*lines[:_MAX_NOTES], f"There are {more:,} more {kind} like these."]


@contextmanager
def _progress_bar(files: Sequence[Path]) -> Iterator[Callable[[int, float], None]]:
    """Yields a function that takes a file's position and the share of it that is read."""
    sizes = [path.stat().st_size for path in files]
    console = Console(stderr=True)
    # Refreshed by hand, since rich's own refreshing takes a thread.
    bar = Progress(console=console, auto_refresh=False, transient=True, disable=not console.is_terminal)
    with bar:
        task = bar.add_task("Converting", total=sum(sizes))
        shown = 0.0

        def report(at: int, share: float) -> None:
            nonlocal shown
            if bar.get_time() > shown + 0.1:
                shown = bar.get_time()
                bar.update(task, completed=sum(sizes[:at]) + share * sizes[at], refresh=True)

        yield report
