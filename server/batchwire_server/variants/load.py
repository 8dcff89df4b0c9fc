"""A load: one pool with its service, from the moment that it is asked for until it is dropped."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from batchwire.errors import BatchwireError, UnavailableError
from batchwire.offloading.roles import AS_RANK
from batchwire.wire.params import Params, Variant, to_text
from batchwire_server.faults import LoadHung
from batchwire_server.ipc.loading import LoadSpec
from batchwire_server.pool.launch import Launcher
from batchwire_server.pool.scheduler import Pool
from batchwire_server.sessions.commons import Commons
from batchwire_server.sessions.service import Service
from batchwire_server.variants.version import Version


class Load:
    """All the targets with their defaults, or one `target` with a trainer's parameters.

    It has processes of its own, so its build delays no other, and dropping it frees all that its code has made.
    """

    def __init__(
        self,
        launcher: Launcher,
        commons: Commons,
        version: Version,
        target: str | None = None,
        asked: Params | None = None,
    ) -> None:
        self.version, self.target, self.asked = version, target, asked or {}
        self.pool: Pool | None = None
        self.service: Service | None = None
        self.users, self.last_used = 0, time.monotonic()
        self.error: BaseException = UnavailableError("This variant has just been dropped.")
        self._settled = asyncio.Event()
        self.task = asyncio.create_task(self._live(launcher, commons))
        self.task.add_done_callback(lambda _: self._settled.set())

    @property
    def is_gone(self) -> bool:
        return self.task.done() or bool(self.task.cancelling()) or (self._settled.is_set() and self.service is None)

    @property
    def has_hung(self) -> bool:
        return isinstance(self.error, LoadHung)

    @property
    def is_rehearsal(self) -> bool:
        """Whether it is a call as one of the trainer's ranks, which serves nothing."""
        return AS_RANK in self.asked

    def serves(self, params: Params) -> bool:
        """Whether these would build the same. Until it is built, that is known only of the very same."""
        return self.decisive(params) == self.decisive(self.asked)

    def decisive(self, params: Params) -> str:
        if self.service is not None and self.target is not None:
            params = self.service.pool.stock.offers[self.target].decisive(params)
        return to_text(params)

    async def ready(self) -> Service:
        await self._settled.wait()
        if self.service is None or self.is_gone:
            raise self.error.with_traceback(None)
        self.service.variant = Variant(self.decisive(self.asked), self.version.code)
        return self.service

    async def settled(self) -> None:
        await self._settled.wait()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.users += 1
        try:
            yield
        finally:
            self.users, self.last_used = self.users - 1, time.monotonic()

    def drop(self) -> None:
        if not self.is_gone:
            self.task.cancel()

    async def _live(self, launcher: Launcher, commons: Commons) -> None:
        if self.target is None:
            spec = LoadSpec(launcher.targets, None, self.version.files)
        else:
            spec = LoadSpec({self.target: launcher.targets[self.target]}, self.asked, self.version.files)
        async with launcher.pool(spec) as self.pool:
            try:
                await self.pool.start()
            except (BatchwireError, OSError) as error:
                self.error = error if isinstance(error, BatchwireError) else UnavailableError(f"Cannot load: {error}")
                self._settled.set()
                return
            self.version.learn(self.pool.stock, is_base=self.target is None)
            self.service = service = Service(self.pool, launcher.settings, commons)
            offers = self.pool.stock.offers.values()
            service.has_variants = launcher.settings.reload or any(one.open or one.opens_all for one in offers)
            self._settled.set()
            try:
                await asyncio.Event().wait()
            finally:
                await service.streamers.close()
