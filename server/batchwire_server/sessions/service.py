"""The service behind the routes."""

import asyncio
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import lru_cache
from weakref import WeakValueDictionary

from batchwire.errors import BatchwireError, LimitError, NotFoundError, UnavailableError
from batchwire.wire import fingerprints
from batchwire.wire.messages import End, EpochLayout, error_frame
from batchwire.wire.settings import MAX_COUNT, Cursor, SamplerSpec, Sampling
from batchwire_server.config.server import MB, ServerSettings
from batchwire_server.ipc.jobs import Description, MakeBatches, Preview
from batchwire_server.pool.scheduler import Pool
from batchwire_server.sampling.plan import Plan
from batchwire_server.sampling.resolve import Resolved, check_cursor, resolve
from batchwire_server.sampling.samplers import Sampler
from batchwire_server.sessions.budget import Budget, Cost
from batchwire_server.sessions.planner import Planner
from batchwire_server.sessions.read_ahead import ReadAhead
from batchwire_server.sessions.session import Session, Totals
from batchwire_server.sessions.sharing import SharedWork

logger = logging.getLogger("batchwire")

Chunk = bytes | memoryview


class Service:
    """The state of one server: its pool, planner, budget and sessions."""

    def __init__(self, pool: Pool, settings: ServerSettings) -> None:
        self.pool, self.settings = pool, settings
        self.planner = Planner(pool, settings.max_draws, settings.cache_dir)
        self.budget = Budget(int(settings.memory_mb * MB), int(settings.read_ahead_mb * MB))
        self._shared = SharedWork(self.budget, int(settings.share_mb * MB)) if settings.share_mb else None
        self.sessions: dict[str, Session] = {}
        self.totals: defaultdict[str, Totals] = defaultdict(Totals)
        self._samplers: WeakValueDictionary[str, Sampler] = WeakValueDictionary()
        # Remembered across streams, so that an epoch starts at full speed.
        self._cost = lru_cache(maxsize=1024)(lambda *_: Cost())

    def datasets(self) -> dict[str, Description]:
        if not self.pool.started:
            raise UnavailableError("The server is still loading its data.")
        return self.pool.datasets

    def dataset(self, name: str) -> Description:
        if name not in (known := self.datasets()):
            raise NotFoundError(f"There is no dataset named {name!r}. This server has: {', '.join(known)}.")
        return known[name]

    def session(self, session_id: str) -> Session:
        if session_id not in self.sessions:
            raise NotFoundError(f"There is no session {session_id!r}. It may have expired: open a new one.")
        return self.sessions[session_id]

    async def resolve(self, dataset: Description, sampling: Sampling, cursor: Cursor) -> Resolved:
        if sampling.seed is None:
            sampling = replace(sampling, seed=cursor.seed)
        if (sampling.batch_size or 0) > self.settings.max_batch_size:
            raise LimitError(
                f"batch_size={sampling.batch_size:,} is past the server's "
                f"max_batch_size={self.settings.max_batch_size:,}."
            )
        if sampling.sampler is None:
            settings = resolve(sampling, dataset.defaults)
        else:  # Checking millions of weights takes a while.
            settings = await asyncio.to_thread(resolve, sampling, dataset.defaults, dataset.name)
            if isinstance(sampling.sampler, SamplerSpec):
                settings = replace(settings, sampler=self._intern(settings.sampler))
        name, content = fingerprints.split(cursor.fingerprint)  # A released client sends a state's as it is.
        if name in (dataset.fingerprint, *dataset.aliases) and not fingerprints.differ(content, dataset.content):
            cursor = replace(cursor, fingerprint=None)
        served = fingerprints.join(dataset.fingerprint, dataset.content)
        check_cursor(cursor, fingerprint=served, sampler=settings.sampler.name, seed=settings.seed)
        return settings

    def _intern(self, sampler: Sampler) -> Sampler:
        """Every rank sends the same weights, and one copy serves them all."""
        if sampler.values is None:
            return sampler
        if sampler.name not in self._samplers:
            self._check_memory(sampler.values.nbytes)
        return self._samplers.setdefault(sampler.name, sampler)

    def new_session(self, dataset: Description, settings: Resolved, client: str, session_id: str | None) -> Session:
        """The session that is listed under this id, with its counters; or else a new one, not yet listed."""
        known = self.sessions.get(session_id or "")
        if known is not None and known.dataset is dataset:
            known.settings, known.client = settings, client
            return known
        return Session(session_id or secrets.token_hex(8), dataset, settings, self.totals[dataset.name], client)

    def keep(self, session: Session) -> None:
        if session.id not in self.sessions and len(self.sessions) >= self.settings.max_sessions:
            raise UnavailableError(f"The server is at its limit of max_sessions={self.settings.max_sessions:,}.")
        session.last_used = time.monotonic()
        self.sessions[session.id] = session

    def _check_memory(self, more: int = 0) -> None:
        held = sum(one.values.nbytes for one in self._samplers.values() if one.values is not None)
        if self.budget.used + held + more >= self.budget.total:
            raise UnavailableError(f"The server's buffers are at their limit of memory_mb={self.settings.memory_mb:g}.")

    def check_room_for_stream(self) -> None:
        if self.budget.streams >= self.settings.max_sessions:
            raise UnavailableError(f"The server is at its limit of max_sessions={self.budget.streams:,} streams.")
        self._check_memory()

    async def expire_sessions(self) -> None:
        """Runs until cancelled."""
        timeout = self.settings.session_timeout
        while True:
            await asyncio.sleep(min(timeout / 4, 10))
            oldest = time.monotonic() - timeout
            self.sessions = {key: one for key, one in self.sessions.items() if one.streams or one.last_used > oldest}

    def read_ahead(
        self,
        dataset: Description,
        plan: Plan,
        start: int,
        stop: int,
        encodings: Sequence[str] = (),
        preview: Preview | None = None,
    ) -> ReadAhead:
        cut = plan.settings.cut
        if plan.largest_batch > self.settings.max_batch_size:
            raise LimitError(
                f"These settings put {plan.largest_batch:,} samples in one batch, which is past the server's "
                f"max_batch_size={self.settings.max_batch_size:,}."
            )
        prototype = MakeBatches(
            dataset=dataset.name,
            seed=plan.settings.seed,
            epoch=plan.cursor.epoch,
            batches=[],
            encodings=tuple(encodings),
            preview=preview,
        )
        cost = Cost() if preview else self._cost(dataset.name, cut.batch_size, cut.max_tokens, prototype.encodings)
        return ReadAhead(self.pool, None if preview else self._shared, self.budget, cost, plan, prototype, start, stop)

    async def one_batch(self, dataset: Description, plan: Plan, step: int, preview: Preview | None) -> bytes:
        """As a frame, or as JSON. No session sees it."""
        plan.batch(step)
        self.check_room_for_stream()
        async with aclosing(self.read_ahead(dataset, plan, step, step + 1, preview=preview).results()) as results:
            return bytes((await anext(results))[1])

    def _layout(self, dataset: Description, plan: Plan) -> EpochLayout:
        return EpochLayout(
            plan.cursor,
            plan.rank_steps,
            plan.steps,
            dataset.probe,
            self.pool.size,
            content=dataset.content,
            warnings=dataset.warnings,
            slow_epochs=dataset.slow_epochs,
        )

    async def stream(
        self, session: Session, cursor: Cursor, start: int | None, stop: int | None, encodings: Sequence[str]
    ) -> AsyncGenerator[Chunk]:
        """Whole frames: `start`, batches, and then `end` or `error`. Each chunk is good until the next is asked for."""
        session.streams += 1
        self.budget.streams += 1
        try:
            session.wait_for("workers")
            plan = await self.planner.plan(session.dataset, session.settings, cursor)
            step = cursor.step if start is None else start
            ahead = self.read_ahead(session.dataset, plan, step, MAX_COUNT if stop is None else stop, encodings)
            session.cursor, session.step, session.steps = plan.cursor, step, plan.rank_steps
            yield self._layout(session.dataset, plan).pack(session.id)
            async with aclosing(ahead.results()) as results:
                async for result, payload in results:
                    step += result.count
                    session.cursor, session.step = plan.cursor, step
                    session.count(result, len(payload))
                    for index, reason in result.skipped:
                        logger.warning("%s: skipped sample %d, which %s", session.dataset.name, index, reason)
                    session.wait_for("trainer")
                    yield payload
                    session.wait_for("workers")
            yield End(step).pack()
        except BatchwireError as error:
            session.count_error(str(error))
            logger.error("Session %s: %s", session.id, error)
            yield error_frame(error)
        finally:
            self.budget.streams -= 1
            session.streams -= 1
            session.last_used = time.monotonic()
            session.wait_for(session.waiting_for if session.streams else None)
