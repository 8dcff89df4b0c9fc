"""One epoch's batches from several replicas at once, in order.

Each replica has threads that lease the earliest free steps, so a slow one comes back for less. A replica gets leases
only after it has shown the same layout of the epoch as the others, and must show it again after any failure.
"""

import logging
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import TypeVar

from batchwire.errors import BatchwireError, DataError, LimitError, UnavailableError
from batchwire.streams.replicas.failover import Failover, named, patience_left
from batchwire.streams.replicas.leases import Lease, LeaseTable
from batchwire.streams.replicas.replica import Replica
from batchwire.streams.retry import FIRST_CONTACT_SECONDS, asked_pause, next_pause
from batchwire.streams.stream import check_same, read_span
from batchwire.transport.socket import Interrupt
from batchwire.wire.messages import Batch, End, EpochLayout, Notice

logger = logging.getLogger("batchwire")

_THREADS = 2  # Per replica: one lease keeps its workers busy while the other ends and the next is asked for.
_WINDOW_BYTES = 256 * 2**20  # Per replica, of batches leased and not yet handed over.
_WINDOW_STEPS = 2048  # The same for small batches.
_FIRST_WINDOW_STEPS = 16  # Until the size of a batch is known.
_LATE = 3  # A lease that holds everything up for this many of another replica's leases is hedged by that one.
_LATE_SECONDS = 0.1  # And never sooner than this.

Found = TypeVar("Found")
# A replica's health: the layout that it agreed on, and so in use; the error that put it out of use; or not yet checked.
# Each read has its own, since an error may be the request's, and must not stop the reads beside it.
_Health = EpochLayout | BatchwireError | None


class Striped(Failover):
    """A stream over several replicas. Once they have agreed, a streamed dataset is read from one at a time."""

    _started = False
    _read: "_Read | None" = None

    def read(self, stop: int | None = None, *, speculative: bool = False) -> Generator[EpochLayout | Batch]:
        self._read = read = _Read(self, speculative)
        with closing(read):
            if self._interrupt.is_set():
                return
            read.launch()
            layout = read.agree()
            if not self._started:
                self._started = True
                yield layout
            step = layout.cursor.step if self.step is None else self.step
            if layout.streamed and stop != 0:
                read.close()
                yield from super().read(stop, speculative=speculative)
                return
            for batch in read.batches(step, layout.steps if stop is None else min(stop, layout.steps)):
                self.step = batch.step + 1
                yield batch

    def close(self) -> None:
        super().close()
        if self._read is not None:
            self._read.close()


class _Read:
    """One `read` of a striped stream: its threads, and the health of each replica."""

    def __init__(self, stream: Striped, speculative: bool) -> None:
        self._stream, self._replicas, self._speculative = stream, stream.replicas, speculative
        self._patience = 0 if speculative else stream.retry_for
        self._lock = threading.RLock()  # Reentrant, since the garbage collector may close a loader on any thread.
        self._arrived, self._freed = threading.Condition(self._lock), threading.Condition(self._lock)
        self._over = threading.Event()
        self._table: LeaseTable[Batch | BatchwireError] = LeaseTable(0, 0)
        self._health: dict[Replica, _Health] = dict.fromkeys(self._replicas)
        self._failures: dict[Replica, tuple[float, BatchwireError]] = {}  # The latest of each, and when it came.
        self._first_contact = not stream.identity.known  # Until all have answered, there is nothing to compare with.
        self._requests: dict[object, Interrupt] = {}
        self._wake_every = 1  # Steps. Waking the threads for every small batch would cost more than the batch.
        self._crash: BaseException | None = None

    def launch(self) -> None:
        for replica in self._replicas:
            for thread in range(_THREADS):
                threading.Thread(
                    target=self._run, args=(replica, thread), name="batchwire-replica", daemon=True
                ).start()

    def close(self) -> None:
        with self._lock:
            self._over.set()
            for interrupt in self._requests.values():
                interrupt.set()
            self._notify()

    def agree(self) -> EpochLayout:
        """The epoch's layout. A loader's first waits for every replica, and refuses any that differs."""
        stream = self._stream
        with self._lock:
            if self._first_contact:
                first = self._wait(self._any_layout)
                self._arrived.wait_for(lambda: None not in self._health.values(), FIRST_CONTACT_SECONDS)
                first = self._any_layout() or first
                answers = {replica: answer for replica, answer in self._health.items() if answer is not None}
                for replica, answer in answers.items():
                    if isinstance(answer, EpochLayout):
                        check_same(first, answer)
                    elif not isinstance(answer, UnavailableError):
                        raise named(replica, answer)
                stream.identity.check(first)
                self._first_contact = False
                for replica, answer in answers.items():
                    self._judge(replica, answer)
            return self._wait(lambda: stream.layout)

    def _any_layout(self) -> EpochLayout | None:
        return next((health for health in self._health.values() if isinstance(health, EpochLayout)), None)

    def _in_use(self, replica: Replica) -> bool:
        return isinstance(self._health[replica], EpochLayout)

    def batches(self, start: int, stop: int) -> Iterator[Batch]:
        with self._lock:
            self._table = LeaseTable(start, stop)
            table = self._table
            self._notify()
        while table.head < stop:
            with self._lock:
                if (item := table.take()) is None:
                    self._freed.notify_all()
                    item = self._wait(table.take)
                elif table.head % self._wake_every == 0:
                    self._freed.notify_all()
            if isinstance(item, BatchwireError):
                raise item
            yield item

    def _wait(self, found: Callable[[], Found | None]) -> Found:
        """The clock starts once every replica has failed during this wait, and a layout does not stop it.

        As with one server, an attempt that is in progress when the time is up may end, since a batch may just be slow.
        """
        began, lost_since = time.monotonic(), None
        while not (value := found()):
            if self._over.is_set():
                raise self._crash or UnavailableError("The stream was closed.")
            if lost_since is None and self._all_failed(began):
                lost_since = time.monotonic()
            if lost_since is not None and (faults := self._all_failed(lost_since + self._patience)):
                self._arrived.wait(min(patience_left(faults, self._patience, lost_since), 60))
            else:
                self._arrived.wait()
        return value

    def _all_failed(self, since: float) -> dict[Replica, BatchwireError]:
        """Each replica's fault if all are out of use or have failed from that time on, and otherwise nothing."""
        faults = {one: fault for one, (when, fault) in self._failures.items() if when >= since}
        faults |= {one: answer for one, answer in self._health.items() if isinstance(answer, BatchwireError)}
        return {one: faults[one] for one in self._replicas} if len(faults) == len(self._replicas) else {}

    def _notify(self) -> None:
        self._arrived.notify_all()
        self._freed.notify_all()

    def _run(self, replica: Replica, thread: int) -> None:
        try:
            if thread == 0:
                self._check(replica)
            while not self._over.is_set():
                if lease := self._lease(replica, thread):
                    self._fetch(replica, lease)
                elif thread == 0:
                    replica.pause = next_pause(replica.pause)
                    asked = min(asked_pause(self._health[replica]), self._patience / 2)  # Leaves time for a try.
                    if not self._over.wait(max(replica.pause, asked)) and not self._in_use(replica):
                        self._check(replica)
        except BaseException as error:
            self._crash = error
            self.close()

    @contextmanager
    def _span(self, replica: Replica, lease: Lease | None) -> Iterator[Generator[EpochLayout | Batch]]:
        key, request, interrupt = lease or replica, self._stream.request, Interrupt()
        with self._lock:
            self._requests[key] = interrupt
            if self._over.is_set() or (lease and lease.superseded):
                interrupt.set()
        if self._speculative or lease is None:
            request = replace(request, session=None)
        start, stop = (lease.step, lease.stop) if lease else (None, 0)

        def show(message: Notice | End) -> None:
            if isinstance(message, Notice) and not message.warning:
                logger.info("%s at %s: %s", request.dataset, replica.connection.url, message.message)

        try:
            span = read_span(replica.connection, request, start, stop, interrupt, self._stream.allocate, show)
            with closing(span) as items:
                yield items
        finally:
            with self._lock:
                del self._requests[key]

    def _check(self, replica: Replica) -> None:
        answer: EpochLayout | Batch | BatchwireError
        try:
            with self._span(replica, None) as items:
                (answer,) = items
        except BatchwireError as error:
            answer = error
        assert not isinstance(answer, Batch)
        with self._lock:
            self._health[replica] = answer
            if not self._first_contact and not self._over.is_set():
                self._judge(replica, answer)
            self._notify()

    def _judge(self, replica: Replica, answer: EpochLayout | BatchwireError) -> None:
        stream = self._stream
        if isinstance(answer, EpochLayout):
            try:
                stream.identity.check(answer)
                check_same(stream.layout or answer, answer)
            except BatchwireError as error:
                answer = error
            else:
                stream.adopt(answer)
                replica.workers = answer.workers
        self._health[replica] = answer
        if isinstance(answer, EpochLayout) or self._over.is_set():
            return
        self._failures[replica] = time.monotonic(), answer
        if self._any_layout() or isinstance(answer, UnavailableError):
            stream.retry.outages += replica.log_outage(answer)

    def _lease(self, replica: Replica, thread: int) -> Lease | None:
        """Waits for one. `None` once there is something else to do."""
        with self._lock:
            while not self._over.is_set() and (thread or self._in_use(replica)):
                table, now, seconds = self._table, time.monotonic(), None
                if self._in_use(replica):
                    size, window = self._sizes(replica)
                    if lease := table.grant(replica, size, window, now):
                        return lease
                    self._wake_every = size
                    if late := table.straggler(replica):
                        seconds = late.since + max(_LATE * replica.lease_seconds, _LATE_SECONDS) - now
                        if seconds <= 0:
                            return table.hedge(replica, late, now)
                self._freed.wait(seconds)
        return None

    def _sizes(self, replica: Replica) -> tuple[int, int]:
        """Of this replica's next lease, and of the window, in steps."""
        largest = max(one.batch_bytes for one in self._replicas)
        own = max(2 * _THREADS, min(_WINDOW_STEPS, int(_WINDOW_BYTES / largest))) if largest else _FIRST_WINDOW_STEPS
        # Near the end, leases shrink so that all replicas finish together.
        share = max(replica.workers, self._table.unleased // (_THREADS * len(self._replicas)))
        return min(replica.lease_steps, own // (2 * _THREADS), share), own * len(self._replicas)

    def _fetch(self, replica: Replica, lease: Lease) -> None:
        first, size, started, opening = lease.step, 0, False, 0.0
        fault: BatchwireError | None = None
        outage = replica.outage
        try:
            with self._span(replica, lease) as items:
                for item in items:
                    if isinstance(item, EpochLayout):
                        check_same(self._stream.layout or item, item)
                        replica.workers, started, opening = item.workers, True, time.monotonic() - lease.since
                        continue
                    size += item.size
                    if replica.outage == outage:  # Or else this batch may have been sent before the replica failed.
                        replica.log_recovery()
                    with self._lock:
                        self._table.add(lease, item)
                        if lease.step == self._table.head + 1:
                            self._arrived.notify_all()
        except BatchwireError as error:
            fault = error
        with self._lock:
            replica.learn(lease.step - first, size, time.monotonic() - lease.since, opening)
            if lease.superseded:
                if lease.step == first and self._in_use(replica):
                    self._health[replica] = None  # It may be frozen.
            elif started and isinstance(fault, DataError | LimitError):
                self._table.add_failure(lease, named(replica, fault))  # The batch's own, and not the replica's.
            elif fault is not None:
                self._judge(replica, fault)
            for rival in self._table.release(lease):
                if rival in self._requests:
                    self._requests[rival].set()
            self._notify()
