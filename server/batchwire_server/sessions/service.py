"""The service behind the routes: the batches of one pool's datasets."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import ExitStack, aclosing
from dataclasses import replace
from functools import partial

from batchwire.errors import BatchwireError, LimitError, NotFoundError, StateError
from batchwire.wire import fingerprints
from batchwire.wire.messages import UNKNOWN, End, EpochLayout, error_frame
from batchwire.wire.params import Variant
from batchwire.wire.settings import MAX_COUNT, Cursor, SamplerSpec, Sampling
from batchwire_server.config.server import ServerSettings
from batchwire_server.ipc.jobs import Description, Preview
from batchwire_server.pool.scheduler import Pool
from batchwire_server.sampling.plan import Plan
from batchwire_server.sampling.resolve import Resolved, check_cursor, resolve
from batchwire_server.sampling.samplers import continued
from batchwire_server.sessions.batcher import Batcher
from batchwire_server.sessions.commons import Commons
from batchwire_server.sessions.encodings import Encodings, negotiate, never
from batchwire_server.sessions.memory.payload import Payload
from batchwire_server.sessions.planning.adaptation import adapt
from batchwire_server.sessions.planning.large_steps import LargeSteps, is_large
from batchwire_server.sessions.planning.planner import Planner
from batchwire_server.sessions.read_ahead import ReadAhead
from batchwire_server.sessions.session import EpochRead, Session
from batchwire_server.sessions.steps import PlannedSteps
from batchwire_server.sessions.streams import serving
from batchwire_server.sessions.streams.flow import Flow
from batchwire_server.sessions.streams.serving import Streamers

logger = logging.getLogger("batchwire")

Chunk = bytes | Payload


class Service:
    """One load of the targets, with its pool and its planner. `variant` is what layouts say of it."""

    def __init__(self, pool: Pool, settings: ServerSettings, commons: Commons | None = None) -> None:
        self.pool, self.settings, self.commons = pool, settings, commons or Commons(settings)
        self.variant, self.has_variants = Variant(), False
        self.planner = Planner(pool, settings)
        self.budget = self.commons.budget
        self._batcher = Batcher(pool, self.commons)
        self.streamers = Streamers(pool, self._batcher, self.budget, settings)

    def datasets(self) -> dict[str, Description]:
        return self.pool.datasets

    def dataset(self, name: str) -> Description:
        if name not in (known := self.datasets()):
            raise NotFoundError(f"There is no dataset named {name!r}. This server has: {', '.join(known)}.")
        return known[name]

    def same_as(self, earlier: Description, variant: Variant) -> Description:
        """A session outlives its variant, and one that was built again may have other data."""
        dataset = self.dataset(earlier.name)
        if (dataset.fingerprint, self.variant) != (earlier.fingerprint, variant):
            raise StateError("The data or the code that this session began with is no longer served. Open a new one.")
        return dataset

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
        return self.streamers.adapt(dataset, settings, cursor, is_same)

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
                settings = replace(settings, sampler=self.commons.intern(settings.sampler))
        return replace(settings, sampler=continued(settings.sampler, cursor.sampler))

    async def layout(self, dataset: Description, settings: Resolved, cursor: Cursor) -> EpochLayout:
        if dataset.stream is None:
            return self._layout(dataset, await self.plan(dataset, settings, cursor))
        return self._layout(dataset, await self.streamers.open(dataset, settings, cursor))

    async def one_batch(
        self, dataset: Description, settings: Resolved, cursor: Cursor, step: int, preview: Preview | None
    ) -> tuple[bytes, int | None]:
        """As a frame, or as JSON, with the rank's steps where they are known. No session sees it."""
        if dataset.stream is not None:
            self.commons.check_room_for_stream()
            with self.commons.streaming(self._batcher.owner(dataset, settings)):
                flow = await self.streamers.reaching(dataset, settings, cursor, step)
                return await serving.one_batch(flow, step, preview), None
        plan = await self.plan(dataset, settings, cursor)
        plan.check_step(step)
        self.commons.check_room_for_stream()
        ahead = self._read_ahead(dataset, plan, step, step + 1, Encodings((), never), preview)
        async with aclosing(ahead.results()) as results:
            return bytes((await anext(results))[1]), plan.rank_steps

    async def plan(self, dataset: Description, settings: Resolved, cursor: Cursor) -> Plan:
        self._check_indexed(dataset, cursor)
        return await self.planner.plan(dataset, settings, cursor)

    def _read_ahead(
        self, dataset: Description, plan: Plan, start: int, stop: int, encodings: Encodings, preview: Preview | None
    ) -> ReadAhead:
        self._batcher.check_batch_size(plan.largest_batch)
        steps = (LargeSteps if is_large(plan) else PlannedSteps)(plan, start, stop)
        names, palette = encodings
        ahead = self._batcher.read_ahead(dataset, plan.settings, plan.cursor.epoch, steps, names, preview, palette)
        if isinstance(steps, LargeSteps):
            steps.tell(ahead.fill)
        return ahead

    def _layout(self, dataset: Description, way: Plan | Flow) -> EpochLayout:
        return EpochLayout(
            way.cursor,
            way.rank_steps if isinstance(way, Plan) else UNKNOWN,
            way.steps if isinstance(way, Plan) else UNKNOWN,
            dataset.probe,
            self.pool.size,
            content=dataset.content,
            warnings=dataset.warnings,
            # A released client would begin an epoch with one version of the code, and go on with another.
            slow_epochs=dataset.slow_epochs or self.settings.reload,
            params=self.variant.params,
            code=self.variant.code,
            served_seed=dataset.defaults.seed if self.has_variants else 0,
            reports=True,
        )

    async def _planned(self, session: Session, read: EpochRead, ahead: ReadAhead, step: int) -> AsyncGenerator[Chunk]:
        async with aclosing(ahead.results()) as results:
            async for result, payload in results:
                step += result.count
                session.cursor, session.step = read.cursor, step
                session.sending(result, len(payload))
                for index, reason in result.skipped:
                    self.commons.board.note_skip(session, read, index, reason)
                yield payload
                session.wait_for("workers")
        yield End(step).pack()

    async def stream(
        self,
        session: Session,
        dataset: Description,
        settings: Resolved,
        cursor: Cursor,
        start: int | None,
        stop: int | None,
        encodings: Sequence[str],
        changes: Sequence[str] = (),
    ) -> AsyncGenerator[Chunk]:
        """Whole frames: `start`, batches, and then `end` or `error`. Each chunk is good until the next is asked for."""
        start, stop = cursor.step if start is None else start, MAX_COUNT if stop is None else stop
        agreed = negotiate(session, encodings)
        session.streams += 1
        self.budget.streams += 1
        admission = ExitStack()
        try:
            session.wait_for("workers")
            if dataset.stream is None:
                plan = await self.plan(dataset, settings, cursor)
                layout = self._layout(dataset, plan)
                read = EpochRead(dataset, self.variant, settings, layout.cursor)
                chunks = self._planned(session, read, self._read_ahead(dataset, plan, start, stop, agreed, None), start)
            else:
                serving.check_reader(dataset, encodings)
                admission.enter_context(self.commons.streaming(self._batcher.owner(dataset, settings)))
                flow = await self.streamers.open(dataset, settings, cursor)
                layout, read = self._layout(dataset, flow), EpochRead(dataset, self.variant, settings, flow.cursor)
                note_skip = partial(self.commons.board.note_skip, session, read)
                chunks = serving.frames(flow, session, start, stop, agreed, note_skip)
            session.begin(layout, start)
            self.commons.note_read(session, read)
            yield layout._replace(changes=changes).pack(session.id)
            async with aclosing(chunks):
                async for chunk in chunks:
                    yield chunk
        except BatchwireError as error:
            session.count_error(str(error))
            self.commons.board.note_error(session, str(error))
            logger.error("Session %s: %s", session.id, error)
            yield error_frame(error)
        finally:
            admission.close()
            self.budget.streams -= 1
            session.streams -= 1
            session.last_used = time.monotonic()
            session.wait_for(session.waiting_for if session.streams else None)
