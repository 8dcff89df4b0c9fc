"""The reader of `labels_from` files that list class names, for every kind of source."""

import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from batchwire.errors import SettingsError
from batchwire_server.sources.files import MAX_ROW_SIZE, TextFile, named_format
from batchwire_server.sources.storage.fetched import Fetched
from batchwire_server.sources.storage.listing import store_of, stored
from batchwire_server.sources.storage.urls import local_path, shown
from batchwire_server.sources.tables.formats.conll_layout import HEAD_LINES, Evidence, detect_layout


class NotAList(SettingsError):
    """A `labels_from` file that is no list of names. It may still be the training data."""


def class_names_in(source: str, spell: Callable[[str | int], str], cache_dir: Path) -> list[str]:
    """As `read_class_names`, for a path or a URL."""
    if (local := local_path(source)) is not None:
        return read_class_names(Path(local).expanduser(), spell)
    store = store_of(source)
    name = store.path.rpartition("/")[2]
    entry = store.stat(store.path) if named_format(Path(name)) in ("json", "text") and "*" not in store.path else None
    if entry is None or entry.size > MAX_ROW_SIZE:
        raise NotAList(f"{shown(source)} is neither a folder nor a list of names.")
    copy = Fetched(source, [stored(store, entry, name)], cache_dir)
    with copy.naming_urls():
        return read_class_names(copy.folder / name, spell)


def read_class_names(path: Path, spell: Callable[[str | int], str]) -> list[str]:
    """The names in a JSON list, or in a text file with one a line. `spell` writes each as the source does its own."""
    if (kind := named_format(path)) not in ("json", "text") or not path.is_file():
        raise NotAList(f"{path} is neither a folder nor a list of names.")
    with TextFile(path, None, lambda _: None).open() as (file, _):
        text = file.read(MAX_ROW_SIZE + 1)
    try:
        items = json.loads(text) if kind == "json" else [line.strip() for line in text.split("\n") if line.strip()]
    except (ValueError, RecursionError) as error:
        raise NotAList(f"Cannot read class names from {path}: {error}.") from None
    is_table = len(text) > MAX_ROW_SIZE or (kind == "text" and any("\t" in line for line in items))
    if kind == "text" and not is_table:
        is_table = detect_layout(text.split("\n", HEAD_LINES)[:HEAD_LINES]).evidence >= Evidence.LIKELY
    if is_table or not isinstance(items, list) or not all(isinstance(item, str | int) for item in items):
        raise NotAList(f"{path} does not hold a list of names.")
    if kind == "text" and len("\n".join(items).splitlines()) > len(items):
        raise SettingsError(f"{path} has a form feed or the like inside a name. Put each name on a line of its own.")
    if not (names := Counter(map(spell, items))):
        raise SettingsError(f"{path} lists no class.")
    if len(names) < len(items):
        raise SettingsError(f"{path} lists the class {names.most_common(1)[0][0]!r} more than once. Keep one.")
    return list(names)
