"""Ray Data, on an instance of its own. Each task loads and collates a block of batches, one to a row."""

import logging
import os
from contextlib import closing
from functools import cache

import numpy as np

from tests.benchmarks.contenders.base import Contender, peer
from tests.benchmarks.processes import scratch
from tests.benchmarks.workloads import workload

_TASKS = 200  # For each worker, in one execution: enough that no turn pays for starting the next.


@cache
def _epoch(name, number):
    return workload(name).epoch(number)


def _load_block(block, name, size):
    data = workload(name)
    steps = -(-len(data) // data.batch_size)
    places = (divmod(step, steps) for task in block["id"].tolist() for step in range(task * size, (task + 1) * size))
    fields = list(zip(*(data.load(_epoch(name, epoch)[step]) for epoch, step in places), strict=True))
    return {str(number): _column(arrays) for number, arrays in enumerate(fields)}


def _column(arrays):
    if len(arrays) == 1:
        return arrays[0][None]
    column = np.empty(len(arrays), object)
    for row, array in enumerate(arrays):
        column[row] = array
    return column


def _warm(name):
    """A task may land on any worker, and none should pay for imports during a turn."""
    import ray.data  # noqa: F401

    workload(name).load([0])


class RayData(Contender):
    package = "ray"

    def __init__(self, name, workers):
        from batchwire_server.pool.ray.cluster import private_instance

        os.environ.update(private_instance(scratch()))
        self.ray = ray = peer("ray")
        peer("pandas")
        super().__init__(name, workers)
        self.owned.callback(ray.shutdown)
        ray.init(
            address="local",
            num_cpus=max(workers),
            include_dashboard=False,
            logging_level=logging.ERROR,
            _system_config={"kill_idle_workers_interval_ms": 0},  # Or they would be cold again by its next turn.
        )
        context = peer("ray.data").DataContext.get_current()
        context.enable_progress_bars = False
        context.execution_options.preserve_order = True  # Or the check could see the next epoch's samples early.
        ray.data.range(1).take_all()  # Ray Data's own actors each take a worker, and must not take a warmed one.
        ray.get([ray.remote(_warm).remote(name) for _ in range(max(workers))])

    def settings(self):
        size, other = {"pad": (256, 512), "tokenize": (64, 256)}.get(self.name, (1, 4))
        return [
            *({"workers": count, "batches_per_task": size} for count in self.workers if count >= self.usual),
            {"workers": self.usual, "batches_per_task": other},
        ]

    def batches(self, workers, batches_per_task):
        from tests.benchmarks.served import as_tensors

        tasks = _TASKS * workers
        # Ray fuses the two steps into one task only where both have the same limit.
        dataset = self.ray.data.range(tasks, override_num_blocks=tasks, concurrency=workers).map_batches(
            _load_block,
            fn_args=(self.name, batches_per_task),
            batch_size=None,
            compute=self.ray.data.TaskPoolStrategy(size=workers),
        )
        while True:
            with closing(iter(dataset.iter_batches(batch_size=None, prefetch_batches=2))) as blocks:
                try:
                    for block in blocks:
                        yield from map(as_tensors, zip(*block.values(), strict=True))
                except GeneratorExit:
                    # Closing the iterator alone kills the busy workers, and the next turn would have cold ones.
                    dataset._current_executor.shutdown(force=False)
                    raise
