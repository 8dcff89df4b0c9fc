"""The discovery of the data files in a file, glob or folder, and of each one's format."""

import re
from collections.abc import Sequence
from pathlib import Path

from batchwire.errors import SettingsError
from batchwire_server.sources.files import BLOCK_BYTES, Caution, DataFile, Note, TextFile, named_format, open_bytes
from batchwire_server.sources.storage.listing import list_files, not_shards
from batchwire_server.sources.storage.stored import StoredFile
from batchwire_server.sources.tables.formats.columnar import ColumnarTable
from batchwire_server.sources.tables.formats.conll import ConllTable
from batchwire_server.sources.tables.formats.conll_layout import HEAD_LINES, Evidence, Layout, detect_layout
from batchwire_server.sources.tables.formats.delimited import DelimitedTable
from batchwire_server.sources.tables.formats.frames import open_frame
from batchwire_server.sources.tables.formats.json_rows import JsonTable
from batchwire_server.sources.tables.formats.lines import LinesTable
from batchwire_server.sources.tables.formats.records import RecordsTable
from batchwire_server.sources.tables.options import TableOptions
from batchwire_server.sources.tables.table import Table, loose

_GLANCE_SIZE = 2**15  # Characters. Every text file pays for this look.


def find_files(source: str | Sequence[str], file_format: str | None, note: Note) -> list[StoredFile]:
    """The files in the order that they are read."""
    return list_files(source, lambda folder, names: table_shards(folder, names, file_format), note)


def table_shards(folder: str, names: list[str], file_format: str | None) -> list[str]:
    """Of a folder's files, those of the one format that it holds or is named."""
    formats = {name: named_format(Path(name)) for name in names}
    kinds = set(filter(None, formats.values()))
    if file_format is None and len(kinds) > 1:
        kinds.discard("conll")  # Beside another format it is what that was made from.
    if file_format in kinds or file_format is None:
        names = [name for name in names if formats[name] in ({file_format} & kinds or kinds)]
    if file_format is None and len(kinds) > 1:
        raise not_shards(folder, names)
    return names


def open_table(path: DataFile, options: TableOptions, wanted: Sequence[str], note: Note) -> Table:
    """`wanted` names the columns asked for, which is the surest way to find a header."""
    with open_bytes(path) as (stream, _):
        head = stream.read(64)
    kind = options.format or _signature_format(path, head) or named_format(path)
    if kind in ("parquet", "arrow"):
        table = ColumnarTable(path, is_parquet=kind == "parquet", note=note)
        return RecordsTable.of_rows(table, options.records, note) if options.records else table
    is_open = options.format is None and kind in (None, "text")
    if is_open and (options.records or head.lstrip().startswith((b'{"', b"[{"))):
        kind, is_open = "json", False
    if options.records and kind not in ("json", "jsonl"):
        raise SettingsError(f"{path} is read as {kind}, which has no nested rows. Leave out --records.")
    # Excel saves tab-separated tables as .txt, so asking for columns says that the file has some.
    if is_open and (options.separator or options.header or set(wanted) - {"text", "0", ""}):
        kind = "tsv"
    try:
        file = TextFile(path, options.encoding, note)
    except SettingsError:
        if kind is None:
            raise _unknown_format(path) from None
        raise
    if kind in ("json", "jsonl"):
        if options.records:
            return RecordsTable.of_json(file, options.records, note)
        return open_frame(file, note) or JsonTable(file, note)
    if layout := _conll_layout(file, kind, options, wanted, note):
        return ConllTable(file, layout, note)
    if kind is None:
        raise _unknown_format(path)
    if kind == "text":
        return LinesTable(file, options.skip_lines or 0, note)
    return DelimitedTable(file, options, wanted, "\t" if kind == "tsv" else ",", note)


def _conll_layout(
    file: TextFile, kind: str | None, options: TableOptions, wanted: Sequence[str], note: Note
) -> Layout | None:
    """The layout of a file that is CoNLL by its name or the options, or that could be nothing else."""
    if kind != "conll" and (options.format or options.features or options.separator not in (None, *"\t ,;")):
        return None
    head = file.head((options.skip_lines or 0) + HEAD_LINES, BLOCK_BYTES if kind == "conll" else _GLANCE_SIZE)
    layout = detect_layout(head, options.skip_lines, options.header, options.separator)
    if kind == "conll":
        return layout
    # Only this reader has a column that the file does not name. So a later shard with no entity is read as the first.
    is_asked = layout.evidence and "words" in wanted and not _has_words_header(head)
    is_table = named_format(file.path) in ("csv", "tsv")
    # `text` is the column of a file that is read by lines, as the options or an earlier shard may have settled.
    wants_lines = kind == "text" and "text" in wanted and "text" not in map(loose, layout.names)
    if (layout.evidence >= (Evidence.SURE if is_table else Evidence.LIKELY) and not wants_lines) or is_asked:
        note(f"{file.path.name} is read as CoNLL, with a row for each sentence. Set --format if that is wrong.")
        return layout
    if layout.evidence >= (Evidence.LIKELY if kind == "csv" else Evidence.SHAPE):
        first = "leave out --text and " if wants_lines and options.text else ""
        note(
            Caution(
                f"{file.path.name} is read with a row for each line. If it has a word and its tag on each line, and "
                f"blank lines between sentences, {first}set --format conll."
            )
        )
    return None


def _has_words_header(head: list[str]) -> bool:
    return any("words" in re.split(r"\W+", line.lower()) for line in head[:30])


def _unknown_format(path: DataFile) -> SettingsError:
    return SettingsError(
        f"Cannot tell the format of {path} from its name. Set --format to csv, tsv, jsonl, json, parquet, arrow, "
        "conll or text. For a flat array of token ids, set --format tokens."
    )


def _signature_format(path: DataFile, head: bytes) -> str | None:
    if head.startswith(b"PAR1\x15"):
        return "parquet"
    if head.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")):
        return "arrow"
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise SettingsError(
            f"{path} is a spreadsheet or a zip archive. Export or unpack the table, for example as CSV."
        )
    if head.startswith(b"version https://git-lfs"):
        raise SettingsError(f"{path} is a Git LFS pointer, not the data. Fetch it with `git lfs pull`.")
    return None
