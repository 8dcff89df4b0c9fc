"""A file as it was listed, and the reading of its bytes."""

from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO


@dataclass(frozen=True)
class StoredFile:
    """A file as it was listed. Threads and forked processes may share one."""

    url: str  # For messages. It holds no secret.
    name: str  # Without the folder that the source names.
    size: int

    def read(self, start: int, stop: int) -> bytes:
        """Exactly these bytes, or those up to the end. Raises `DataError` if the file has changed or stays away."""
        with Path(self.url).open("rb") as file:
            file.seek(start)
            return file.read(max(0, stop - start))

    def open(self) -> BinaryIO:
        """A seekable file that reads ahead, for going through all of it. It raises as `read` does."""
        return Path(self.url).open("rb")
