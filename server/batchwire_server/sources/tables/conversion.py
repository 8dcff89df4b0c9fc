"""The one pass that reads, checks and tokenizes a dataset's files into the cache, in bounded memory."""

import hashlib
import json
import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress

from batchwire.errors import SettingsError
from batchwire_server.collate.tokenize import Encoder
from batchwire_server.config.datasets import DatasetConfig
from batchwire_server.sources.tables.cache import CacheWriter
from batchwire_server.sources.tables.discovery import open_table
from batchwire_server.sources.tables.fields import Fields, build_fields
from batchwire_server.sources.tables.labels import with_saved_names
from batchwire_server.sources.tables.roles import Plan, make_plan
from batchwire_server.sources.tables.row_parser import ParsedRow, RowParser
from batchwire_server.sources.tables.table import BadRow, Table, listed
from batchwire_server.sources.tables.values import NumberReader

# A tokenizer holds about a hundred bytes for each token of a chunk, so these bound the memory of an import.
_CHUNK_ROWS = 2048
_CHUNK_SIZE = 2**18
_MAX_THREADS = 8
_FAULTS_SHOWN = 3
_MAX_NOTES = 20


class Conversion:
    def __init__(
        self, files: Sequence[Path], config: DatasetConfig, encoder: Encoder, known_labels: Sequence[str] | None
    ) -> None:
        self._files, self._config, self._encoder, self._known_labels = files, config, encoder, known_labels
        self._notes: dict[str, None] = {}
        self._faults: list[str] = []
        self._skipped = self._cut = self._lost_labels = 0

    def run(self, writer: CacheWriter) -> dict[str, Any]:
        """Fills `writer`, and returns the facts to keep with it."""
        config = self._config
        warnings: list[str] = []
        with _progress_bar(self._files) as report:
            first, table, sample = self._first_rows()
            plan = make_plan(table, sample, config, self._note)
            del sample
            parser = RowParser(plan, self._known_labels)
            with closing(self._chunks(first, table, plan, parser, report)) as chunks:
                self._store(chunks, plan, writer)
            if not writer.columns:
                raise SettingsError(f"{config.source} has no usable rows. {self._faults[0]}")
            names = plan.label if plan.label_kind == "multi" else None
            if parser.classes is not None:
                try:
                    names, ids = parser.classes.finish(warnings.append)
                except SettingsError as error:
                    raise SettingsError(f"{config.source}, column {plan.label[0]!r}: {error}") from None
                writer.columns["labels"].translate(ids)
                if self._known_labels is None:
                    names = with_saved_names(names, table.class_names(plan.label[0]))
            digest = hashlib.sha256(json.dumps([writer.digest(), names]).encode()).hexdigest()

        notes = list(self._notes)
        if len(notes) > _MAX_NOTES:
            notes[_MAX_NOTES:] = [f"There are {len(notes) - _MAX_NOTES:,} more notes like these."]
        if self._cut:
            notes.append(f"Sequences cut to {config.max_length} tokens: {self._cut:,}.")
        if self._lost_labels:
            notes.append(f"Labelled words that were cut off or gave no token: {self._lost_labels:,}.")
        if plan.text and config.tokenizer is None:
            notes.append("No --tokenizer was given, so the token ids are UTF-8 bytes, from 0 to 255.")
        if self._skipped:
            warnings.append(f"Bad rows skipped: {self._skipped:,}. " + " ".join(self._faults))
        return {
            "digest": digest,
            "label_kind": plan.label_kind,
            "label_names": names,
            "has_text": bool(plan.text),
            "notes": notes,
            "warnings": warnings,
        }

    def _note(self, message: str) -> None:
        self._notes[message] = None

    def _first_rows(self) -> tuple[int, Table, list[list[Any]]]:
        """The first file that has any rows, since a job may write empty shards."""
        config = self._config
        wanted = [*config.text, *filter(None, [config.tokens]), *config.features, *config.label]
        for at, path in enumerate(self._files):
            table = open_table(path, config, wanted, self._note)
            if sample := table.sample():
                return at, table, sample
            self._note(f"{path.name} has no rows.")
        raise SettingsError(f"{config.source} has no rows of data.")

    def _chunks(
        self, first: int, table: Table, plan: Plan, parser: RowParser, report: Callable[[int, float], None]
    ) -> Generator[list[ParsedRow], None, None]:
        chunk: list[ParsedRow] = []
        size = 0
        numeric = plan.features + (plan.label if parser.classes is None else [])
        for at in range(first, len(self._files)):
            if at > first:
                table = open_table(self._files[at], self._config, plan.columns, self._note)
                if not table.columns and not table.sample():
                    self._note(f"{table.path.name} has no rows.")
                    continue
            positions = [table.position(name) for name in plan.columns]
            if numeric and (sample := table.sample()):
                cells = chain.from_iterable(sample[table.position(name)] for name in numeric)
                parser.numbers = NumberReader(self._config.decimal, table.may_group_with_points, cells)
                if parser.numbers.mark == "comma" and self._config.decimal is None:
                    self._note(f"{table.path.name} has decimal commas.")
            with closing(table.rows(positions, partial(report, at))) as rows:
                for number, row in rows:
                    try:
                        if isinstance(row, BadRow):
                            raise row
                        parsed = parser.parse(row)
                    except BadRow as fault:
                        self._bad_row(f"{table.place(number)}: {fault}")
                        continue
                    except SettingsError as error:
                        raise SettingsError(f"{table.place(number)}, column {listed(plan.label)}: {error}") from None
                    chunk.append(parsed)
                    size += parsed.size
                    if size > _CHUNK_SIZE or len(chunk) == _CHUNK_ROWS:
                        yield chunk
                        chunk, size = [], 0
            report(at, 1)
        if chunk:
            yield chunk

    def _bad_row(self, message: str) -> None:
        if self._config.on_error == "raise":
            raise SettingsError(f"{message} To leave out such rows, set --on-error skip.") from None
        self._skipped += 1
        if len(self._faults) < _FAULTS_SHOWN:
            self._faults.append(message)

    def _store(self, chunks: Iterator[list[ParsedRow]], plan: Plan, writer: CacheWriter) -> None:
        def write(fields: Fields) -> None:
            for name, (values, lengths) in fields.arrays.items():
                writer.append(name, values, lengths)
            self._cut += fields.cut
            self._lost_labels += fields.lost_labels

        build = partial(build_fields, plan=plan, encoder=self._encoder, max_length=self._config.max_length)
        if not (plan.text and self._config.tokenizer):
            for chunk in chunks:
                write(build(chunk))
            return
        # The tokenizer releases the GIL. Unlike its own pool, these threads are gone before any worker is forked.
        cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        threads = min(cpus, _MAX_THREADS)
        with ThreadPoolExecutor(threads) as pool:
            pending: deque[Future[Fields]] = deque()
            for chunk in chunks:
                pending.append(pool.submit(build, chunk))
                if len(pending) > threads:
                    write(pending.popleft().result())
            for future in pending:
                write(future.result())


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
