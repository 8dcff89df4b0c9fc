"""A server's service and workers in the test's own process, with no socket, for tests that need very many streams."""

import asyncio
import io
import pickle
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import NamedTuple

from batchwire.wire.codec.decode import build_batch, decode_arrays
from batchwire.wire.frames import ENCODINGS
from batchwire.wire.messages import parse_batch
from batchwire.wire.reader import FrameReader, allocate_aligned
from batchwire.wire.settings import MAX_COUNT, Cursor, Sampling
from batchwire_server.config.server import ServerSettings
from batchwire_server.ipc.slots import Inline
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.pool.admission import Admission
from batchwire_server.pool.backend import Reply
from batchwire_server.pool.scheduler import Pool
from batchwire_server.sessions.service import Service
from batchwire_server.sessions.streams.flow import Sent
from batchwire_server.worker.runner import Runner


class InlineWorker:
    name, load = "inline", "inline"

    def __init__(self, backend):
        self._backend, self._jobs = backend, asyncio.Queue()

    def send(self, job, expected_bytes):
        self._jobs.put_nowait(pickle.dumps(job))

    async def receive(self):
        self._backend.jobs.append(job := pickle.loads(await self._jobs.get()))
        await asyncio.sleep(0)
        return Reply(self._backend.runner.run(job, (output := Inline()).write), memoryview(output.data))

    async def stop(self, *, hung=False):
        return "was stopped."


class InlineBackend:
    def __init__(self, runner):
        self.runner, self.jobs = runner, []

    async def start_worker(self):
        return InlineWorker(self)


class Step(NamedTuple):
    batch: object
    repeated: int
    skipped: list
    last: bool
    cursor: Cursor  # After it.


class Reading(NamedTuple):
    steps: list
    end: Cursor | None
    told: list


class InlineServer:
    def __init__(self, service, backend):
        self.service, self.jobs, self.dataset = service, backend.jobs, service.dataset("data")

    async def adapt(self, cursor, **settings):
        return await self.service.adapt(self.dataset, Sampling(**settings), cursor)

    async def read(self, cursor=None, start=None, stop=MAX_COUNT, **settings):
        """One rank's steps of a streamed dataset."""
        cursor = cursor or Cursor()
        resolved = await self.service.resolve(self.dataset, Sampling(**settings), cursor)
        flow = await self.service.streamers.open(self.dataset, resolved, cursor)
        steps, told = [], []
        async for item in flow.results(cursor.step if start is None else start, stop, ENCODINGS):
            if not isinstance(item, Sent):
                told.append(item)
                continue
            reader = FrameReader(io.BytesIO(item.payload).readinto, allocate_aligned)
            for number, place in enumerate(item.places.places, 1):
                frame = parse_batch(reader.read())
                after = replace(flow.cursor, step=frame.step + 1, consumed=frame.consumed, place=place)
                last = item.places.last and number == len(item.places.places)
                steps.append(
                    Step(build_batch(frame, decode_arrays(frame)), frame.repeated, [*frame.skipped], last, after)
                )
        return Reading(steps, flow.end, told)

    async def ranks(self, world_size, cursor=None, **settings):
        ranks = (self.read(cursor, rank=rank, world_size=world_size, **settings) for rank in range(world_size))
        return await asyncio.gather(*ranks)


@asynccontextmanager
async def inline_server(target, workers=2):
    settings = ServerSettings()
    backend = InlineBackend(Runner({"data": target if isinstance(target, Pipeline) else Pipeline(target)}, settings))
    pool = Pool(Admission(backend, ["data"], 60), workers, 60)
    try:
        await pool.start()
        yield InlineServer(Service(pool, settings), backend)
    finally:
        await pool.close()


def on_server(target, work, workers=2):
    """The result of `await work(server)`, on a server that has done nothing yet."""

    async def run():
        async with inline_server(target, workers) as server:
            return await work(server)

    return asyncio.run(run())
