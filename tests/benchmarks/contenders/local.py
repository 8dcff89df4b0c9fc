"""torch's DataLoader, and torchdata's stateful one."""

import os

from torch.utils.data import DataLoader

from tests.benchmarks.contenders.base import Contender, peer
from tests.benchmarks.served import as_tensors, data_loader


class WithWorkers(Contender):
    package = "torch"
    kind = DataLoader

    def __init__(self, name, workers):
        super().__init__(name, workers)
        self._loaders = {}

    def settings(self):
        send, other = ("arrays", "tensors") if self.data.light else ("tensors", "arrays")
        return [
            *({"workers": count, "prefetch": 2, "send": send} for count in self.workers),
            {"workers": self.usual, "prefetch": 8, "send": send},
            {"workers": self.usual, "prefetch": 2, "send": other},
        ]

    def batches(self, workers=0, prefetch=None, send="tensors", **options):
        if (key := (workers, prefetch, send)) not in self._loaders:
            options.update(num_workers=workers, prefetch_factor=prefetch, persistent_workers=workers > 0)
            self._loaders[key] = data_loader(self.name, self.kind, send, **options)
        loader = self._loaders[key]
        while True:
            yield from map(as_tensors, loader) if send == "arrays" else loader

    def close(self):
        self._loaders.clear()
        super().close()


class NoWorkers(WithWorkers):
    def __init__(self, name, workers):
        os.environ["TOKENIZERS_PARALLELISM"] = "true"  # It never forks, so it may use every core.
        super().__init__(name, workers)

    def settings(self):
        return [{"workers": 0}]


class Stateful(WithWorkers):
    package = "torchdata"

    def __init__(self, name, workers):
        self.kind = peer("torchdata.stateful_dataloader").StatefulDataLoader
        super().__init__(name, workers)
