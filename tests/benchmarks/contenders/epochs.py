"""Contenders that stream shards. A turn is a whole epoch, timed from the request, so no read-ahead goes uncounted."""

import time
from contextlib import ExitStack, closing
from importlib import metadata
from itertools import count
from pathlib import Path

import numpy as np

from batchwire import RemoteLoader
from tests.benchmarks.corpora import END_OF_TEXT, ROW, ROWS
from tests.benchmarks.processes import family, settle
from tests.benchmarks.results import CPUS, require
from tests.benchmarks.servers import serving, shards_in


class Epochs:
    """`corpora` has, by name, a folder and the samples that batchwire shuffles together there.

    A turn reads the corpus that its `load` names, or else the first. With `first_only`, it ends at the first batch.
    """

    package = None

    def __init__(self, name, workers, corpora, first_only=False):
        self.workers = [count for count in workers if count >= min(CPUS, max(workers))]
        self.folders = {corpus: Path(folder) for corpus, (folder, _) in corpora.items()}
        self.windows = {corpus: window for corpus, (_, window) in corpora.items()}
        self.first_only, self.owned, self._seeds = first_only, ExitStack(), count(1)
        self._kept = {}

    def settings(self):
        return [{"workers": count} for count in self.workers]

    def prepare(self, corpus, **setting):
        """Does what a run does once, and gives a function from a seed to a generator of one epoch's batches."""
        raise NotImplementedError

    def starts_workers(self, setting):
        """Whether each epoch starts processes. That is no part of a rate, so the clock starts at the first batch."""
        return False

    def tally(self, batches):
        """Figures that tell what came, with `batches` as the number of full ones."""
        raise NotImplementedError

    def version(self):
        return {self.package: metadata.version(self.package)} if self.package else {}

    def check(self, setting):
        """Every turn is checked by its tally."""

    def turn(self, setting, seconds, load=None):
        corpus = load or next(iter(self.folders))
        return self._first_batch(corpus, setting) if self.first_only else self._epoch(corpus, setting)

    def _first_batch(self, corpus, setting):
        began = time.perf_counter()
        epoch = self.prepare(corpus, **setting)
        prepared = time.perf_counter()
        with closing(epoch(next(self._seeds))) as batches:
            first = next(batches)
            now = time.perf_counter()
        self.tally([first])
        return {"rate": 1 / (now - began), "seconds": now - began, "after_preparing": now - prepared}

    def _epoch(self, corpus, setting):
        if (key := repr([corpus, setting])) not in self._kept:
            self._kept[key] = self.prepare(corpus, **setting)
            with closing(self._kept[key](next(self._seeds))) as batches:
                next(batches)  # Starts the workers.
            settle(family())
        began = time.perf_counter()
        with closing(self._kept[key](next(self._seeds))) as batches:
            clock = {}
            figures = self.tally(_clocked(batches, clock))
        seconds = clock["last"] - (clock["first"] if self.starts_workers(setting) else began)
        return {**figures, "seconds": seconds, "rate": figures["batches"] / seconds}

    def close(self):
        self._kept.clear()
        self.owned.close()


def _clocked(batches, clock):
    for batch in batches:
        clock.setdefault("first", time.perf_counter())
        clock["last"] = time.perf_counter()
        yield batch


class TextEpochs(Epochs):
    """A batch is a dict with `input_ids`."""

    def tally(self, batches):
        """Padding and separators are both the end-of-text token, and neither counts."""
        tokens = total = 0
        for batch in batches:
            ids = batch["input_ids"].numpy()
            require(ids.dtype == np.int64 and ids.shape[1] == ROW, f"A batch is {ids.dtype}{list(ids.shape)}.")
            ends = int(np.count_nonzero(ids == END_OF_TEXT))
            tokens, total = tokens + ids.size - ends, total + int(ids.sum()) - ends * END_OF_TEXT
        return {"batches": tokens / (ROW * ROWS), "tokens": tokens, "sum": total}


class Served(Epochs):
    """batchwire, with a ready server for each worker count."""

    package = "batchwire"
    flags, batch_size = (), None

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        command = [*(shards_in(folder, corpus) for corpus, folder in self.folders.items()), *self.flags]
        servers = self.owned.enter_context(serving(*([*command, "--workers", count] for count in self.workers)))
        self._urls = {count: server.url for count, server in zip(self.workers, servers, strict=True)}

    def prepare(self, corpus, workers):
        def epoch(seed):
            options = {"batch_size": self.batch_size, "shuffle": True, "seed": seed, "retry_for": 0}
            with RemoteLoader(self._urls[workers], corpus, **options) as loader:
                yield from loader

        return epoch
