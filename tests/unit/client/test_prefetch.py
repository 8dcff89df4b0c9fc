"""The prefetcher: a bounded queue in front of a stream, which may begin as a speculation."""

import os
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

from batchwire import BatchwireError, DataError
from batchwire.delivery.batches import batches
from batchwire.delivery.devices import Delivery
from batchwire.stats import Meter
from batchwire.streams.link import Link
from batchwire.streams.prefetch import Prefetcher
from batchwire.wire.messages import Batch
from tests.support import wait_until

MB = 2**20


class Steps:
    """A stream of empty batches. As a real one does, it goes on where its last read stopped."""

    def __init__(self, steps, size=1, fail_at=None, hang_at=None):
        self.steps, self.size, self.fail_at, self.hang_at = steps, size, fail_at, hang_at
        self.request = SimpleNamespace(link=Link())
        self.sent, self.reads, self.closed = 0, [], threading.Event()

    def read(self, stop=None, *, speculative=False):
        self.reads.append((stop, speculative))
        while self.sent < min(self.steps, stop or self.steps):
            if self.sent == self.hang_at:
                self.closed.wait()
            if self.sent == self.fail_at:
                raise DataError("torn page")
            self.sent += 1
            yield Batch(self.sent - 1, self.sent, [], [], 0, None, [], [], self.size)

    def close(self):
        self.closed.set()


def rest(source):
    return [batch.step for batch in iter(source.get, None)]


def stalled(source):
    """How far the stream had been read when the thread came to wait for room."""
    wait_until(lambda: source._reader_waits)
    return source.stream.sent


def stopped(source):
    wait_until(lambda: not source._thread.is_alive())
    return source.stream.sent


@pytest.mark.parametrize("limit", [None, 1, 2, 7])
def test_every_batch_comes_once_and_in_order(limit):
    with closing(Prefetcher(Steps(1000), limit)) as source:
        assert rest(source) == list(range(1000))
        assert (source.complete, source.get()) == (True, None)


@pytest.mark.parametrize(
    ("limit", "size", "ahead"),
    [(5, 1, 5), (5, 100 * MB, 5), (None, 1, 256), (None, 16 * MB, 4), (None, 100 * MB, 2)],
    ids=["as asked", "as asked, however large", "by count", "by bytes", "two at least"],
)
def test_it_reads_ahead_only_as_far_as_its_bound(limit, size, ahead):
    with closing(Prefetcher(Steps(1000, size), limit)) as source:
        assert stalled(source) == ahead


def test_the_thread_is_woken_only_once_half_the_queue_is_free():
    with closing(Prefetcher(Steps(1000), None)) as source:
        stalled(source)
        for _ in range(128):
            source.get()
        assert stalled(source) == 256
        source.get()
        assert stalled(source) == 256 + 129


def test_an_error_comes_after_every_batch_before_it():
    with closing(Prefetcher(Steps(10, fail_at=3), None)) as source:
        stopped(source)
        assert [source.get().step for _ in range(3)] == [0, 1, 2]
        with pytest.raises(DataError, match="torn page"):
            source.get()


@pytest.mark.parametrize(("limit", "ahead"), [(None, 8), (3, 3)])
def test_a_speculation_stops_early_holds_no_thread_and_goes_on_when_confirmed(limit, ahead):
    with closing(Prefetcher(Steps(20), limit, speculative_steps=8)) as source:
        assert (stopped(source), source.complete) == (ahead, False)
        source.confirm()
        assert rest(source) == list(range(20))
        assert source.stream.reads == [(8, True), (None, False)]


def test_a_speculation_that_is_confirmed_while_it_reads_loses_nothing():
    with closing(Prefetcher(stream := Steps(20, hang_at=2), None, speculative_steps=8)) as source:
        wait_until(lambda: stream.sent == 2)
        source.confirm()
        stream.closed.set()
        assert rest(source) == list(range(20))


def test_a_speculations_failure_is_forgotten():
    with closing(Prefetcher(stream := Steps(5, fail_at=2), None, speculative_steps=8)) as source:
        stopped(source)
        stream.fail_at = None
        source.confirm()
        assert rest(source) == list(range(5))


@pytest.mark.parametrize("hang_at", [None, 1], ids=["waiting for room", "waiting for the server"])
def test_closing_ends_the_thread_and_is_never_taken_for_the_epochs_end(hang_at):
    source = Prefetcher(stream := Steps(1000, hang_at=hang_at), 2)
    wait_until(lambda: stream.sent == (hang_at or 2))
    source.close()
    assert stopped(source) <= (hang_at or 2) + 1
    with pytest.raises(BatchwireError, match="was closed"):
        source.get()


def test_a_forked_child_closes_nothing_and_takes_no_lock(monkeypatch):
    with closing(Prefetcher(Steps(9), 1)) as source:
        stalled(source)
        with source._lock, monkeypatch.context() as forked:
            forked.setattr(os, "getpid", os.getppid)
            source.close()
        assert not source.stream.closed.is_set()


def test_a_batch_that_was_staged_ahead_is_not_given_once_the_loader_has_another_state():
    delivery, source = Delivery(torch.device("cpu"), False), Prefetcher(Steps(9), 4)
    delivery.ahead = True  # As on a GPU.
    stalled(source)
    loop = batches(source, delivery, Meter(), 9)
    assert next(loop)[0].step == 0
    source.close()
    with pytest.raises(BatchwireError, match="given another state"):
        next(loop)
