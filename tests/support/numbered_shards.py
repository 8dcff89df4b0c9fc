"""Shards of numbers, in memory. A sample's length follows from its number."""

import pickle

from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.pipeline.streams.sharded import BadRecord, DamagedShard, Record, Sharded
from batchwire_server.sampling.streams.facts import Shard

RECORD_BYTES = 10


class Numbers(Sharded):
    """Shard `k` holds `1000 * k` and on. `sizes` is a list, or a dict by `k`. The window is counted in records."""

    def __init__(self, sizes, window=8, splittable=True, group=None, bad=(), damaged=()):
        self._sizes = list((sizes if isinstance(sizes, dict) else dict(enumerate(sizes))).items())
        self.shards = [Shard(f"{key:04}", size * RECORD_BYTES, splittable) for key, size in self._sizes]
        self.window_bytes, self.group_weight, self.bad, self.damaged = window * RECORD_BYTES, group, bad, damaged

    @property
    def numbers(self):
        return [1000 * key + place for key, size in self._sizes for place in range(size)]

    def read(self, shard, start, stop):
        key = self._sizes[shard][0]
        if key in self.damaged:
            raise DamagedShard(f"Shard {key} is cut short.")
        for number in range(1000 * key - (-start // RECORD_BYTES), 1000 * key - (-stop // RECORD_BYTES)):
            yield BadRecord(f"Record {number} is bad.") if number in self.bad else Record(pickle.dumps(number), 1)


def length_of(number):
    return 1 + number * 7919 % 12


def as_list(samples):
    return {"numbers": list(samples)}


def numbered(dataset, **options):
    return Pipeline(dataset, collate_fn=as_list, lengths=length_of, **options)


def taken(readings, steps=None):
    """The numbers in the ranks' first steps, in the order of their draws, without flagged repeats."""
    count = max(len(reading.steps) for reading in readings) if steps is None else steps
    found = [step for at in range(count) for reading in readings for step in reading.steps[at : at + 1]]
    return [number for step in found if not step.repeated for number in step.batch["numbers"]]
