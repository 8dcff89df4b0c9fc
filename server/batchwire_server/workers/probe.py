"""A digest of one fixed batch, to tell whether two servers or workers would make the same batches.

Unlike the fingerprint it covers the collate function, and no checkpoint stores it.
"""

from batchwire.errors import DataError
from batchwire_server.sampling.keys import digest
from batchwire_server.workers.fields import flatten
from batchwire_server.workers.fingerprint import content, probe_indices
from batchwire_server.workers.loading import Loading


def probe_digest(loading: Loading) -> str:
    first, second = _fields(loading), _fields(loading)
    # A field that differs under the same seed has randomness of its own, and says nothing about the server.
    stable = [f"{path}={value}" for path, value in first.items() if second.get(path) == value]
    return digest(*(text.encode(errors="replace") for text in stable))


def _fields(loading: Loading) -> dict[str, str]:
    """Of the probe samples as one batch or, where they make none, as a batch each."""
    indices = probe_indices(len(loading.dataset))
    if not loading.unbatched and (together := _batch(loading, indices)):
        return together
    return {f"{index}:{path}": value for index in indices for path, value in _batch(loading, [index]).items()}


def _batch(loading: Loading, indices: list[int]) -> dict[str, str]:
    try:
        loading.seed(0, 0, 0)
        samples, skipped = loading.load(indices)
        batch = None if len(skipped) == len(indices) else loading.collate(samples, indices)
    except DataError:
        return {}
    return {path: f"{getattr(leaf, 'dtype', '')}{content(leaf)}" for path, leaf in flatten(batch)}
