"""The files that a source names."""

import glob
from collections.abc import Sequence
from pathlib import Path

from batchwire.errors import SettingsError
from batchwire_server.sources.storage.stored import StoredFile


def list_files(source: str | Sequence[str]) -> list[StoredFile]:
    """Those of a path, a glob or a folder, or of several, in a fixed order. There is at least one."""
    found: list[Path] = []
    for one in [source] if isinstance(source, str) else source:
        matches = Path(one).rglob("*") if Path(one).is_dir() else map(Path, glob.glob(one, recursive=True))
        found += sorted(path for path in matches if path.is_file())
    if not found:
        raise SettingsError(f"No file matches {source}.")
    return [StoredFile(str(path), path.name, path.stat().st_size) for path in found]
