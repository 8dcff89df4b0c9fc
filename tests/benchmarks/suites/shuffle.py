"""How well a stream shuffles a corpus that is sorted by class, and the memory that it takes, by `shuffle_mb`."""

import numpy as np
import pyarrow as pa

from batchwire import RemoteLoader
from tests.benchmarks import corpora
from tests.benchmarks.processes import peak_memory_mb
from tests.benchmarks.results import Result, number, require
from tests.benchmarks.servers import serving, shards_in

_SHARDS, _CLASSES, _BATCH = 64, 1000, 64
_RANKS = 8  # One is read, so every eighth batch of the epoch is looked at.


def _sorted_corpus(megabytes):
    """Shards of one text, in row groups of 1 MB, whose documents are numbered from the first shard to the last."""
    folder, texts = corpora.made("sorted"), pa.array(corpora.documents(megabytes * 2**20, 0))
    for shard in range(_SHARDS):
        positions = np.arange(len(texts), dtype=np.float32) + shard * len(texts)
        columns = {"text": texts, "position": positions}
        corpora.write_parquet(folder / f"{shard:05}.parquet", columns, groups=max(2, round(megabytes)))
    return folder, _SHARDS * len(texts)


def quality(batches, total):
    """Of batches of positions in the files: the mean classes and shards in one, and the rank correlation with time."""
    distinct = [np.mean([len(set(batch * parts // total)) for batch in batches]) for parts in (_CLASSES, _SHARDS)]
    ranks = np.concatenate(batches).argsort().argsort()
    return [*map(float, distinct), float(np.corrcoef(ranks, np.arange(len(ranks)))[0, 1])]


def _positions(url):
    options = {"batch_size": _BATCH, "shuffle": True, "seed": 0, "rank": 0, "world_size": _RANKS, "retry_for": 0}
    with RemoteLoader(url, "shards", drop_last=True, **options) as loader:
        return [batch["labels"].numpy().astype(np.int64) for batch in loader]


def shuffle(options):
    folder, total = _sorted_corpus(0.2 if options.quick else 12)
    title = f"{corpora.stored_bytes(folder) / 1e6:,.0f} MB of Parquet text in {_SHARDS} shards, sorted by 1,000 classes"
    columns = ["order", "classes in a batch of 64", "shards in it", "rank correlation", "peak server memory, MB"]
    result = Result(title, columns)

    def add(order, batches, memory=None):
        classes, shards, correlation = quality(batches, total)
        result.figures[order] = {"classes": classes, "shards": shards, "correlation": correlation, "memory": memory}
        result.rows.append(
            [order, number(classes), number(shards), f"{correlation:.2f}", number(memory) if memory else ""]
        )

    def sampled(order):
        return list(order[: total - total % _BATCH].reshape(-1, _BATCH)[::_RANKS])

    add("as in the files", sampled(np.arange(total)))
    flags = ["--stream", "--text", "text", "--label", "position", "--label-kind", "float"]
    for megabytes in (1,) if options.quick else (4, 16, 64, 256):
        with serving([shards_in(folder), *flags, "--shuffle-mb", megabytes]) as (server,):
            batches, memory = peak_memory_mb(server.family(), lambda: _positions(server.url))
        seen = np.concatenate(batches)
        require(len(batches) == total // (_BATCH * _RANKS), f"The epoch had {len(batches):,} steps.")
        require(len(set(seen)) == len(seen), "A document came twice.")
        add(f"`shuffle_mb` {megabytes}", batches, memory)
    add("a full shuffle", sampled(np.random.default_rng(0).permutation(total)))
    return result
