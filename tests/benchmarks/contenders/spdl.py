"""SPDL, with a whole batch to each call, on its threads or in its process pool."""

from functools import partial
from itertools import count

from tests.benchmarks.contenders.base import Contender, peer
from tests.benchmarks.served import as_tensors
from tests.benchmarks.workloads import load


class Spdl(Contender):
    package = "spdl"

    def __init__(self, name, workers):
        self.builder, self.defs = peer("spdl.pipeline").PipelineBuilder, peer("spdl.pipeline.defs")
        super().__init__(name, workers)

    def settings(self):
        transfers = (8, 32) if self.data.light else (1,)
        return [
            *({"workers": self.usual, "batches_per_transfer": size} for size in transfers),
            *({"threads": count} for count in self.workers),
        ]

    def batches(self, threads=1, workers=0, batches_per_transfer=1):
        async def indices():  # A plain generator would cost a change of thread for each item.
            for epoch in count():
                for batch in self.data.epoch(epoch):
                    yield batch

        builder = self.builder().add_source(indices())
        if workers:
            pool = self.defs.ProcessPoolExecutorConfig(max_workers=workers, mp_context="fork")
            builder = builder.to(pool, buffer_size=batches_per_transfer)
        builder = builder.pipe(partial(load, self.name), concurrency=threads)
        if workers:
            builder = builder.to(self.defs.MAIN_PROCESS, buffer_size=batches_per_transfer)
        builder = builder.add_sink(max(8, 2 * batches_per_transfer))
        pipeline = builder.build(num_threads=threads, max_failures=0, use_thread_output_queue=True)
        with pipeline.auto_stop():
            yield from map(as_tensors, pipeline)
