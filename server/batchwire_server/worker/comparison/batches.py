"""The comparison of one served batch: with the real loader's, and with what an earlier load of the target gave."""

import io
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from batchwire.errors import BatchwireError, DataError
from batchwire.wire.codec.decode import build_batch, decode_arrays
from batchwire.wire.messages import Batch, parse_batch
from batchwire.wire.reader import FrameReader
from batchwire_server.caching.samples import unused
from batchwire_server.ipc.jobs import BatchResult, Comparison, Difference, MakeBatches, name_job
from batchwire_server.ipc.slots import Inline
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.worker.batches import Write
from batchwire_server.worker.comparison.own_loader import own_batches, own_iteration, stock_loader
from batchwire_server.worker.comparison.values import differences

_MAX_DIFFERENCES = 1000  # Of each sort in one batch: a list of token ids may differ in every place.
_REMAKES = 2  # With one, a change that undoes itself, such as a flip in place, would look the same both times.

Serve = Callable[[MakeBatches, Write], BatchResult]


def repeat_batch(serve: Serve, job: MakeBatches, earlier: bytes) -> list[str]:
    """The paths at which the batch differs from an earlier frame of it."""
    return _unsteady(earlier, _frame(serve, job))


def compare_batch(fetcher: Fetcher, serve: Serve, job: MakeBatches) -> Comparison:
    try:
        frame = _frame(serve, job)
        # The real loader skips nothing, so both are given the samples that load.
        while (message := _message(frame)).skipped:
            job = replace(job, batches=[job.batches[0]._replace(indices=message.indices)])
            frame = _frame(serve, job)
    except BatchwireError as error:
        return Comparison(failure=str(error))
    served, loader = _built(frame), fetcher.pipeline.defaults.loader
    try:
        found = _against(fetcher, stock_loader(fetcher) if loader is None else loader, job, served)
    except DataError:
        if (remade := _remade(serve, job, frame)) != Comparison():  # The second use failed, whoever made it.
            return remade
        raise
    if all(one.harmless for one in found):
        return Comparison(differences=found)
    if (method := own_iteration(loader)) is not None:
        anyway = set(_against(fetcher, stock_loader(fetcher), job, served))
        found = [one if one in anyway else one._replace(method=method) for one in found]
    return replace(_remade(serve, job, frame), differences=found)


def _against(fetcher: Fetcher, loader: Any, job: MakeBatches, served: Any) -> list[Difference]:
    with unused():
        batches = own_batches(fetcher, loader, job)
    if len(batches) != 1:
        return [Difference("batch", "length", "several batches" if batches else "no batch", "one")]
    return _some(differences(batches[0], served))


def _some(found: Iterator[Difference]) -> list[Difference]:
    """Those that are harmless do not count against the limit, or they could hide one that is not."""
    harmless: list[Difference] = []

    def harmful() -> Iterator[Difference]:
        for one in found:
            if not one.harmless:
                yield one
            elif len(harmless) < _MAX_DIFFERENCES:
                harmless.append(one)

    return [*islice(harmful(), _MAX_DIFFERENCES), *harmless]


def _remade(serve: Serve, job: MakeBatches, frame: bytes) -> Comparison:
    try:
        return Comparison(unsteady=[path for _ in range(_REMAKES) for path in repeat_batch(serve, job, frame)])
    except BatchwireError as error:
        return Comparison(failure=str(error))


def _unsteady(first: bytes, second: bytes) -> list[str]:
    if first == second:
        return []
    if _message(first).indices != _message(second).indices:
        return ["batch"]
    return [one.path for one in _some(differences(_built(first), _built(second))) if not one.harmless]


def _frame(serve: Serve, job: MakeBatches) -> bytes:
    output = Inline()
    result = serve(job, output.write)
    if not result.count:
        raise result.error or DataError(f"Nothing in {name_job(job)} could be loaded.")
    return bytes(output.data)


def _message(frame: bytes) -> Batch:
    return parse_batch(FrameReader(io.BytesIO(frame).readinto).read())


def _built(frame: bytes) -> Any:
    message = _message(frame)
    return build_batch(message, decode_arrays(message))
