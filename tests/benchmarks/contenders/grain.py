"""Grain. Its workers are spawned and import this module, so torch is imported only where the trainer needs it."""

from functools import partial

from tests.benchmarks.contenders.base import Contender, peer
from tests.benchmarks.workloads import load


class Grain(Contender):
    package = "grain"
    slow_start = True

    def __init__(self, name, workers):
        self.grain = peer("grain")
        peer("absl.flags").FLAGS.mark_as_parsed()
        super().__init__(name, workers)

    def settings(self):
        return [
            *({"workers": count, "threads": 0} for count in self.workers if count <= self.usual),
            {"workers": 0, "threads": self.usual},
            {"workers": 0, "threads": 0},
        ]

    def batches(self, workers, threads):
        from tests.benchmarks.served import as_tensors

        grain = self.grain
        indices = grain.MapDataset.range(len(self.data)).shuffle(seed=0).repeat()
        batches = indices.batch(self.data.batch_size, batch_fn=partial(load, self.name))
        dataset = batches.to_iter_dataset(grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads))
        if workers:
            dataset = dataset.mp_prefetch(grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=2))
        stream = iter(dataset)
        try:
            yield from map(as_tensors, stream)
        finally:
            stream.close()
