"""WebDataset's way of naming shards, as in `train-{000..127}.tar`. It needs no listing, which a web server lacks."""

import os
import re

from batchwire.errors import SettingsError
from batchwire_server.sources.storage.urls import shown

_RANGE = re.compile(r"\{([0-9]{1,9})\.\.([0-9]{1,9})\}")
_MOST = 100_000  # Each is asked for its size.


def numbered(source: str) -> list[str]:
    """The sources that a source's ranges stand for. As in a shell, a leading zero sets the width."""
    if (found := _RANGE.search(source)) is None or os.path.exists(source):
        return [source]
    first, last = found.groups()
    width = max(len(first), len(last)) if first != "0" and first.startswith("0") else 0
    numbers, endings = range(int(first), int(last) + 1), numbered(source[found.end() :])
    if not 0 < len(numbers) * len(endings) <= _MOST:
        raise SettingsError(f"The ranges in {shown(source)} must count up, to at most {_MOST:,} files. Or give a glob.")
    return [f"{source[: found.start()]}{number:0{width}}{ending}" for number in numbers for ending in endings]
