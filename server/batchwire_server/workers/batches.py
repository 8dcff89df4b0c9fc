"""Computing the batch at a position. Streams, resumes, retries and previews all come through here."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from batchwire.errors import BatchwireError, DataError
from batchwire.wire.encode import Piece, encode_batch, encode_flat
from batchwire_server.collate.flat import FlatBatches
from batchwire_server.sampling.plan import Draws
from batchwire_server.workers.jobs import MAX_BAD_RUN, Made, MakeBatches, name_batch, name_indices
from batchwire_server.workers.loading import USER_FAILURES, Loading, Skip, Skipped
from batchwire_server.workers.preview import preview_json
from batchwire_server.workers.stacking import Lend

# A job is sized to some milliseconds from past cost. Where it turns out far larger, the rest is handed back.
_JOB_SECONDS = 0.1
_JOB_BYTES = 8 * 2**20

Write = Callable[[Sequence[Piece]], int]  # Copies the pieces at once, and returns the bytes written so far.
_Frames = Iterator[tuple[Sequence[Piece], int]]  # Each batch, and the samples in it.


def make_batches(loading: Loading, job: MakeBatches, write: Write, max_bytes: int, lend: Lend | None = None) -> Made:
    made = Made()
    started = time.perf_counter()
    if loading.flat is None or job.preview is not None:
        frames = _collated(loading, job, made, max_bytes, lend)
    else:
        frames = _gathered(loading.flat, job, max_bytes)
    try:
        for pieces, samples in frames:
            made.ends.append(written := write(pieces))
            made.count += 1
            made.samples += samples
            if written > _JOB_BYTES or time.perf_counter() - started > _JOB_SECONDS:
                break
    except BatchwireError as error:
        made.error = error
    made.seconds = time.perf_counter() - started
    return made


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


def _collated(loading: Loading, job: MakeBatches, made: Made, max_bytes: int, lend: Lend | None) -> _Frames:
    loading.begin(job.epoch)
    for draws in job.batches:
        loading.seed(job.seed, job.epoch, draws.position)
        samples, skipped = loading.load(draws.indices)
        indices, repeated = draws.indices, draws.repeated
        if skipped:
            bad = {one.place for one in skipped}
            indices = [index for place, index in enumerate(indices) if place not in bad]
            repeated = min(repeated, len(indices))
        if skipped and not samples:
            if made.count or job.spares is None:
                made.needs_spares = True
                return
            samples, indices = _first_loadable(loading, job, draws, skipped)
            repeated = 1
        header = _header(draws, indices, repeated, skipped)
        pieces = _encode(
            loading, job, draws, header, loading.collate(samples, indices, None if job.preview else lend), max_bytes
        )
        if skipped:
            made.skipped += [(one.sample, one.reason) for one in skipped]
            made.shortened.add(draws.step)
        yield pieces, len(indices)


def _unsendable(job: MakeBatches, draws: Draws, error: BatchwireError) -> BatchwireError:
    return type(error)(f"Cannot send {name_batch(job.dataset, job.epoch, draws)}: {error}")


def _encode(
    loading: Loading, job: MakeBatches, draws: Draws, header: dict[str, Any], batch: Any, max_bytes: int
) -> Sequence[Piece]:
    try:
        if job.preview is not None:
            place = {"dataset": job.dataset, "epoch": job.epoch, "skipped": [], "repeated": 0, **header}
            return [preview_json(place, batch, loading.pipeline, job.preview)]
        return encode_batch(batch, header, job.encodings, max_bytes)
    except BatchwireError as error:
        raise _unsendable(job, draws, error) from None
    except USER_FAILURES as error:  # A container may run code of its own as it is read.
        raise loading.failure(f"Reading the batch of samples {name_indices(draws.indices)}", error) from None


def _first_loadable(loading: Loading, job: MakeBatches, draws: Draws, skipped: Skipped) -> tuple[Any, list[int]]:
    """Dropping the step instead would put this rank out of step with the others."""
    assert job.spares is not None
    for index in job.spares[:MAX_BAD_RUN]:
        samples, failed = loading.load([index])
        if not failed:
            return samples, [index]
    _, index, reason = skipped[0]
    raise DataError(
        f"Nothing in {name_batch(job.dataset, job.epoch, draws)} can be loaded, nor any of the "
        f"{len(job.spares):,} draws after it. Sample {index} {reason}"
    )
