"""The service behind the routes."""

import asyncio
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from weakref import WeakValueDictionary

from batchwire.errors import BatchwireError, LimitError, NotFoundError, StateError, UnavailableError
from batchwire.wire import fingerprints
from batchwire.wire.messages import UNKNOWN, End, EpochLayout, error_frame
from batchwire.wire.settings import MAX_COUNT, Cursor, SamplerSpec, Sampling
from batchwire_server.config.server import MB, ServerSettings
from batchwire_server.ipc.jobs import Description, Preview
from batchwire_server.pool.scheduler import Pool
from batchwire_server.sampling.plan import Plan
from batchwire_server.sampling.resolve import Resolved, check_cursor, resolve
from batchwire_server.sampling.samplers import Sampler, continued
from batchwire_server.sessions.adaptation import adapt
from batchwire_server.sessions.batcher import Batcher
from batchwire_server.sessions.budget import Budget
from batchwire_server.sessions.planner import Planner
from batchwire_server.sessions.read_ahead import PlannedSteps, ReadAhead
from batchwire_server.sessions.session import Session, Totals
from batchwire_server.sessions.streams import serving
from batchwire_server.sessions.streams.flow import Flow
from batchwire_server.sessions.streams.serving import Streamers

logger = logging.getLogger("batchwire")

Chunk = bytes | memoryview


class Service:
    """The state of one server: its pool, planner, budget and sessions."""

    def __init__(self, pool: Pool, settings: ServerSettings) -> None:
        self.pool, self.settings = pool, settings
        self.planner = Planner(pool, settings.max_draws, settings.cache_dir, settings.cache_mb)
        self.budget = Budget(int(settings.memory_mb * MB), int(settings.read_ahead_mb * MB))
        self._batcher = Batcher(pool, self.budget, settings)
        self.streamers = Streamers(pool, self._batcher, settings)
        self.sessions: dict[str, Session] = {}
        self.totals: defaultdict[str, Totals] = defaultdict(Totals)
        self._samplers: WeakValueDictionary[str, Sampler] = WeakValueDictionary()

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
        """The settings, once the cursor has proved to be of this data and this order."""
        settings = await self._settings(dataset, sampling, cursor)
        if self._is_of(dataset, cursor):
            cursor = replace(cursor, fingerprint=None)
        served = fingerprints.join(dataset.fingerprint, dataset.content)
        check_cursor(cursor, fingerprint=served, sampler=settings.sampler.name, seed=settings.seed)
        return settings

    async def adapt(self, dataset: Description, sampling: Sampling, cursor: Cursor) -> tuple[Cursor, list[str]]:
        """For `strict=False`: a cursor that goes on from this one in today's data, and what has changed."""
        settings = await self._settings(dataset, sampling, cursor)
        if is_same := self._is_of(dataset, cursor):
            cursor = replace(cursor, fingerprint=dataset.fingerprint)
        if dataset.stream is None:
            self._check_indexed(dataset, cursor)
            return await adapt(self.planner, dataset, settings, cursor)
        cursor, changes = self.streamers.of(dataset).adapt(dataset, settings, cursor)
        return replace(cursor, fingerprint=None), changes or ["the samples, or the code that makes them"] * (
            not is_same
        )

    @staticmethod
    def _is_of(dataset: Description, cursor: Cursor) -> bool:
        name, content = fingerprints.split(cursor.fingerprint)  # A released client sends a state's as it is.
        return name in (dataset.fingerprint, *dataset.aliases) and not fingerprints.differ(content, dataset.content)

    @staticmethod
    def _check_indexed(dataset: Description, cursor: Cursor) -> None:
        if cursor.place is not None:
            raise StateError(f"{dataset.name!r} is read by index, and this state is of a streamed dataset.")

    async def _settings(self, dataset: Description, sampling: Sampling, cursor: Cursor) -> Resolved:
        if sampling.seed is None:
            sampling = replace(sampling, seed=cursor.seed)
        if (sampling.batch_size or 0) > self.settings.max_batch_size:
            raise LimitError(
                f"batch_size={sampling.batch_size:,} is past the server's "
                f"max_batch_size={self.settings.max_batch_size:,}."
            )
        if dataset.stream is not None:
            settings = serving.resolve_streamed(sampling, dataset)
        elif sampling.sampler is None:
            settings = resolve(sampling, dataset.defaults)
        else:  # Checking millions of weights takes a while.
            settings = await asyncio.to_thread(resolve, sampling, dataset.defaults, dataset.name)
            if isinstance(sampling.sampler, SamplerSpec):
                settings = replace(settings, sampler=self._intern(settings.sampler))
        return replace(settings, sampler=continued(settings.sampler, cursor.sampler))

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

    async def layout(self, dataset: Description, settings: Resolved, cursor: Cursor) -> EpochLayout:
        if dataset.stream is None:
            return self._layout(dataset, await self._plan(dataset, settings, cursor))
        return self._layout(dataset, await self.streamers.open(dataset, settings, cursor))

    async def one_batch(
        self, dataset: Description, settings: Resolved, cursor: Cursor, step: int, preview: Preview | None
    ) -> tuple[bytes, int | None]:
        """As a frame, or as JSON, with the rank's steps where they are known. No session sees it."""
        if dataset.stream is not None:
            self.check_room_for_stream()
            return await serving.one_batch(await self.streamers.open(dataset, settings, cursor), step, preview), None
        plan = await self._plan(dataset, settings, cursor)
        plan.batch(step)
        self.check_room_for_stream()
        async with aclosing(self._read_ahead(dataset, plan, step, step + 1, (), preview).results()) as results:
            return bytes((await anext(results))[1]), plan.rank_steps

    async def _plan(self, dataset: Description, settings: Resolved, cursor: Cursor) -> Plan:
        self._check_indexed(dataset, cursor)
        return await self.planner.plan(dataset, settings, cursor)

    def _read_ahead(
        self, dataset: Description, plan: Plan, start: int, stop: int, encodings: Sequence[str], preview: Preview | None
    ) -> ReadAhead:
        self._batcher.check_batch_size(plan.largest_batch)
        steps = PlannedSteps(plan, start, stop)
        return self._batcher.read_ahead(dataset, plan.settings, plan.cursor.epoch, steps, encodings, preview)

    def _layout(self, dataset: Description, way: Plan | Flow) -> EpochLayout:
        return EpochLayout(
            way.cursor,
            way.rank_steps if isinstance(way, Plan) else UNKNOWN,
            way.steps if isinstance(way, Plan) else UNKNOWN,
            dataset.probe,
            self.pool.size,
            content=dataset.content,
            warnings=dataset.warnings,
            slow_epochs=dataset.slow_epochs,
        )

    async def _planned(self, session: Session, cursor: Cursor, ahead: ReadAhead, step: int) -> AsyncGenerator[Chunk]:
        async with aclosing(ahead.results()) as results:
            async for result, payload in results:
                step += result.count
                session.cursor, session.step = cursor, step
                session.sending(result, len(payload))
                yield payload
                session.wait_for("workers")
        yield End(step).pack()

    async def stream(
        self,
        session: Session,
        cursor: Cursor,
        start: int | None,
        stop: int | None,
        encodings: Sequence[str],
        changes: Sequence[str] = (),
    ) -> AsyncGenerator[Chunk]:
        """Whole frames: `start`, batches, and then `end` or `error`. Each chunk is good until the next is asked for."""
        dataset = session.dataset
        start, stop = cursor.step if start is None else start, MAX_COUNT if stop is None else stop
        session.streams += 1
        self.budget.streams += 1
        try:
            session.wait_for("workers")
            if dataset.stream is None:
                plan = await self._plan(dataset, session.settings, cursor)
                layout = self._layout(dataset, plan)
                chunks = self._planned(
                    session, layout.cursor, self._read_ahead(dataset, plan, start, stop, encodings, None), start
                )
            else:
                serving.check_reader(dataset, encodings)
                flow = await self.streamers.open(dataset, session.settings, cursor)
                layout, chunks = self._layout(dataset, flow), serving.frames(flow, session, start, stop, encodings)
            session.begin(layout, start)
            yield layout._replace(changes=changes).pack(session.id)
            async with aclosing(chunks):
                async for chunk in chunks:
                    yield chunk
        except BatchwireError as error:
            session.count_error(str(error))
            logger.error("Session %s: %s", session.id, error)
            yield error_frame(error)
        finally:
            self.budget.streams -= 1
            session.streams -= 1
            session.last_used = time.monotonic()
            session.wait_for(session.waiting_for if session.streams else None)
