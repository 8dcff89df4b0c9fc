"""Text in Parquet shards, tokenized and packed: by batchwire, by `datasets`, and the tokenizer alone."""

import multiprocessing
import os
import time
from functools import partial
from itertools import chain

import numpy as np
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from tests.benchmarks.contenders.base import peer
from tests.benchmarks.contenders.epochs import Epochs, Served, TextEpochs
from tests.benchmarks.corpora import END_OF_TEXT, ROW, ROWS, gpt2, shard_files
from tests.benchmarks.processes import scratch
from tests.benchmarks.results import CPUS
from tests.benchmarks.servers import PACKED_TOKENS

_inherited = {}  # By forked processes.


class Batchwire(Served, TextEpochs):
    flags, batch_size = PACKED_TOKENS, ROWS


class _Packed(IterableDataset):
    """Batches cut from the documents laid end to end, which is the cheapest packing."""

    def __init__(self, documents, tokenizer, at_once):
        self.documents, self.tokenizer, self.at_once = documents, tokenizer, at_once
        self.epoch = 0

    def __iter__(self):
        # `iter` gives Arrow tables, which is quickest, but it does not divide the shards among workers.
        worker, left = get_worker_info(), np.empty(0, np.int64)
        documents = self.documents.shard(worker.num_workers, worker.id, contiguous=False)
        documents.set_epoch(self.epoch)
        self.epoch += 1
        for table in documents.iter(self.at_once):
            encodings = self.tokenizer.encode_batch_fast(table["text"].to_pylist())
            ids = np.fromiter(chain.from_iterable((*one.ids, END_OF_TEXT) for one in encodings), np.int64)
            left = np.concatenate([left, ids])
            while len(left) >= ROWS * ROW:
                yield left[: ROWS * ROW].reshape(ROWS, ROW)
                left = left[ROWS * ROW :]
        yield np.pad(left, (0, -len(left) % ROW), constant_values=END_OF_TEXT).reshape(-1, ROW)


def _as_it_is(batch):
    return batch


class Datasets(TextEpochs):
    package = "datasets"

    def __init__(self, *arguments, **options):
        os.environ.update(HF_DATASETS_CACHE=str(scratch() / "datasets"), HF_HUB_OFFLINE="1")
        self._datasets = peer("datasets")
        self._datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # Or each epoch ends in a sleep of 5 s.
        super().__init__(*arguments, **options)

    def settings(self):
        return [
            *({"workers": count, "documents_at_once": 64} for count in self.workers),
            {"workers": self.workers[0], "documents_at_once": 16 if self.first_only else 256},
        ]

    def prepare(self, corpus, workers, documents_at_once):
        files = list(map(str, shard_files(self.folders[corpus])))
        documents = self._datasets.load_dataset("parquet", data_files=files, split="train", streaming=True)
        documents = documents.shuffle(seed=0, buffer_size=self.windows[corpus] // workers).with_format("arrow")
        loader = DataLoader(
            _Packed(documents, gpt2(), documents_at_once),
            batch_size=None,
            collate_fn=_as_it_is,
            num_workers=workers,
            prefetch_factor=16,
            persistent_workers=not self.first_only,
        )

        def epoch(seed):
            for ids in loader:
                yield {"input_ids": torch.from_numpy(ids)}

        return epoch


def _encode(corpus, at_once, with_sum, start):
    encodings = _inherited["tokenizer"].encode_batch_fast(_inherited[corpus][start : start + at_once])
    return sum(map(len, encodings)), sum(sum(one.ids) for one in encodings) if with_sum else 0


class TokenizerAlone(Epochs):
    """A process for each core, with the texts already in memory. The ids are counted, and never leave the tokenizer."""

    package = "tokenizers"

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        _inherited["tokenizer"] = gpt2()
        for corpus, folder in self.folders.items():
            _inherited[corpus] = pq.read_table(shard_files(folder), use_threads=False)["text"].to_pylist()
        self._pool = self.owned.enter_context(multiprocessing.get_context("fork").Pool(CPUS))

    def settings(self):
        return [{"documents_at_once": 16}, {"documents_at_once": 64}]

    def totals(self, corpus, documents_at_once=64, with_sum=True):
        """The number of tokens and the sum of their ids."""
        starts = range(0, len(_inherited[corpus]), documents_at_once)
        parts = self._pool.map(partial(_encode, corpus, documents_at_once, with_sum), starts, chunksize=4)
        return [sum(column) for column in zip(*parts, strict=True)]

    def turn(self, setting, seconds, load=None):
        began = time.perf_counter()
        tokens, _ = self.totals(load or next(iter(self.folders)), **setting, with_sum=False)
        seconds = time.perf_counter() - began
        return {"tokens": tokens, "seconds": seconds, "rate": tokens / (ROW * ROWS) / seconds}
