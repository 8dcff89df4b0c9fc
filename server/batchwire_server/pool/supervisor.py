"""The supervisor of one worker, which replaces it when it dies, hangs, grows too large or keeps to unwanted work."""

import asyncio
import logging
import time
from dataclasses import dataclass

from batchwire.errors import BatchwireError, UnavailableError
from batchwire_server.config.server import MB
from batchwire_server.faults import KilledWorkers, NodeLost, WorkerLost
from batchwire_server.ipc.descriptors import is_shortage, out_of_files
from batchwire_server.ipc.jobs import name_job
from batchwire_server.pool.admission import Admission
from batchwire_server.pool.backend import Worker
from batchwire_server.pool.dispatch import Dispatcher, LiveWorker
from batchwire_server.pool.fair_queue import Request

logger = logging.getLogger("batchwire")

_RESTART_SECONDS = (0.1, 10)  # The first and the longest pause after a worker fails to start.
_RECALL_SECONDS = 0.2  # For an unwanted job to end by itself. Loops are left all the time, and most jobs are quick.
_UNWIND_SECONDS = 0.5  # For an interrupted worker to leave its `with` blocks, before it is killed.
_MOST_LOSSES = 10  # Of workers under one job, though it is not to blame, after which its trainer is told to try again.


@dataclass
class Tally:
    """What has become of one pool's workers."""

    restarts: int = 0  # Died or hung.
    outgrown: int = 0
    failure: str = ""  # Why the last worker did not start. Empty once one has.


class Supervisor:
    """One place in the pool, and the task that keeps a worker in it."""

    def __init__(
        self,
        admission: Admission,
        dispatcher: Dispatcher,
        tally: Tally,
        worker: Worker | None = None,
        is_extra: bool = False,
    ) -> None:
        self._admission, self._dispatcher, self._tally, self._is_extra = admission, dispatcher, tally, is_extra
        self.live: LiveWorker | None = None
        self.needed_at = time.monotonic()  # For an extra.
        self._unwanted: tuple[Request, float] | None = None  # The job that its worker is on for nobody, and since when.
        self._is_recalled = self._is_interrupted = self._is_evicted = self._is_outgrown = False
        self.task = asyncio.create_task(self._supervise(worker))

    @property
    def is_busy(self) -> bool:
        return self.live is not None and bool(self.live.running)

    def end(self) -> None:
        if self.live is not None:
            self.live.is_leaving = True
        self.task.cancel()

    def wind_down(self, is_leaving: bool) -> None:
        """Keeps further jobs from its worker, or lets them come again."""
        if self.live is not None:
            self.live.is_leaving = is_leaving or self._is_outgrown or self._is_evicted

    def stop_unwanted(self, now: float, grace: float) -> None:
        """Asks the worker to drop a job that was cancelled, and replaces one that is still on it after `grace`."""
        live = self.live
        if live is None or not live.running or not live.running[0].future.done():
            self._unwanted = None
            return
        if self._unwanted is None or self._unwanted[0] is not live.running[0]:
            self._unwanted, self._is_recalled, self._is_interrupted = (live.running[0], now), False, False
        waited = now - self._unwanted[1]
        if waited >= min(_RECALL_SECONDS, grace) and not self._is_recalled:
            self._is_recalled = True
            live.worker.recall()
        if waited >= grace and not (self._is_interrupted or live.deadline.expired()):
            # Killed outright, it might hold a lock that the dataset shares between workers, and stop all the others.
            self._is_interrupted = self._is_evicted = live.is_leaving = True
            live.worker.interrupt()
            live.deadline.reschedule(asyncio.get_running_loop().time() + _UNWIND_SECONDS)

    async def _supervise(self, worker: Worker | None) -> None:
        tally, pause = self._tally, _RESTART_SECONDS[0]
        while True:
            try:
                worker = worker or await self._admission.new_worker(self._is_extra)
            except (BatchwireError, WorkerLost, OSError) as error:
                tally.failure = f"A new worker {error}" if isinstance(error, WorkerLost) else str(error)
                logger.error("%s", tally.failure)
                if not self._dispatcher.live:
                    self._dispatcher.fail_queue(f"The server has no workers. {tally.failure}")
                await asyncio.sleep(pause)
                pause = min(2 * pause, _RESTART_SECONDS[1])
                continue
            tally.failure = ""
            await self._use(worker)
            worker, pause = None, _RESTART_SECONDS[0]

    async def _use(self, worker: Worker) -> None:
        """Until it has been stopped."""
        self.live = live = LiveWorker(worker, self._is_extra)
        self._is_evicted = self._is_outgrown = False
        jobs: list[Request] = []
        try:
            async with live.deadline:
                self._dispatcher.join(live)
                try:
                    await self._serve(live)
                finally:
                    self.live, jobs = None, self._dispatcher.leave(live)
        except Exception as error:
            if not isinstance(error, EOFError | TimeoutError):
                self._own_up(worker, jobs, error)
            elif self._is_evicted:
                logger.debug("Replacing a worker (%s), which is on a job that nobody wants.", worker.name)
            else:
                await self._replace(worker, jobs, error)
                return
        except asyncio.CancelledError:
            self._dispatcher.put_back(jobs)
            await worker.stop()
            raise
        self._dispatcher.put_back(jobs)
        await worker.stop()

    async def _serve(self, live: LiveWorker) -> None:
        while live.running or not (self._is_outgrown or self._is_evicted):
            self._dispatcher.dispatch()
            reply = await live.worker.receive()
            if reply.outgrown and not self._is_outgrown:
                self._is_outgrown = live.is_leaving = True
                self._tally.outgrown += 1
                logger.log(
                    logging.WARNING if self._tally.outgrown == 1 else logging.INFO,
                    "Replacing a worker (%s), whose own memory has grown by %s MB, which is past worker_growth_mb. "
                    "No batch changes. If your code is meant to keep that much, raise the setting.",
                    live.worker.name,
                    f"{reply.outgrown // MB:,}",
                )
            self._dispatcher.settle(live, reply)

    def _own_up(self, worker: Worker, jobs: list[Request], error: Exception) -> None:
        """The fault is this process's, so neither the worker nor its job is blamed."""
        self._tally.restarts += 1
        if is_shortage(error):
            reason = str(out_of_files())
        else:
            logger.exception("Cannot deal with a worker (%s).", worker.name)
            reason = f"The server could not take its reply: {error!r}"
        _count_loss(jobs, reason)

    async def _replace(self, worker: Worker, jobs: list[Request], error: Exception) -> None:
        self._tally.restarts += 1
        hung, dispatcher = isinstance(error, TimeoutError), self._dispatcher
        if isinstance(error, NodeLost):
            _count_loss(jobs, "The last one went with its node.")
        suspects = [] if isinstance(error, NodeLost) else jobs[:1]
        dispatcher.put_back(jobs[len(suspects) :])
        try:
            ending = await worker.stop(hung=hung)
        except asyncio.CancelledError:  # The pool shrank meanwhile, and its job must not go with it.
            dispatcher.put_back(suspects)
            raise
        if hung:
            ending = f"was still at it after batch_timeout={dispatcher.timeout:g} seconds. {ending}"
        doing = "".join(f", on {name_job(suspect.job)}" for suspect in suspects)
        logger.warning("Replacing a worker (%s%s), which %s", worker.name, doing, ending)
        for suspect in suspects:
            suspect.deaths += 1
            if suspect.deaths >= suspect.attempts and not suspect.future.done():
                suspect.future.set_exception(KilledWorkers(name_job(suspect.job), suspect.deaths, ending))
        dispatcher.put_back(suspects)


def _count_loss(jobs: list[Request], reason: str) -> None:
    for request in jobs[:1]:
        request.losses += 1
        if request.losses >= _MOST_LOSSES and not request.future.done():
            lost = f"{request.losses} workers were lost on {name_job(request.job)}, through no fault of its own."
            request.future.set_exception(UnavailableError(f"{lost} {reason}"))
