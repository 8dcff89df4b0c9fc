"""A thread that reads a stream ahead of the training loop.

It only receives bytes. Building tensors gives up the GIL many times a batch, so that is left to the loop's thread.
"""

import os
import threading
import time
from collections import deque
from contextlib import closing, suppress

from batchwire.errors import BatchwireError
from batchwire.streams.stream import Stream
from batchwire.wire.messages import Batch, EpochLayout

_AUTOMATIC_BYTES = 64 * 2**20
_AUTOMATIC_BATCHES = (2, 256)  # The least and the most, whatever their size.
_JOIN_SECONDS = 1.0  # A reader that is still connecting is left to notice by itself.


class Prefetcher:
    """A bounded queue of one stream's messages, and the thread that fills it.

    A prefetcher with `speculative_steps` reads only that many, and keeps any failure to itself, until it is confirmed.
    """

    def __init__(self, stream: Stream, batches: int | None, speculative_steps: int | None = None) -> None:
        self.stream = stream
        self._least, self._most = _AUTOMATIC_BATCHES if batches is None else (batches, batches)
        self._speculative_steps = speculative_steps
        self._items: deque[EpochLayout | Batch] = deque()
        self._bytes = 0
        self._lock = threading.Lock()  # Taken directly: through the condition, it costs two Python calls a batch.
        self._changed = threading.Condition(self._lock)
        self._reader_waits = self._loop_waits = self._closed = self._paused = False
        self._error: BaseException | None = None
        self.complete = False  # The stream has ended, well or badly.
        self._owner = os.getpid()
        self._launch()

    def confirm(self) -> None:
        with self._lock:
            self._speculative_steps, paused = None, self._paused
        if paused:
            self._launch()

    def get(self) -> EpochLayout | Batch | None:
        """The next item, or `None` at the end. An error is raised in its place, after everything before it."""
        if self._lock.locked():
            self._check_owner()
        with self._lock:
            while not self._items and not self.complete and not self._closed:
                self._check_owner()
                self._loop_waits, since = True, time.perf_counter()
                self._changed.wait()
                self.stream.request.link.waited(since)
            self._loop_waits = False
            self.check_open()
            if self._items:
                return self._pop()
        if self._error is not None:
            raise self._error
        return None

    def _check_owner(self) -> None:
        """Before any wait for the reader, whose thread a fork does not take along."""
        if os.getpid() != self._owner:
            raise BatchwireError("A forked process cannot go on with its parent's loop. Begin a new loop in it.")

    def check_open(self) -> None:
        if self._closed:
            raise BatchwireError("The loader was closed, or given another state, while this loop was running.")

    def put_back(self, layout: EpochLayout) -> None:
        with self._lock:
            self._items.appendleft(layout)

    def ready(self) -> bool:
        return bool(self._items)

    def close(self) -> None:
        self._closed = True
        if os.getpid() != self._owner:  # A forked child shares the sockets, and may have inherited a lock held.
            return
        self.stream.close()
        # The garbage collector may call this on the reader's own thread, which may hold the lock.
        if self._thread is not threading.current_thread():
            with self._lock:
                self._items.clear()
                self._changed.notify_all()
            self._thread.join(_JOIN_SECONDS)

    def _launch(self) -> None:
        self._thread = threading.Thread(target=self._run, name="batchwire-reader", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        if (stop := self._speculative_steps) is not None:
            with suppress(Exception):  # Whatever it was comes up again if the read is confirmed.
                self._read(stop)
            with self._lock:
                if self._speculative_steps is not None:
                    self._paused = True
                    return
        try:
            self._read(None)
        except BaseException as error:
            self._error = error
        with self._lock:
            self.complete = True
            self._changed.notify_all()

    def _read(self, stop: int | None) -> None:
        with closing(self.stream.read(stop, speculative=stop is not None)) as items:
            for item in items:
                with self._lock:
                    if self._closed:
                        return
                    self._items.append(item)
                    self._bytes += item.size if isinstance(item, Batch) else 0
                    if self._loop_waits:
                        self._loop_waits = False
                        self._changed.notify_all()
                    while self._is_full(1.0) and isinstance(item, Batch) and not self._closed:
                        if self._speculative_steps is not None:
                            return
                        self._reader_waits = self.stream.left_unread = True
                        self._changed.wait()

    def _pop(self) -> EpochLayout | Batch:
        item = self._items.popleft()
        self._bytes -= item.size if isinstance(item, Batch) else 0
        # Waking the reader for every small batch would cost more than the batch.
        if self._reader_waits and not self._is_full(0.5):
            self._reader_waits = False
            self._changed.notify_all()
        return item

    def _is_full(self, share: float) -> bool:
        count = len(self._items)
        return count >= self._least and (count >= share * self._most or self._bytes >= share * _AUTOMATIC_BYTES)
