"""Admission: the check that a new worker has the same data as all the others, before it gets work."""

import asyncio
import logging
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import nullcontext

from batchwire.errors import BatchwireError, SettingsError
from batchwire.wire.fingerprints import differ
from batchwire_server.faults import LoadHung, WorkerLost
from batchwire_server.ipc.descriptors import is_shortage, out_of_files
from batchwire_server.ipc.jobs import Describe, Description
from batchwire_server.ipc.loading import Stock, TakeStock
from batchwire_server.pool.backend import Backend, Reply, Worker
from batchwire_server.pool.loading import LoadWatch
from batchwire_server.sampling.streams.facts import MixFacts, ShardFacts

logger = logging.getLogger("batchwire")

_PROBE_ATTEMPTS = 2  # One death may be chance. After two, a dataset is described without loading samples.
_MOST_TIMEOUTS = 1000  # More than a description has samples and batches.


class Admission:
    """The source of new workers, and the description of each dataset that they must match."""

    def __init__(
        self, backend: Backend, names: Sequence[str] | None, timeout: float, watch: LoadWatch | None = None
    ) -> None:
        """Without `names`, the first worker is asked for them."""
        self._backend, self._names, self._timeout, self._watch = backend, names, timeout, watch
        self.datasets: dict[str, Description] = {}
        self.stock = Stock()
        self._checked: Hashable = None
        self._deaths: Counter[str] = Counter()
        self._turn = asyncio.Lock()

    @property
    def delay(self) -> str:
        """What holds up a worker that is starting, where that is known."""
        return "" if self._watch is None else self._watch.delay

    async def new_worker(self, is_extra: bool = False) -> Worker:
        """Raises `BatchwireError` or `WorkerLost`."""
        while True:
            worker = await self._start(lane=is_extra)
            try:
                async with nullcontext() if worker.load is None else self._turn:
                    if worker.load is None or worker.load != self._checked:
                        await self._check(worker)
                        self._checked = worker.load
                return worker
            except _Died as death:
                ending = await worker.stop(hung=death.hung)
                if self._deaths[death.dataset] > _PROBE_ATTEMPTS or death.dataset in self.datasets:
                    raise WorkerLost(f"{'hung. ' if death.hung else ''}{ending}") from None
            except BaseException as error:
                await worker.stop(refused=isinstance(error, Exception))
                raise

    async def new_lane(self) -> tuple[Worker, bool]:
        """A worker that has run nothing, and whether its data is known to be the others'."""
        worker = await self._start(lane=True)
        return worker, worker.load is not None and worker.load == self._checked

    async def _start(self, lane: bool) -> Worker:
        """A load that hangs gets another try, since a connection or a lock may have been at fault."""
        try:
            try:
                return await self._backend.start_worker(lane)
            except LoadHung as error:
                logger.warning("Trying again. %s", error)
            return await self._backend.start_worker(lane)
        except OSError as error:
            raise (out_of_files() if is_shortage(error) else error) from None

    async def _check(self, worker: Worker) -> None:
        if self._names is None:
            self.stock = await self._take_stock(worker)
            self._names = [name for offer in self.stock.offers.values() for name in offer.datasets]
        is_first = len(self.datasets) < len(self._names)
        for name in self._names:
            found = await self._describe(worker, name)
            known = self.datasets.setdefault(name, found)
            for what, its, first in (
                ("fingerprint", found.fingerprint, known.fingerprint),
                *[("content", found.content, known.content)] * differ(found.content, known.content),
                *((f"probe's {path}", its, known.probe.get(path, its)) for path, its in found.probe.items()),
            ):
                if its != first:
                    raise SettingsError(
                        f"A new worker ({worker.name}) has other data for {name!r}: its {what} is {its}, and the "
                        f"server began with {first}. Restore the data and the code, or restart the server."
                    )
            began = _versions(known)
            if any(began.get(place, version) != version for place, version in _versions(found).items()):
                raise SettingsError(
                    f"A new worker ({worker.name}) finds that a shard of {name!r} has changed since it was listed. "
                    "Put it back, or restart the server to serve the files as they are now."
                )
            if found is known:
                for note in found.notes:
                    logger.info("%s: %s", name, note)
                for warning in found.warnings:
                    logger.warning("%s", warning)
        if is_first and self.stock.offers:
            self.stock = await self._take_stock(worker)  # Loading samples may have imported more.

    async def _take_stock(self, worker: Worker) -> Stock:
        worker.send(TakeStock(), 0)
        try:
            stock: Stock = (await asyncio.wait_for(worker.receive(), self._timeout)).result
        except (EOFError, TimeoutError):
            raise WorkerLost("was lost as it listed its targets.") from None
        return stock

    async def _describe(self, worker: Worker, name: str) -> Description:
        worker.send(Describe(name, probe=self._deaths[name] < _PROBE_ATTEMPTS), 0)
        try:
            result = (await receive_description(worker, self._timeout)).result
        except (EOFError, TimeoutError) as error:
            self._deaths[name] += name not in self.datasets
            raise _Died(name, hung=isinstance(error, TimeoutError)) from None
        if isinstance(result, BatchwireError):
            raise SettingsError(f"Cannot serve {name!r}: {result}")
        assert isinstance(result, Description)
        return result


async def receive_description(worker: Worker, timeout: float) -> Reply:
    """`timeout` is for each of the dozens of samples that it loads. Else a busy machine would change a fingerprint."""
    reply, left = asyncio.ensure_future(worker.receive()), timeout
    try:
        for _ in range(_MOST_TIMEOUTS):
            if not (await asyncio.wait([reply], timeout=left))[0]:
                left = timeout - await worker.seconds_since_progress()
            if reply.done():
                return reply.result()
            if left <= 0:
                break
        raise TimeoutError
    finally:
        if reply.cancel():
            await asyncio.wait([reply])


def _versions(dataset: Description) -> dict[str, str]:
    """A worker that lists the shards itself would take one that was replaced at the same size for the original."""
    parts = dataset.stream.parts.values() if isinstance(dataset.stream, MixFacts) else [dataset.stream]
    return dict(part.versions for part in parts if isinstance(part, ShardFacts))


class _Died(Exception):
    """A worker's death or hang while it described a dataset."""

    def __init__(self, dataset: str, hung: bool) -> None:
        self.dataset, self.hung = dataset, hung
