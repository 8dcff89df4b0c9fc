"""The reader of `labels_from` files that list class names, for every kind of source."""

import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from batchwire.errors import SettingsError
from batchwire_server.sources.files import MAX_ROW_SIZE, TextFile, named_format


def read_class_names(path: Path, spell: Callable[[str | int], str]) -> list[str] | None:
    """The names in a JSON list, or in a text file with one a line. `None` where the file is something else.

    `spell` writes a name as the source writes its own classes.
    """
    kind = named_format(path)
    if kind not in ("json", "text") or not path.is_file():
        return None
    with TextFile(path, None, lambda _: None).open() as (file, _):
        text = file.read(MAX_ROW_SIZE + 1)
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if len(text) > MAX_ROW_SIZE or (kind == "text" and any("\t" in line for line in lines)):
        return None
    try:
        items = json.loads(text) if kind == "json" else lines
    except (ValueError, RecursionError):
        return None
    if not isinstance(items, list) or not all(isinstance(item, str | int) for item in items):
        return None
    if not (names := Counter(map(spell, items))):
        raise SettingsError(f"{path} lists no class.")
    if len(names) < len(items):
        raise SettingsError(f"{path} lists the class {names.most_common(1)[0][0]!r} more than once. Keep one.")
    return list(names)
