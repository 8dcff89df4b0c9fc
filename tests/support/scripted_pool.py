"""A real pool over workers that do only what the test tells them, so that every order of events can be chosen."""

import asyncio
import functools
from collections import deque
from contextlib import asynccontextmanager

from batchwire_server.pool.admission import Admission
from batchwire_server.pool.backend import Reply
from batchwire_server.pool.scheduler import Pool


def in_a_loop(test):
    """Runs an async test."""

    @functools.wraps(test)
    def run(*arguments, **named):
        asyncio.run(asyncio.wait_for(test(*arguments, **named), 60))

    return run


async def settle():
    """Lets every task run until it waits for the test."""
    for _ in range(30):
        await asyncio.sleep(0)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


class ScriptedWorker:
    load = "shared"

    def __init__(self, name):
        self.name, self.jobs, self.replies, self.stopped = name, deque(), [], None
        self.recalled, self.interrupted = [], []
        self._events = asyncio.Queue()

    def send(self, job, expected_bytes):
        self.jobs.append(job)

    def recall(self):
        self.recalled.append(self.jobs[0])

    def interrupt(self):
        self.interrupted.append(self.jobs[0])

    async def receive(self):
        if isinstance(event := await self._events.get(), Exception):
            raise event
        return event

    async def stop(self, *, hung=False, refused=False):
        self.stopped = "hung" if hung else "stopped"
        return "was stopped."

    async def finish(self, result=None, payload=b"", **facts):
        """Answers its oldest job, and returns that."""
        self.replies.append(reply := Reply(result, memoryview(payload), **facts))
        job = self.jobs.popleft()
        self._events.put_nowait(reply)
        await settle()
        return job

    async def die(self, error=EOFError):
        self._events.put_nowait(error())
        await settle()


class ScriptedBackend:
    def __init__(self):
        self.started, self.refusal = [], None

    @property
    def workers(self):
        return [worker for worker in self.started if worker.stopped is None]

    async def start_worker(self, lane=False):
        if self.refusal is not None:
            raise self.refusal
        self.started.append(worker := ScriptedWorker(f"worker {len(self.started)}"))
        return worker


@asynccontextmanager
async def scripted_pool(most, timeout=60, **options):
    backend = ScriptedBackend()
    pool = Pool(Admission(backend, [], timeout), most, timeout, **options)
    try:
        await pool.start()
        await settle()
        yield pool, backend
    finally:
        await pool.close()
