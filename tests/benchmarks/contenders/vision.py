"""The workload `imagenet` in a DataLoader with torchvision, and from batchwire with and without its caches."""

import os
import shutil
import tempfile
from contextlib import closing
from itertools import islice
from pathlib import Path

from torch.utils.data import DataLoader

from tests.benchmarks import photos
from tests.benchmarks.contenders.base import Contender, peer
from tests.benchmarks.contenders.remote import Batchwire, remote_loader
from tests.benchmarks.processes import scratch
from tests.benchmarks.results import Failed, require
from tests.benchmarks.servers import serving, target


class Torchvision(Contender):
    package = "torchvision"

    def __init__(self, name, workers, decoders=None):
        peer("torchvision")
        from tests.benchmarks.recipes import DECODERS

        super().__init__(name, workers)
        self._datasets = {decoder: DECODERS[decoder]() for decoder in decoders or DECODERS}
        self._loaders = {}
        self.owned.callback(self._loaders.clear)

    def settings(self):
        return [{"workers": count, "decoder": decoder} for decoder in self._datasets for count in self.workers]

    def batches(self, workers, decoder):
        if (key := (workers, decoder)) not in self._loaders:
            self._loaders[key] = DataLoader(
                self._datasets[decoder], self.data.batch_size, True, num_workers=workers, persistent_workers=True
            )
        while True:
            yield from self._loaders[key]


class Cached(Batchwire):
    """Later epochs. Its servers share one cache, which a first epoch has filled."""

    def __init__(self, *arguments, **options):
        os.environ["BATCHWIRE_CACHE_DIR"] = cache = tempfile.mkdtemp(dir=scratch())
        super().__init__(*arguments, **options)
        self.owned.callback(shutil.rmtree, cache, ignore_errors=True)
        # Then one more on each, since a server checks a cached sample the first time that it uses it.
        for count in (self.usual, *self.workers):
            with closing(self.batches(count)) as stream:
                for _ in islice(stream, len(self.data) // self.data.batch_size):
                    pass
        kept = sum(path.stat().st_size for path in Path(cache).rglob("*"))
        require(kept >= len(self.data) * photos.WIDTH * photos.HEIGHT * 3, f"The cache holds only {kept:,} bytes.")
        os.sync()  # Or the kernel would write the cache out during someone's turn.


class Filling(Contender):
    """A first epoch. Each turn has a new server with an empty cache, and a folder of `count` photos."""

    def __init__(self, name, workers, count):
        super().__init__(name, workers)
        self._command = target("photos_cached", photos.folder(count))

    def settings(self):
        return [{"workers": self.usual}]

    def batches(self, workers):
        with (
            tempfile.TemporaryDirectory(dir=scratch()) as cache,
            serving([*self._command, "--workers", workers, "--cache-dir", cache]) as (server,),
            remote_loader(server.url, "photos_cached", self.data) as loader,
        ):
            yield from loader
        raise Failed("The first epoch ended within a turn.")
