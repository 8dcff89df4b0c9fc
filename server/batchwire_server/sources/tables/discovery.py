"""The discovery of the data files in a file, glob or folder, and of each one's format."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path

from batchwire.errors import SettingsError
from batchwire_server.sources.files import DataFile, Note, TextFile, named_format, open_bytes
from batchwire_server.sources.tables.formats.columnar import ColumnarTable
from batchwire_server.sources.tables.formats.delimited import DelimitedTable
from batchwire_server.sources.tables.formats.json_rows import JsonTable
from batchwire_server.sources.tables.formats.lines import LinesTable
from batchwire_server.sources.tables.options import TableOptions
from batchwire_server.sources.tables.table import Table, listed

_SPLIT = re.compile(r"(?<![a-z])(train|test|val|dev)(?:ing|id|idation)?(?![a-z])")
_NOT_DATA = re.compile(r"[._]|~\$|(readme|licen[cs]e|source|dataset_info|state)\.(txt|json)$")


def find_files(source: str, file_format: str | None, note: Note) -> list[Path]:
    """The files in the order that they are read: by name, with `part-2` before `part-10`."""
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    if source and path.is_dir():
        files = _shards(path, file_format, note)
    else:
        # A folder's name may hold brackets, so the part of the path that exists is taken as it is.
        root = next((parent for parent in path.parents if parent.is_dir()), Path())
        names = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True) if source else []
        files = [root / name for name in names if (root / name).is_file() and Path(name).name != "_SUCCESS"]
        if not files:
            raise SettingsError(f"No file matches {source!r}." if "*" in source else f"There is no file {source!r}.")
    return sorted(files, key=_natural)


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


def _shards(folder: Path, file_format: str | None, note: Note) -> list[Path]:
    entries = sorted(folder.iterdir())
    files = [path for path in entries if path.is_file() and not _NOT_DATA.match(path.name.lower())]
    kinds = {kind for path in files if (kind := named_format(path))}
    if file_format in kinds or file_format is None:
        files = [path for path in files if named_format(path) in ({file_format} & kinds or kinds)]
    names = [path.name for path in files]
    if not files:
        raise SettingsError(
            f"{folder} holds no data files and no class folders of images. "
            f"For shards in subfolders, give a glob such as '{folder}/**/*.parquet'."
        )
    splits = {split for name in names for split in _SPLIT.findall(name.lower())}
    if len(splits) > 1 or (file_format is None and len(kinds) > 1):
        raise SettingsError(
            f"{folder} holds files that do not look like shards of one dataset: {listed(names, 8)}. "
            "Name one file, or give a glob of those to read."
        )
    chosen = set(files)
    if others := [path.name for path in entries if path not in chosen]:
        note(f"Not read in {folder}: {listed(others, 5)}.")
    return files


def _natural(path: Path) -> tuple[list[int | str], str]:
    pieces = re.split(r"([0-9]+)", str(path))
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], str(path)
