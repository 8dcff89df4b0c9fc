"""Writing shards, and reading streamed sources with no server."""

import io
import tarfile
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from batchwire_server.pipeline.streams.sharded import BadRecord


def parquet(rows, metadata=None, **options):
    table = rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows, metadata=metadata)
    pq.write_table(table, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def tar(members, tar_format=tarfile.PAX_FORMAT):
    """`members` are pairs of a name and its bytes or text. `None` makes a folder."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=tar_format) as archive:
        for name, content in members:
            data, header = content.encode() if isinstance(content, str) else content, tarfile.TarInfo(name)
            header.type, header.size = (tarfile.DIRTYPE, 0) if data is None else (tarfile.REGTYPE, len(data))
            archive.addfile(header, io.BytesIO(data or b""))
    return buffer.getvalue()


def picture(seed, size=(24, 16), kind="JPEG"):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    Image.fromarray(pixels).save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def records(dataset, cuts=lambda size: ()):
    """All records, with each shard cut at `cuts(size)`."""
    return [
        record
        for at, shard in enumerate(dataset.shards)
        for start, stop in pairwise([0, *sorted(cuts(shard.size)), shard.size])
        for record in dataset.read(at, start, stop)
    ]


def faults(dataset):
    return [record.message for record in records(dataset) if isinstance(record, BadRecord)]


def streamed(pipeline):
    """The samples of the good records."""
    dataset = pipeline.dataset
    good = [record.data for record in records(dataset) if not isinstance(record, BadRecord)]
    return list(map(dataset.load, dataset.prepare(good)))


def streamed_texts(pipeline):
    return [bytes(sample["input_ids"].tolist()).decode() for sample in streamed(pipeline)]


def exactly(samples):
    """Samples in a form whose equality covers keys' order, types and shapes."""
    return [
        [(key, type(value), np.asarray(value).dtype, np.asarray(value).tolist()) for key, value in sample.items()]
        for sample in samples
    ]
