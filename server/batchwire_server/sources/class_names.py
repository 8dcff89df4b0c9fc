"""The reader of `labels_from` files that list class names, for every kind of source."""

import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from batchwire.errors import SettingsError
from batchwire_server.sources.files import MAX_ROW_SIZE, TextFile, named_format


class NotAList(SettingsError):
    """A `labels_from` file that is no list of names. It may still be the training data."""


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
    if is_table or not isinstance(items, list) or not all(isinstance(item, str | int) for item in items):
        raise NotAList(f"{path} does not hold a list of names.")
    if kind == "text" and len("\n".join(items).splitlines()) > len(items):
        raise SettingsError(f"{path} has a form feed or the like inside a name. Put each name on a line of its own.")
    if not (names := Counter(map(spell, items))):
        raise SettingsError(f"{path} lists no class.")
    if len(names) < len(items):
        raise SettingsError(f"{path} lists the class {names.most_common(1)[0][0]!r} more than once. Keep one.")
    return list(names)
