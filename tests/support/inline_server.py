"""A server's service and workers in the test's own process, with no socket, for tests that need very many streams."""

import asyncio
import copy
import io
import pickle
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from batchwire.wire.codec.decode import build_batch, decode_arrays
from batchwire.wire.frames import ENCODINGS
from batchwire.wire.messages import parse_batch
from batchwire.wire.reader import FrameReader, allocate_aligned
from batchwire.wire.settings import MAX_COUNT, Cursor, Sampling
from batchwire_server.config.server import ServerSettings
from batchwire_server.ipc.jobs import Describe
from batchwire_server.ipc.slots import Inline
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.pipeline.generators import global_states, set_global_states
from batchwire_server.pipeline.torch_internals import swap_worker_info
from batchwire_server.pool.admission import Admission
from batchwire_server.pool.backend import Reply
from batchwire_server.pool.scheduler import Pool
from batchwire_server.sessions.service import Service
from batchwire_server.sessions.streams.flow import Sent
from batchwire_server.worker.runner import Runner


class InlineWorker:
    name, load = "inline", "inline"

    def __init__(self, backend, runner):
        self._backend, self._runner, self._jobs = backend, runner, asyncio.Queue()

    def send(self, job, expected_bytes):
        self._jobs.put_nowait(pickle.dumps(replace(job, probe=self._backend.probe) if type(job) is Describe else job))

    def recall(self):
        """Its jobs end before anything else runs."""

    interrupt = recall

    async def receive(self):
        self._backend.jobs.append(job := pickle.loads(await self._jobs.get()))
        await asyncio.sleep(0)
        return Reply(self._runner.run(job, (output := Inline()).write), memoryview(output.data))

    async def stop(self, *, hung=False, refused=False):
        return "was stopped."


class InlineLane:
    """A runner with a dataset and global generators of its own, as in a process of its own."""

    def __init__(self, pipeline, settings):
        self._runner, self._states = Runner({"data": copy.deepcopy(pipeline)}, settings), global_states()
        self._info = None

    def run(self, job, write):
        set_global_states(self._states)
        swap_worker_info(self._info)
        result = self._runner.run(job, write)
        self._states, self._info = global_states(), swap_worker_info(None)
        return result


class InlineBackend:
    def __init__(self, pipeline, settings, probe):
        self.runner, self.jobs, self.probe = Runner({"data": pipeline}, settings), [], probe
        self._new_lane = partial(InlineLane, pipeline, settings)

    async def start_worker(self, lane=False):
        return InlineWorker(self, self._new_lane() if lane else self.runner)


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
            reader = FrameReader(io.BytesIO(bytes(item.payload)).readinto, allocate_aligned)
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
async def inline_server(target, workers=2, probe=True, **options):
    settings = ServerSettings(**options)
    backend = InlineBackend(target if isinstance(target, Pipeline) else Pipeline(target), settings, probe)
    pool = Pool(Admission(backend, ["data"], 60), workers, 60)
    service = Service(pool, settings)
    try:
        await pool.start()
        yield InlineServer(service, backend)
    finally:
        await service.streamers.close()
        await pool.close()


def on_server(target, work, workers=2, **options):
    """The result of `await work(server)`, on a server that has done nothing yet."""

    async def run():
        async with inline_server(target, workers, **options) as server:
            return await work(server)

    return asyncio.run(run())
