"""The reading of chunks into records, and the preparing of records into rows."""

import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from batchwire.errors import BatchwireError, DataError
from batchwire_server.faults import Reason
from batchwire_server.ipc.shard_jobs import PrepareGroup, Read, ReadChunks
from batchwire_server.pipeline.fetcher import USER_FAILURES, Fetcher
from batchwire_server.pipeline.streams.sharded import BadRecord, DamagedShard, Sharded
from batchwire_server.sampling.keys import Indices
from batchwire_server.sampling.streams.chunks import Chunk
from batchwire_server.worker.batches import Write
from batchwire_server.worker.trials.digests import Digester

_THREADS = 8  # An object store answers each request after tens of milliseconds, and many at once.
_TO_SKIP = 'To leave out what is bad, set on_error="skip" (--on-error skip).'


def read_chunks(fetcher: Fetcher, job: ReadChunks, write: Write) -> list[Read]:
    dataset: Sharded = fetcher.dataset.parts[job.part]
    fetcher.begin(job.epoch)
    read = partial(_read, fetcher, dataset)
    if dataset.is_builtin and len(job.chunks) > 1:
        with ThreadPoolExecutor(_THREADS) as threads:
            found = list(threads.map(read, job.chunks))
    else:
        found = [fetcher.seeded(chunk.seed, job.epoch, 0, read, chunk) for chunk in job.chunks]
    for records, _ in found:
        write(records)
    return [result for _, result in found]


def _read(fetcher: Fetcher, dataset: Sharded, chunk: Chunk) -> tuple[list[bytes], Read]:
    records, skips, weight, check = [], [], 0, 0
    try:
        for record in dataset.read(chunk.shard, chunk.start, chunk.stop):
            if isinstance(record, BadRecord):
                skips.append(_skipped(fetcher, record.message))
                continue
            records.append(record.data)
            weight += record.weight
            # Both ends of a large record: a checksum of every image would cost a twentieth of decoding it.
            check = zlib.crc32(record.data[-1024:], zlib.crc32(record.data[:1024], check))
    except DamagedShard as error:
        # What was read before the fault depends on the sizes of buffers, so none of it is kept.
        return [], Read(_sizes([]), [_skipped(fetcher, str(error))])
    except BatchwireError:
        raise
    except USER_FAILURES as error:
        raise fetcher.failure(f"Reading {dataset.shards[chunk.shard].name}", error) from None
    return records, Read(_sizes(records), skips, weight, check if dataset.is_builtin else _content(dataset, records))


def _content(dataset: Sharded, records: list[bytes]) -> int:
    """A checksum of a few of a user's samples, whose pickles may differ between processes."""
    some = [records[(len(records) - 1) * number // 2] for number in range(3)] if records else []
    found = [Digester()(dataset.peek(record)) for record in some]
    return zlib.crc32(repr([(key, one[key]) for one in found for key in sorted(one) if key.kind == "field"]).encode())


def prepare_group(fetcher: Fetcher, job: PrepareGroup, write: Write) -> Read:
    dataset: Sharded = fetcher.dataset.parts[job.part]
    fetcher.begin(job.epoch)
    try:
        made = fetcher.seeded(job.seed, job.epoch, 0, dataset.prepare, job.records)
    except BatchwireError:
        raise
    except USER_FAILURES as error:
        raise fetcher.failure(f"Preparing samples from {job.names}", error) from None
    bad = [row for row in made if isinstance(row, BadRecord)]
    skips = [_skipped(fetcher, row.message) if row.is_fault else row.message for row in bad]
    write(rows := [row for row in made if not isinstance(row, BadRecord)])
    return Read(_sizes(rows), skips, check=zlib.crc32(b"".join(rows)))


def _skipped(fetcher: Fetcher, message: str) -> str:
    if not fetcher.skips:
        first, gap, rest = message.partition("\n")
        raise DataError(f"{first} {_TO_SKIP}{gap}{rest}") from None
    first, _, rest = message.partition("\n")
    return Reason.of(first[:500], rest.strip())


def _sizes(rows: Sequence[bytes]) -> Indices:
    return np.fromiter(map(len, rows), np.int64, len(rows))
