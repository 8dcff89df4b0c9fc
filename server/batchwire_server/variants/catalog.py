"""The catalog, which finds or builds the load that a request needs, and keeps the number of loads within bounds."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager

from batchwire.errors import BatchwireError, SettingsError, UnavailableError
from batchwire.wire.params import Params, Variant, from_text, same, to_text
from batchwire_server.pool.launch import Launcher
from batchwire_server.pool.scheduler import Pool
from batchwire_server.sessions.commons import Commons
from batchwire_server.sessions.service import Service
from batchwire_server.variants.agreement import Agreement
from batchwire_server.variants.load import Load
from batchwire_server.variants.version import Version

logger = logging.getLogger("batchwire")

_KEPT_VERSIONS = 32  # Whose text is kept, so that an epoch which began on one can end on it.
_OUTDATED_SECONDS = 30  # Without use, after which a load of earlier code, or a rehearsal, is dropped.
_HUNG_SECONDS = 30  # For which a build that hung answers for the same again, or each retry would wait as long anew.
_IDLE_SECONDS = 1.0  # Without use, after which a pool's spare workers give way to a busy pool.


class Catalog:
    """The state of one server: its versions of the code, its loads, and what they have in common."""

    def __init__(self, launcher: Launcher) -> None:
        self.launcher, self.settings = launcher, launcher.settings
        self.commons = Commons(launcher.settings, launcher.slots)
        self.agreement = Agreement(self.commons)
        self.changed_files: list[str] = []  # On disk, since the code that is served was read.
        self.reload_error: str | None = None  # Why the code on disk is not served.
        self.past_restarts, self.past_outgrown, self.past_busy_seconds = 0, 0, 0.0  # Of pools that have ended.
        self._loads: list[Load] = []
        self._hung: list[Load] = []
        self._versions: dict[str, Version] = {}
        self._base: Load | None = None

    @property
    def base(self) -> Load:
        """The newest code, with no trainer's parameters. It is never dropped."""
        if self._base is None:
            raise UnavailableError("The server is still loading its data.")
        return self._base

    @property
    def is_ready(self) -> bool:
        return self._base is not None and self._base.pool is not None and self._base.pool.alive > 0

    @property
    def code(self) -> str:
        return "" if self._base is None else self._base.version.code

    @property
    def variants(self) -> list[Load]:
        return [load for load in self._loads if load is not self._base and not load.is_gone]

    @property
    def pools(self) -> list[Pool]:
        return [load.pool for load in self._loads if load.pool is not None]

    def version(self, code: str) -> Version:
        """The newest stands in for one that is unknown. A trainer in mid-epoch sees that in the layout, and refuses."""
        return self._versions.get(code, self.base.version)

    def for_loop(
        self,
        name: str,
        variant: Variant,
        epoch: int,
        rank: int,
        world_size: int,
        session: str,
        number: int = 0,
        begins: bool = True,
    ) -> Variant:
        """With the version of the code that this epoch takes."""
        if variant.code or not self.settings.reload:
            return variant
        # Attributes of a namespace may differ between ranks.
        params = to_text({key: one for key, one in from_text(variant.params).items() if "." not in key})
        key = name, params, epoch, world_size
        return variant._replace(code=self.agreement.choose(key, rank, (session, number), self.code, begins))

    async def take_up(self, version: Version) -> Service:
        """Makes this the newest code, once it has built all that is in use. Raises `BatchwireError` where it cannot."""
        loads = [self._launch(version)]
        try:
            with ExitStack() as held:
                held.enter_context(loads[0].in_use())
                await loads[0].ready()
                for target, offer in version.offers.items():
                    if offer.failure and self._base is not None and self._base.version.offers[target].datasets:
                        raise SettingsError(f"Cannot serve {target!r}: {offer.failure}")
                for target, params in self._in_use_under(version):
                    loads.append(self._launch(version, target, params))
                    held.enter_context(loads[-1].in_use())
                    await loads[-1].ready()
        except BaseException:
            for load in loads:
                load.drop()
            raise
        if self.settings.reload:
            version.name_it()
            self._versions.pop(version.code, None)
            self._versions = dict([*self._versions.items(), (version.code, version)][-_KEPT_VERSIONS:])
        previous, self._base = self._base, loads[0]
        for load in self.variants:
            if previous is not None and load.version not in (version, previous.version) and not load.users:
                load.drop()
        return await loads[0].ready()

    def _in_use_under(self, version: Version) -> Iterator[tuple[str, Params]]:
        """The newest variants, as far as the new code takes their parameters."""
        for load in self.variants:
            is_built = load.service is not None and not load.is_rehearsal
            if load.target is not None and is_built and load.version is self.base.version:
                try:
                    yield load.target, version.offers[load.target].admit(load.target, load.asked)
                except BatchwireError as error:
                    logger.warning("Under the new code: %s", error)

    def is_built(self, name: str, variant: Variant) -> bool:
        """Raises for a name or a parameter that is refused."""
        load = self._find(*self._admit(name, variant))
        return load is not None and load.service is not None

    @asynccontextmanager
    async def using(self, name: str, variant: Variant) -> AsyncIterator[Service]:
        """Waits for the build, where one is needed. The load is not dropped while it is in use."""
        version, target, params = self._admit(name, variant)
        while (load := self._find(version, target, params)) is None:
            if (alike := self._alike(version, target, params)) is None:
                load = self._add(version, target, params)
                break
            await alike.settled()
            if alike.has_hung:
                load = alike
                break
        with load.in_use():
            yield await load.ready()

    def _admit(self, name: str, variant: Variant) -> tuple[Version, str | None, Params]:
        version = self.version(variant.code)
        offer = version.offers[target := version.target_of(name)]
        params = offer.admit(target, from_text(variant.params))
        return version, target if params or not offer.datasets else None, params

    def _loads_of(self, version: Version, target: str | None) -> list[Load]:
        loads = [*(load for load in self._loads if not load.is_gone or load.has_hung), *self._hung]
        return [load for load in loads if load.version is version and load.target == target]

    def _find(self, version: Version, target: str | None, params: Params) -> Load | None:
        return next((load for load in self._loads_of(version, target) if load.serves(params)), None)

    def _alike(self, version: Version, target: str | None, params: Params) -> Load | None:
        """A build that differs only in attributes which it may never read, as those of a job's ranks do."""
        read = version.read.get(target or "", frozenset())
        for load in self._loads_of(version, target):
            names = [name for name in params | load.asked if not same(params.get(name), load.asked.get(name))]
            if load.service is None and all("." in name and name not in read for name in names):
                return load
        return None

    def _add(self, version: Version, target: str | None, params: Params) -> Load:
        # A reload that is under way builds beside them, and does not count.
        variants = [load for load in self.variants if load.version.code or load.version is self.base.version]
        most = self.settings.max_variants
        idle = sorted((load for load in variants if not load.users), key=self._worth)
        if len(variants) - len(idle) >= most:
            raise UnavailableError(f"The server is at its limit of max_variants={most:,}, and all of them are in use.")
        for load in idle[: max(0, len(variants) + 1 - most)]:
            self._drop(load, f"to stay within max_variants={most:,}")
        load = self._launch(version, target, params)
        logger.info("Building %s.", _named(load))
        return load

    def _worth(self, load: Load) -> tuple[bool, bool, float]:
        return not load.is_rehearsal, load.version is self.base.version, load.last_used

    def _launch(self, version: Version, target: str | None = None, params: Params | None = None) -> Load:
        self._loads.append(load := Load(self.launcher, self.commons, version, target, params))
        load.task.add_done_callback(lambda _: self._forget(load))
        return load

    def _forget(self, load: Load) -> None:
        self._loads.remove(load)
        if load.has_hung and (load.version.code or load.version is self.base.version):  # Or else it was a reload.
            logger.error("Gave up building %s. %s", _named(load), load.error)
            self._hung.append(load)
            asyncio.get_running_loop().call_later(_HUNG_SECONDS, self._hung.remove, load)
        if load.pool is not None:
            self.past_restarts += load.pool.restarts
            self.past_outgrown += load.pool.outgrown
            self.past_busy_seconds += load.pool.busy_seconds
        if not load.task.cancelled() and (error := load.task.exception()) is not None:
            logger.error("Lost %s.", _named(load), exc_info=error)

    def _drop(self, load: Load, reason: str) -> None:
        logger.info("Dropping %s, %s.", _named(load), reason)
        load.drop()

    async def tend(self) -> None:
        """Ends idle sessions and variants, and spare workers that another pool could use. Runs until cancelled."""
        settings = self.settings
        while True:
            await asyncio.sleep(min(settings.session_timeout / 4, settings.variant_timeout / 4, _IDLE_SECONDS))
            self.commons.expire_sessions()
            now, is_wanted = time.monotonic(), any(pool.queued and pool.alive < pool.most for pool in self.pools)
            newest = self.base.version
            for load in (load for load in self._loads if not load.users and not load.is_gone):
                idle = now - load.last_used
                if load is not self._base and idle > settings.variant_timeout:
                    self._drop(load, f"which was idle for variant_timeout={settings.variant_timeout:g} seconds")
                elif load.version.code and load.version is not newest and idle > _OUTDATED_SECONDS:
                    self._drop(load, "whose code is outdated")
                elif load.is_rehearsal and idle > _OUTDATED_SECONDS:
                    self._drop(load, "which has answered its ranks")
                elif is_wanted and idle > _IDLE_SECONDS and load.service is not None:
                    load.service.pool.make_room()

    async def close(self) -> None:
        for load in self._loads:
            load.drop()
        await asyncio.gather(*(load.task for load in self._loads), return_exceptions=True)


def _named(load: Load) -> str:
    return (
        "the targets" if load.target is None else f"{load.target!r} with {to_text(load.asked) or 'no parameters':.400}"
    )
