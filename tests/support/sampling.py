"""Every way of ordering an epoch, planned as the server plans it, with no server."""

from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np
from hypothesis import strategies as st

from batchwire.checkpoint import from_state, to_state
from batchwire.wire.settings import MAX_COUNT, SamplerSpec, Sampling
from batchwire_server.sampling.orders import Classes
from batchwire_server.sampling.plan import Epoch, Plan, arrange_by_length, listed_epoch, origin_of, varying_batches
from batchwire_server.sampling.resolve import Defaults, resolve
from batchwire_server.sampling.samplers import Sampler, build_order

SAME_SAMPLES_EACH_EPOCH = ["sequential", "random", "subset", "user"]
SAMPLERS = [*SAME_SAMPLES_EACH_EPOCH, "laps", "replaced", "weighted", "weighted once", "balanced", "mix"]
LONGEST = 200


@dataclass(frozen=True)
class Case:
    sampler: str
    size: int
    seed: int = 0

    @property
    def lengths(self):
        return np.clip(np.random.default_rng(self.seed).lognormal(3, 0.8, self.size), 1, LONGEST).astype(np.int64)

    def settings(self, **options):
        size, named = self.size, None
        weights = [(index + 1) % 4 / 2 for index in range(size)]
        spec = {
            "sequential": {"kind": "sequential"},
            "random": {"kind": "random"},
            "laps": {"kind": "random", "num_samples": 2 * size + 3},
            "replaced": {"kind": "random", "replacement": True},
            "subset": {"kind": "subset", "indices": [index for index in range(size) if index % 3 != 1]},
            "weighted": {"kind": "weighted", "weights": weights, "replacement": True},
            "weighted once": {"kind": "weighted", "weights": weights, "num_samples": (size + 1) // 2},
        }.get(self.sampler)
        served = Defaults(size=size, shuffle=True, seed=self.seed)
        if self.sampler == "mix":
            parts = (size - size // 3, size // 3)
            served = replace(served, mix=(parts, (1.0, 2.0 * bool(parts[1])), size + 2))
        elif spec is None:
            kind, named = "balanced" if self.sampler == "balanced" else "user", self.sampler
            served.samplers[named] = Sampler(kind, named, size, batched=self.sampler == "user batches")
        return resolve(Sampling(sampler=SamplerSpec(**spec) if spec else named, **options), served)

    def unarranged(self, epoch):
        """The sampler's own draws, before any batching."""
        sampler = self.settings().sampler
        if sampler.kind != "user":
            return Epoch(build_order(sampler, self.seed, epoch, Classes(np.arange(self.size) % 7 // 3)))
        indices = np.random.default_rng([self.seed, epoch]).permutation(self.size)
        edges = np.unique([0, *np.flatnonzero(self.lengths % 3 == 0), self.size])
        return listed_epoch(indices, edges if sampler.batched else None)

    def plans(self, cursor, **options):
        """One for each rank."""
        ranks = [self.settings(rank=rank, **options) for rank in range(options.get("world_size", 1))]
        epoch, origin, lengths = self.unarranged(cursor.epoch), origin_of(cursor, ranks[0].cut), self.lengths
        if origin.by_length:
            epoch = arrange_by_length(epoch.order, lengths, origin, ranks[0], cursor.epoch)
        varying = partial(varying_batches, epoch, ranks[0], origin, lengths)
        return [Plan(epoch, settings, cursor, varying) for settings in ranks]


def steps_of(plans):
    """For each step left, the batches of the ranks that have one."""
    ranks = [list(plan.batches(plan.cursor.step, MAX_COUNT)) for plan in plans]
    return [[rank[step] for rank in ranks if step < len(rank)] for step in range(max(map(len, ranks)))]


def saved_after(plan, batch):
    """The cursor of a trainer that has received `batch`, once it has been through a checkpoint."""
    return _through_a_checkpoint(replace(plan.cursor, step=batch.step + 1, consumed=batch.consumed))


@lru_cache(maxsize=256)  # Each rank of a step comes with the same cursor, unless the test is about to fail.
def _through_a_checkpoint(cursor):
    return from_state(to_state(cursor))


def cuts(batching):
    """The settings that cut an epoch into steps."""
    options = {
        "world_size": st.integers(1, 6),
        "even_batches": st.sampled_from([True, True, False]),
        "drop_last": st.sampled_from([False, False, True]),
    }
    if batching in ("fixed", "bucket"):
        options.update(batch_size=st.integers(1, 9), bucket=st.just(batching == "bucket"))
    elif batching == "budget":
        options.update(batch_size=st.none() | st.integers(1, 9), max_tokens=st.integers(LONGEST, 3 * LONGEST))
    return st.fixed_dictionaries(options)
