"""Computing the batch at a position. Streams, resumes, retries and previews all come through here."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from batchwire.errors import BatchwireError, DataError
from batchwire.wire.codec.encode import Piece, encode_batch, encode_flat
from batchwire_server.collate.flat import FlatBatches
from batchwire_server.ipc.jobs import MAX_BAD_RUN, BatchResult, MakeBatches, name_batch, name_indices
from batchwire_server.pipeline.fetcher import USER_FAILURES, Fetcher, Skip, Skipped
from batchwire_server.sampling.plan import Draws
from batchwire_server.worker.preview.document import preview_json
from batchwire_server.worker.stacking import Lend

# A job is sized to some milliseconds from past cost. Where it turns out far larger, the rest is handed back.
_JOB_SECONDS = 0.1
_JOB_BYTES = 8 * 2**20

Write = Callable[[Sequence[Piece]], int]  # Copies the pieces at once, and returns the bytes written so far.
_Frames = Iterator[tuple[Sequence[Piece], int]]  # Each batch, and the samples in it.


def make_batches(
    fetcher: Fetcher, job: MakeBatches, write: Write, max_bytes: int, lend: Lend | None = None
) -> BatchResult:
    result = BatchResult()
    started = time.perf_counter()
    if fetcher.flat is None or job.preview is not None:
        frames = _collated(fetcher, job, result, max_bytes, lend)
    else:
        frames = _gathered(fetcher.flat, job, max_bytes)
    try:
        for pieces, samples in frames:
            result.ends.append(written := write(pieces))
            result.count += 1
            result.samples += samples
            if written > _JOB_BYTES or time.perf_counter() - started > _JOB_SECONDS:
                break
    except BatchwireError as error:
        result.error = error
    result.seconds = time.perf_counter() - started
    return result


def _header(draws: Draws, indices: list[int], repeated: int, skipped: Sequence[Skip] = ()) -> dict[str, Any]:
    header: dict[str, Any] = {"step": draws.step, "consumed": draws.consumed, "indices": indices}
    if skipped or repeated:
        header.update(skipped=[one.sample for one in skipped], repeated=repeated)
    return header


def _gathered(flat: FlatBatches, job: MakeBatches, max_bytes: int) -> _Frames:
    for draws, leaves in zip(job.batches, flat.gather([draws.indices for draws in job.batches]), strict=True):
        try:
            pieces = encode_flat(
                flat.keys, leaves, _header(draws, draws.indices, draws.repeated), job.encodings, max_bytes
            )
        except BatchwireError as error:
            raise _unsendable(job, draws, error) from None
        yield pieces, len(draws.indices)


def _collated(fetcher: Fetcher, job: MakeBatches, result: BatchResult, max_bytes: int, lend: Lend | None) -> _Frames:
    fetcher.begin(job.epoch)
    for draws in job.batches:
        fetcher.seed(job.seed, job.epoch, draws.position)
        samples, skipped = fetcher.load(draws.indices)
        indices, repeated = draws.indices, draws.repeated
        if skipped:
            bad = {one.place for one in skipped}
            indices = [index for place, index in enumerate(indices) if place not in bad]
            repeated = min(repeated, len(indices))
        if skipped and not samples:
            if result.count or job.spares is None:
                result.needs_spares = True
                return
            samples, indices = _first_loadable(fetcher, job, draws, skipped)
            repeated = 1
        header = _header(draws, indices, repeated, skipped)
        pieces = _encode(
            fetcher, job, draws, header, fetcher.collate(samples, indices, None if job.preview else lend), max_bytes
        )
        if skipped:
            result.skipped += [(one.sample, one.reason) for one in skipped]
            result.shortened.add(draws.step)
        yield pieces, len(indices)


def _unsendable(job: MakeBatches, draws: Draws, error: BatchwireError) -> BatchwireError:
    return type(error)(f"Cannot send {name_batch(job.dataset, job.epoch, draws)}: {error}")


def _encode(
    fetcher: Fetcher, job: MakeBatches, draws: Draws, header: dict[str, Any], batch: Any, max_bytes: int
) -> Sequence[Piece]:
    try:
        if job.preview is not None:
            place = {"dataset": job.dataset, "epoch": job.epoch, "skipped": [], "repeated": 0, **header}
            return [preview_json(place, batch, fetcher.pipeline, job.preview)]
        return encode_batch(batch, header, job.encodings, max_bytes)
    except BatchwireError as error:
        raise _unsendable(job, draws, error) from None
    except USER_FAILURES as error:  # A container may run code of its own as it is read.
        raise fetcher.failure(f"Reading the batch of samples {name_indices(draws.indices)}", error) from None


def _first_loadable(fetcher: Fetcher, job: MakeBatches, draws: Draws, skipped: Skipped) -> tuple[Any, list[int]]:
    """Dropping the step instead would put this rank out of step with the others."""
    assert job.spares is not None
    for index in job.spares[:MAX_BAD_RUN]:
        samples, failed = fetcher.load([index])
        if not failed:
            return samples, [index]
    _, index, reason = skipped[0]
    raise DataError(
        f"Nothing in {name_batch(job.dataset, job.epoch, draws)} can be loaded, nor any of the "
        f"{len(job.spares):,} draws after it. Sample {index} {reason}"
    )
