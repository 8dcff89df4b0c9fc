"""A dataset with no `len`, whose sampler yields its keys, as Lhotse's does."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, SequentialSampler, get_worker_info

from batchwire_server.pipeline.torch_internals import swap_worker_info


def is_keyed(loader: DataLoader[Any]) -> bool:
    dataset: Any = loader.dataset
    sampler = getattr(loader.batch_sampler, "sampler", loader.batch_sampler)
    chosen = loader.sampler if sampler is None else sampler
    is_unsized = hasattr(dataset, "__getitem__") and not hasattr(dataset, "__len__")
    needs_size = type(chosen) is SequentialSampler and chosen.data_source is dataset
    return is_unsized and not isinstance(dataset, IterableDataset) and not needs_size


class Keyed(IterableDataset[Any]):
    """The dataset and its sampler as one iterable dataset. Every worker runs the sampler, and loads its turn's keys.

    With a batch sampler, each item is a batch's list of samples.
    """

    def __init__(self, dataset: Any, sampler: Any, batch_sampler: Any) -> None:
        self.dataset, self.is_batched = dataset, batch_sampler is not None
        self.sampler = batch_sampler if self.is_batched else sampler

    def keys(self, lane: int, lanes: int) -> Iterator[Any]:
        def every() -> Iterator[Any]:
            yield from self.sampler

        own, end = islice(every(), lane, None, lanes), object()
        while True:
            info = swap_worker_info(None)  # A local sampler runs in no worker, and may seed itself by that.
            try:
                key = next(own, end)
            finally:
                swap_worker_info(info)
            if key is end:
                return
            yield key

    def load(self, key: Any) -> Any:
        if not self.is_batched:
            return self.dataset[key]
        fetch_many = getattr(self.dataset, "__getitems__", None)
        return fetch_many(key) if fetch_many else [self.dataset[one] for one in key]

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        return map(self.load, self.keys(worker.id, worker.num_workers) if worker else self.keys(0, 1))
