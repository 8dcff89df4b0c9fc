"""The reference: a user's own loader, iterated by its own code in this process, under a server's seeds."""

import warnings

from torch.utils.data._utils import worker

from batchwire_server import Pipeline
from batchwire_server.pipeline.fetcher import Fetcher


class Local:
    def __init__(self, build):
        with warnings.catch_warnings(action="ignore"):
            self.loader = build()
        # timm's PrefetchLoader holds the DataLoader that it iterates.
        self.inner = getattr(self.loader, "loader", self.loader)
        self.order = list(self.inner.batch_sampler)
        self._seeder = Fetcher("local", Pipeline(self.loader))
        # A generator that is made on first use can be seeded only once it is there.
        with warnings.catch_warnings(action="ignore", category=ResourceWarning):  # Of images that nothing read.
            self.batches(0, 0, self.order[:1])
        self._seeder.generators.search()

    def batches(self, seed, epoch, order):
        """One batch for each list of indices in `order`."""

        def seeded_order():
            position = 0
            for indices in order:
                self._seeder.seed(seed, epoch, position)
                yield indices
                position += len(indices)

        # A DataLoader refuses a new batch sampler. Without workers, it fetches each batch just after drawing it.
        vars(self.inner).update(batch_sampler=seeded_order(), num_workers=0, persistent_workers=False)
        try:
            with warnings.catch_warnings(action="ignore"):
                self._seeder.begin(epoch)
                return list(self.loader)
        finally:
            worker._worker_info = None  # Seeding makes this process pass for a worker.
