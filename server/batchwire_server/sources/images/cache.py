"""The cache of an image folder's decoded pixels."""

import copy
import logging
import os
import struct
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import ImageFile, features
from PIL import __version__ as pillow_version

from batchwire.errors import SettingsError
from batchwire_server.caching.store import SampleStore
from batchwire_server.sampling.keys import digest
from batchwire_server.sources.images.decoder import Decoded, ImageDecoder, Stored
from batchwire_server.sources.images.listing import Listing

_FORMAT = 1  # To be raised when `ImageDecoder.repeatable` gives other pixels.
_HEADER = struct.Struct("<6I")  # The height and the width of the pixels that follow, and `Stored`.
_CODECS = ("jpg", "libjpeg_turbo", "webp", "avif", "libtiff")
# A file that is written twice within one tick of its disk's clock keeps its times, so it is kept only after this long.
_FINE_TICK_NS, _COARSE_TICK_NS, _SECOND_NS = 50_000_000, 2_050_000_000, 1_000_000_000

_log = logging.getLogger("batchwire")


class ImageCache:
    """Gives what `decoder.pixels` gives, and keeps the repeatable half. Each use checks that the file is the same."""

    def __init__(self, decoder: ImageDecoder, listing: Listing, source: str, cache_dir: Path) -> None:
        """`source` is the folder or URL, by which a later listing replaces this one's samples."""
        self._decoder, self._listing, self._place = decoder, listing, (source, cache_dir)
        codecs = [features.version(name) for name in _CODECS if name in features.get_supported()]
        facts = _FORMAT, pillow_version, codecs, decoder.repeatable_options, str(listing.root)
        self._store = SampleStore(
            cache_dir,
            name=Path(source).name,
            origin=f"images {decoder.repeatable_options} {source}",
            identity=digest(ascii(facts).encode(), listing.paths),
            size=len(listing),
        )
        _log.info("%s: %s.", self._store.name, self._store.summary())

    def for_decoder(self, decoder: ImageDecoder) -> "ImageCache":
        """The cache of the same files under other options. It shares the store, if that keeps the same pixels."""
        if decoder.repeatable_options != self._decoder.repeatable_options:
            return ImageCache(decoder, self._listing, *self._place)
        other = copy.copy(self)
        other._decoder = decoder
        return other

    def pixels(self, index: int) -> torch.Tensor:
        path = self._listing.path(index)
        # A bad file takes the plain way, so that it fails with the same words and after the same random draws.
        if (decoded := self._decoded(index, path)) is None:
            return self._decoder.pixels(path)
        return self._decoder.finish(decoded, path)

    def _decoded(self, index: int, path: str) -> Decoded | None:
        if (stamp := _stamp(path)) is None:
            return None
        if (record := self._store.get(index, stamp)) is not None:
            height, width, *stored = _HEADER.unpack_from(record)
            return Decoded(np.ndarray((height, width, 3), np.uint8, record, _HEADER.size), Stored(*stored))
        if self._store.is_full:
            return None
        try:
            pixels, stored_as = decoded = self._decoder.repeatable(path)
        except SettingsError:
            return None
        if _stamp(path) == stamp:
            self._store.put(index, [_HEADER.pack(*pixels.shape[:2], *stored_as), pixels.reshape(-1).data], stamp)
        return decoded


def _stamp(path: str) -> bytes | None:
    """Differs once the file has been written or replaced. `None` if it cannot be read, or has only just changed."""
    with suppress(OSError):
        # NFS asks its server when a file is opened, and may answer `stat` from memory for a minute.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            status = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        tick = _FINE_TICK_NS if status.st_ctime_ns % _SECOND_NS else _COARSE_TICK_NS
        if abs(time.time_ns() - status.st_ctime_ns) > tick:
            # The inode tells files apart that a moved folder or a changed link has exchanged.
            stamp = b"%d %d %d %d" % (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            # Code that is served beside the folder may set this at any time. Pillow then fills in what a file lacks.
            return stamp + b" lenient" if ImageFile.LOAD_TRUNCATED_IMAGES else stamp
    return None
