"""The planner, which turns settings and a cursor into a plan."""

import sys
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from batchwire.errors import LimitError, SettingsError
from batchwire.wire.settings import Batching, Cursor
from batchwire_server.config.server import ServerSettings
from batchwire_server.ipc import jobs
from batchwire_server.pool.scheduler import Pool
from batchwire_server.sampling.batching import Batches
from batchwire_server.sampling.keys import Indices
from batchwire_server.sampling.orders import Classes, Totals
from batchwire_server.sampling.plan import Epoch, Plan, arrange_by_length, listed_epoch, origin_of, varying_batches
from batchwire_server.sampling.resolve import Resolved
from batchwire_server.sampling.samplers import build_order
from batchwire_server.sessions.planning.kept import Kept, Key, Kind
from batchwire_server.sessions.planning.lengths import Lengths
from batchwire_server.sessions.planning.slow_samplers import Samplers
from batchwire_server.sessions.planning.threads import in_thread

# A job needs its epoch and the next between two requests. Small ones stay longer, for other jobs and for late ranks.
_ORDERS, _CUTS = Kind("orders", 2, spare_mb=64), Kind("cuts", 2, spare_mb=16)
_TOTALS, _CLASSES, _FACTS = Kind("sums of weights"), Kind("classes"), Kind("facts", spare_mb=32)


@dataclass(eq=False)
class _Fact:
    """Any other result that is kept."""

    value: Any
    nbytes: int


class _Uncut(Exception):
    """A plan's call for the batches from a draw on, which take too long to make on the event loop."""


class _Cuts(dict[int, Batches]):
    """The batches that are at hand for one plan, by their first draw."""

    def __missing__(self, first: int) -> Batches:
        raise _Uncut(first)


class Planner:
    """The maker of plans. What is costly is worked out once, off the event loop, and only while somebody waits."""

    def __init__(self, pool: Pool, settings: ServerSettings) -> None:
        self._pool, self._max_draws = pool, settings.max_draws
        self.kept = Kept(settings.plan_mb)
        self.lengths, self._samplers = Lengths(pool, self.kept, settings), Samplers(pool, settings)

    async def plan(self, dataset: jobs.Description, settings: Resolved, cursor: Cursor) -> Plan:
        cursor = replace(cursor, fingerprint=dataset.fingerprint)
        sampler, origin = settings.sampler, origin_of(cursor, settings.cut)
        which = sampler.name, settings.seed, cursor.epoch, origin.by_length and origin
        arrange = partial(self._arrange, dataset, settings, cursor.epoch, origin)
        is_held = origin.by_length or sampler.kind == "user" or (sampler.kind == "weighted" and not sampler.replacement)
        epoch = await (self.kept.get(Key(_ORDERS, dataset.name, which), arrange) if is_held else arrange())
        cuts = _Cuts()
        while True:
            try:
                return Plan(epoch, settings, cursor, cuts.__getitem__)
            except _Uncut as uncut:
                (first,) = uncut.args
            key = Key(_CUTS, dataset.name, (which, epoch.digest, settings.cut, first))
            cuts[first] = await self.kept.get(key, partial(self._cut, dataset, epoch, settings, origin, first))

    async def count_labels(self, job: jobs.CountLabels) -> str:
        document: str = await self._asked(job)
        return document

    async def name_length(self, job: jobs.NameLength) -> jobs.Measured:
        measured: jobs.Measured = await self._asked(job)
        return measured

    async def name_earlier(self, job: jobs.NameEarlier) -> list[str]:
        names: list[str] = await self._asked(job)
        return names

    async def fact(self, dataset: str, which: Hashable, find: Callable[[], Awaitable[Any]]) -> Any:
        """A text, a list or an array, or a tuple of those, that is found once for all who ask."""

        async def make() -> _Fact:
            value = await find()
            return _Fact(value, sum(map(_size, value if isinstance(value, tuple) else [value])))

        return (await self.kept.get(Key(_FACTS, dataset, which), make)).value

    async def _asked(self, job: jobs.CountLabels | jobs.NameEarlier | jobs.NameLength) -> Any:
        return await self.fact(job.dataset, job, partial(self._run, job))

    async def _run(self, job: jobs.ReadLabels | jobs.CountLabels | jobs.NameEarlier | jobs.NameLength) -> Any:
        return (await self._pool.run(job, owner=("facts", job.dataset)))[0]

    async def _arrange(self, dataset: jobs.Description, settings: Resolved, number: int, origin: Batching) -> Epoch:
        epoch = await self._drawn(dataset, settings, number)
        if not origin.by_length:
            return epoch
        self._check_draws(draws := len(epoch.order))
        lengths = await self._padded_lengths(dataset)
        self.kept.make_room(8 * draws)
        return await in_thread(draws, arrange_by_length, epoch.order, lengths, origin, settings, number)

    async def _drawn(self, dataset: jobs.Description, settings: Resolved, number: int) -> Epoch:
        """The sampler's own order."""
        sampler = settings.sampler
        order = partial(build_order, sampler, settings.seed, number)
        if sampler.kind == "user":
            return await self._listed(dataset, settings, number)
        if sampler.kind == "balanced":
            classes = await self.kept.get(Key(_CLASSES, dataset.name), partial(self._classes, dataset))
            return Epoch(order(classes), digest=classes.digest)
        if sampler.kind != "weighted":
            return Epoch(order())
        assert sampler.values is not None
        if sampler.replacement:
            add_up = partial(in_thread, len(sampler.values), Totals, sampler.values)
            return Epoch(order(await self.kept.get(Key(_TOTALS, dataset.name, sampler.name), add_up)))
        self.kept.make_room(8 * sampler.draws)
        return Epoch(await in_thread(len(sampler.values), order))

    async def _listed(self, dataset: jobs.Description, settings: Resolved, number: int) -> Epoch:
        sampler = settings.sampler
        job = jobs.RunSampler(dataset.name, sampler.served_as, settings.seed, number)
        indices, bounds = await self._samplers.run(dataset, job)
        if len(indices) and sampler.batched != (bounds is not None):
            found = "single indices where batches" if sampler.batched else "lists or tuples where integers"
            raise SettingsError(f"The sampler of {dataset.name!r} yields {found} are expected.")
        if sampler.batched and bounds is None:
            bounds = np.zeros(1, np.int64)
        return await in_thread(len(indices), lambda: listed_epoch(indices.astype(np.int64), bounds))

    async def _classes(self, dataset: jobs.Description) -> Classes:
        codes = await self._run(jobs.ReadLabels(dataset.name))
        return await in_thread(len(codes), Classes, codes)

    async def _cut(
        self, dataset: jobs.Description, epoch: Epoch, settings: Resolved, origin: Batching, first: int
    ) -> Batches:
        lengths = None
        if settings.cut.max_tokens is not None:
            self._check_draws(len(epoch.order))
            lengths = await self._padded_lengths(dataset)
        return await in_thread(len(epoch.order), varying_batches, epoch, settings, origin, lengths, first)

    async def _padded_lengths(self, dataset: jobs.Description) -> Indices:
        self._check_draws(dataset.defaults.size)
        return await self.lengths.padded(dataset)

    def _check_draws(self, draws: int) -> None:
        if draws > self._max_draws:
            raise LimitError(
                f"Batching by length holds the epoch's order in memory, and {draws:,} draws or samples are more "
                f"than the server's max_draws={self._max_draws:,}."
            )


def _size(value: Any) -> int:
    """A list's items are taken to be like its last."""
    if isinstance(value, np.ndarray):
        return value.nbytes
    return sys.getsizeof(value) + (len(value) * sys.getsizeof(value[-1]) if isinstance(value, list) and value else 0)
