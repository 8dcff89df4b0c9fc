"""The discovery of the data files in a file, glob or folder, and of each one's format."""

from collections.abc import Sequence
from pathlib import Path

from batchwire.errors import SettingsError
from batchwire_server.sources.files import DataFile, Note, TextFile, named_format, open_bytes
from batchwire_server.sources.storage.listing import list_files, not_shards
from batchwire_server.sources.storage.stored import StoredFile
from batchwire_server.sources.tables.formats.columnar import ColumnarTable
from batchwire_server.sources.tables.formats.delimited import DelimitedTable
from batchwire_server.sources.tables.formats.json_rows import JsonTable
from batchwire_server.sources.tables.formats.lines import LinesTable
from batchwire_server.sources.tables.options import TableOptions
from batchwire_server.sources.tables.table import Table


def find_files(source: str | Sequence[str], file_format: str | None, note: Note) -> list[StoredFile]:
    """The files in the order that they are read."""
    return list_files(source, lambda folder, names: table_shards(folder, names, file_format), note)


def table_shards(folder: str, names: list[str], file_format: str | None) -> list[str]:
    """Of a folder's files, those of the one format that it holds or is named."""
    formats = {name: named_format(Path(name)) for name in names}
    kinds = set(filter(None, formats.values()))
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
        return ColumnarTable(path, is_parquet=kind == "parquet")
    if options.format is None and kind in (None, "text"):
        # Excel saves tab-separated tables as .txt, so asking for columns says that the file has some.
        if head.lstrip().startswith((b'{"', b"[{")):
            kind = "json"
        elif options.separator or options.header or set(wanted) - {"text", "0", ""}:
            kind = "tsv"
    if kind is None:
        raise SettingsError(
            f"Cannot tell the format of {path} from its name. Set --format to csv, tsv, jsonl, json, parquet, arrow "
            "or text."
        )
    file = TextFile(path, options.encoding, note)
    if kind == "text":
        return LinesTable(file, options.skip_lines or 0, note)
    if kind in ("json", "jsonl"):
        return JsonTable(file)
    return DelimitedTable(file, options, wanted, "\t" if kind == "tsv" else ",", note)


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
