"""Digests of one fixed batch's fields, to tell whether two servers or workers would make the same batches.

Unlike the fingerprint they cover the collate function, and no checkpoint stores them. A field that fails or does not
repeat itself is left out, and only fields that both sides have are compared.
"""

from itertools import islice

from batchwire.errors import DataError
from batchwire.wire.codec.fields import flatten
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.sampling.keys import digest
from batchwire_server.worker.fingerprint import content, probe_indices, repeatable

_MAX_FIELDS = 32


def probe_digests(fetcher: Fetcher) -> dict[str, str]:
    (fields,) = repeatable(lambda: [_fields(fetcher)])
    return dict(islice(fields.items(), _MAX_FIELDS))


def _fields(fetcher: Fetcher) -> dict[str, str]:
    """Of the probe samples as one batch or, where they make none, as a batch each."""
    indices = probe_indices(len(fetcher.dataset))
    if not fetcher.unbatched and (together := _batch(fetcher, indices)):
        return together
    return {f"{path} of {index}": value for index in indices for path, value in _batch(fetcher, [index]).items()}


def _batch(fetcher: Fetcher, indices: list[int]) -> dict[str, str]:
    try:
        fetcher.seed(0, 0, 0)
        samples, skipped = fetcher.load(indices)
        if skipped or not indices:
            return {}
        batch = fetcher.collate(samples, indices)
    except DataError:
        return {}
    return {
        path: digest(f"{getattr(leaf, 'dtype', '')}{content(leaf)}".encode(errors="replace"))
        for path, leaf in flatten(batch)
    }
