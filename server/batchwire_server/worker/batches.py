"""The making of the batch at a position. Streams, resumes, retries and previews all come through here."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from batchwire.errors import BatchwireError, DataError
from batchwire.wire.bundles import Bundler
from batchwire.wire.codec.encode import Piece, encode_batch, encode_flat
from batchwire.wire.codec.palettes import Palettes
from batchwire.wire.frames import BUNDLES, RAGGED
from batchwire.wire.messages import batch_entries
from batchwire_server.collate.flat import FlatBatches, from_columns, from_pairs
from batchwire_server.collate.image_rows import ImageRows
from batchwire_server.collate.padding import pad_collate
from batchwire_server.faults import CollationError
from batchwire_server.ipc.jobs import MAX_BAD_RUN, BatchResult, MakeBatches, name_batch
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.pipeline.fetcher import USER_FAILURES, Fetcher
from batchwire_server.pipeline.torch_internals import Reserve
from batchwire_server.sampling.plan import Draws, name_indices
from batchwire_server.sources.simple import SimpleDataset
from batchwire_server.sources.tables.dataset import CachedDataset
from batchwire_server.transforms.holdout import Side
from batchwire_server.worker.palette_work import Scratch, palettes_of
from batchwire_server.worker.preview.document import preview_json
from batchwire_server.worker.ragged_bundles import ragged_bundles

# A job is sized to some milliseconds from past cost. Where it turns out far larger, the rest is handed back.
_JOB_SECONDS = 0.1
_JOB_BYTES = 8 * 2**20

Write = Callable[[Sequence[Piece]], int]  # Copies the pieces at once, and returns the bytes written so far.
_Frames = Iterator[tuple[Sequence[Piece], int, int]]  # What to write, and the batches and the samples that are done.


def flat_batches(pipeline: Pipeline) -> FlatBatches | None:
    """For a pipeline that runs no user code: its batches as gathers, with no seeding and no sample objects.

    Call it before workers fork, so that they share any copy that it makes.
    """
    dataset, defaults = pipeline.dataset, pipeline.defaults
    if pipeline.reseed or defaults.init_hooks or defaults.unbatched:
        return None
    if type(dataset) is SimpleDataset and pipeline.collate_fn is pad_collate:
        return from_pairs(dataset.__getitems__(range(len(dataset))))
    dataset, chosen = (dataset.dataset, dataset.indices) if type(dataset) is Side else (dataset, None)
    if type(dataset) is CachedDataset and (stored := dataset.stored_columns()) is not None:
        flat = from_columns(stored, pipeline.collate_fn)
        return flat and replace(flat, chosen=chosen)
    return None


def make_batches(
    fetcher: Fetcher,
    flat: FlatBatches | None,
    job: MakeBatches,
    write: Write,
    max_bytes: int,
    reserve: Reserve | None = None,
) -> BatchResult:
    result = BatchResult()
    started = time.perf_counter()
    bundler = Bundler(max_bytes) if BUNDLES in job.encodings and len(job.batches) > 1 else None
    palettes = palettes_of(fetcher) if job.palette else None
    if flat is None or job.preview is not None:
        frames = _collated(fetcher, job, result, max_bytes, reserve, palettes, bundler)
    else:
        frames = _gathered(flat, job, max_bytes, palettes, bundler)
    try:
        for pieces, count, samples in frames:
            result.ends.append(written := write(pieces))
            result.count += count
            result.samples += samples
            if palettes and palettes.failing:
                result.unfit += count
            is_long = written > _JOB_BYTES or time.perf_counter() - started > _JOB_SECONDS
            if is_long if job.exactly is None else result.count >= job.exactly:
                break
    except BatchwireError as error:
        # Its frames refer to the result. That cycle would keep the samples and the slots while the worker is idle.
        error.__traceback__ = error.__context__ = error.__cause__ = None
        result.error = error
    if bundler is not None:
        write(bundler.flush())
    result.seconds = time.perf_counter() - started
    return result


def _gathered(
    flat: FlatBatches, job: MakeBatches, max_bytes: int, palettes: Palettes | None, bundler: Bundler | None
) -> _Frames:
    if bundler is not None and RAGGED in job.encodings and (bundles := ragged_bundles(flat, job.batches, max_bytes)):
        for frame, batches in bundles:
            yield frame, len(batches), sum([len(draws.indices) for draws in batches])
        return
    for draws, leaves in zip(job.batches, flat.gather([draws.indices for draws in job.batches]), strict=True):
        header = batch_entries(draws.step, draws.consumed, draws.indices, (), draws.repeated)
        try:
            pieces = encode_flat(flat.keys, leaves, header, job.encodings, max_bytes, palettes, bundler)
        except BatchwireError as error:
            raise _unsendable(job, draws, error) from None
        yield pieces, 1, len(draws.indices)


def _collated(
    fetcher: Fetcher,
    job: MakeBatches,
    result: BatchResult,
    max_bytes: int,
    reserve: Reserve | None,
    palettes: Palettes | None,
    bundler: Bundler | None,
) -> _Frames:
    fetcher.begin(job.epoch)
    for draws in job.batches:
        into = None if job.preview else Scratch().reserve if palettes and palettes.fitting else reserve
        made = fetcher.seeded(job.seed, job.epoch, draws.position, _load, fetcher, job, draws, not result.count, into)
        if made is None:
            result.needs_substitutes = True
            return
        batch, samples, indices, skipped, repeated = made
        header = batch_entries(draws.step, draws.consumed, indices, [index for index, _ in skipped], repeated)
        pieces = _encode(fetcher, job, draws, header, batch, samples, max_bytes, palettes, bundler)
        if skipped:
            result.skipped += skipped
            result.shortened.add(draws.step)
        yield pieces, 1, len(indices)


def _load(
    fetcher: Fetcher, job: MakeBatches, draws: Draws, is_first: bool, reserve: Reserve | None
) -> tuple[Any, Sequence[Any], list[int], list[tuple[int, str]], int] | None:
    """The batch, its samples for a preview, its indices, those skipped, and how many are repeats.

    `None` where it needs substitutes.
    """
    with ImageRows(len(draws.indices), reserve):
        samples, indices, skipped = fetcher.fetch(draws.indices)
        repeated = min(draws.repeated, len(indices))
        if skipped and not samples:
            if not is_first or job.substitutes is None:
                return None
            samples, indices = _first_loadable(fetcher, job, draws, *skipped[0])
            repeated = 1
        # A copy, since a collate function may sort its list.
        kept = list(samples) if job.preview and isinstance(samples, list | tuple) else ()
        return fetcher.collate(samples, indices, reserve), kept, indices, skipped, repeated


def _unsendable(job: MakeBatches, draws: Draws, error: BatchwireError) -> BatchwireError:
    kind = CollationError if isinstance(error, DataError) else type(error)
    return kind(f"Cannot send {name_batch(job.dataset, job.epoch, draws)}: {error}")


def _encode(
    fetcher: Fetcher,
    job: MakeBatches,
    draws: Draws,
    header: dict[str, Any],
    batch: Any,
    samples: Sequence[Any],
    max_bytes: int,
    palettes: Palettes | None,
    bundler: Bundler | None,
) -> Sequence[Piece]:
    try:
        if job.preview is not None:
            place = {"dataset": job.dataset, "epoch": job.epoch, "skipped": [], "repeated": 0, **header}
            return [preview_json(place, batch, fetcher.pipeline, job.preview, samples)]
        return encode_batch(batch, header, job.encodings, max_bytes, palettes, bundler)
    except BatchwireError as error:
        raise _unsendable(job, draws, error) from None
    except USER_FAILURES as error:  # A container may run code of its own as it is read.
        raise fetcher.failure(
            f"Reading the batch of samples {name_indices(draws.indices)}", error, CollationError
        ) from None


def _first_loadable(fetcher: Fetcher, job: MakeBatches, draws: Draws, bad: int, reason: str) -> tuple[Any, list[int]]:
    """Dropping the step instead would put this rank out of step with the others."""
    assert job.substitutes is not None
    for index in job.substitutes[:MAX_BAD_RUN]:
        samples, _, failed = fetcher.fetch([index])
        if not failed:
            return samples, [index]
    raise DataError(
        f"Nothing in {name_batch(job.dataset, job.epoch, draws)} can be loaded, nor any of the "
        f"{len(job.substitutes):,} draws after it. Sample {bad} {reason}"
    )
