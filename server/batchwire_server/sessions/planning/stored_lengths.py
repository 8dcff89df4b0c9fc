"""Measured lengths on disk, so that a restart need not load every sample again. Any file here may be deleted."""

import hashlib
import logging
import secrets
from contextlib import suppress
from pathlib import Path

import numpy as np

from batchwire_server.caching.folder import LENGTHS, hold
from batchwire_server.sampling.keys import Indices

logger = logging.getLogger("batchwire")

_CHECKSUM_BYTES = 32


class StoredLengths:
    """One dataset's entry: a checksum, then its lengths. The checksum finds a file that a power cut left damaged."""

    def __init__(self, cache_dir: Path, name: str, fingerprint: str, size: int) -> None:
        # Two pipelines over the same data may measure it differently, so the name counts too.
        key = hashlib.sha256(repr((name, fingerprint, size)).encode()).hexdigest()
        self.path = cache_dir / LENGTHS / f"{name[:40]}-{key[:20]}.bin"
        self._size = size

    def read(self) -> Indices | None:
        try:
            with self.path.open("rb") as file:
                hold(file)
                content = memoryview(file.read())
        except OSError:
            return None
        checksum, values = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if len(values) != 8 * self._size or hashlib.sha256(values).digest() != checksum:
            return None
        return np.frombuffer(values, "<i8")

    def write(self, lengths: Indices) -> None:
        """A failure costs only the next start's time, so it stops nothing."""
        values = lengths.astype("<i8", copy=False).data
        partial = self.path.with_suffix(f".{secrets.token_hex(4)}.partial")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                hold(file)
                file.writelines([hashlib.sha256(values).digest(), values])
                file.flush()
                partial.replace(self.path)
        except OSError as error:
            logger.warning("The measured lengths cannot be kept: %s. Free space, or set --cache-dir.", error)
            with suppress(OSError):
                partial.unlink()
