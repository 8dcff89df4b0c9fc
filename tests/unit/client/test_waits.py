"""Every wait ends in a batch or an error, against scripted servers that answer and then make no batch."""

import logging
import os
import signal
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest

from batchwire import BatchwireError, UnavailableError
from batchwire.transport.refusals import Deferred, Silence
from batchwire.wire.codec.encode import encode_batch
from batchwire.wire.messages import End, EpochLayout, batch_entries, error_frame
from batchwire.wire.settings import Batching, Cursor
from tests.support import wait_until
from tests.support.faults import take_until_error
from tests.support.scripted_server import ScriptedServer, scripted_loader

pytestmark = pytest.mark.timeout(60)
NO_WORKERS = UnavailableError("The server has no workers.")


@dataclass(eq=False)
class Indexed(ScriptedServer):
    """A server of an indexed dataset, which replicas stripe."""

    def _frames(self, body):
        cut = Batching(batch_size=1, world_size=1)
        cursor = Cursor(fingerprint=self.fingerprint, sampler="sequential", seed=0, draws=self.draws, cut=cut)
        yield EpochLayout(cursor, self.draws, self.draws, {}, 1, slow_epochs=True).pack("")
        stop = self.draws if body["stop"] is None else body["stop"]
        for step in range(body["start"] or 0, stop):
            if step in self.faults:
                yield error_frame(self.faults.pop(step))
                return
            yield from encode_batch([0, step], batch_entries(step, step + 1, [step], (), 0))
        yield End(stop).pack()


@dataclass
class Idle(dict):
    """Faults for a server that loses its workers at a step, and takes each of these times in turn to say so."""

    step: int
    seconds: list
    tries: list = field(default_factory=list)

    def __contains__(self, step):
        return step >= self.step and len(self.tries) < len(self.seconds)

    def pop(self, _):
        self.tries.append(None)
        time.sleep(self.seconds[min(len(self.tries), len(self.seconds)) - 1])
        return NO_WORKERS


@pytest.mark.parametrize("kind", [Indexed, ScriptedServer])
@pytest.mark.parametrize("replicas", [1, 3])
def test_servers_that_answer_but_have_no_workers_are_tried_again_and_given_up_on(kind, replicas):
    servers = [kind(url=f"http://{number}", faults=Idle(3, [0.02] * 10**4)) for number in range(replicas)]
    for server in servers[1:]:
        server.faults.seconds = [0.15] * 10**4
    started = time.monotonic()
    batches, message = take_until_error(scripted_loader(*servers, retry_for=0.5), UnavailableError)
    assert time.monotonic() - started >= 0.5
    assert batches == [[0, 0], [0, 1], [0, 2]]
    assert message.count("no workers") == replicas
    assert len(servers[0].faults.tries) > 1


def test_replicas_that_fail_in_turn_and_never_at_once_are_given_up_on():
    """Each fails only once the other has shown its layout again, and so is back in use."""
    turns = {"http://one": threading.Semaphore(0), "http://two": threading.Semaphore(1)}
    failed, over = [], threading.Event()

    class InTurn(Indexed):
        def _frames(self, body):
            if body["stop"] != 0:
                wait_until(lambda: over.is_set() or turns[self.url].acquire(blocking=False), 60)
                time.sleep(0.05)
                failed.append(self.url)
            elif failed[-1:] == [self.url]:
                (other,) = turns.keys() - {self.url}
                turns[other].release()
            return super()._frames(body)

    loader = scripted_loader(*(InTurn(1, url, faults=Idle(0, [0] * 10**4)) for url in turns), retry_for=0.3)
    try:
        assert take_until_error(loader, UnavailableError)[1].count("no workers") == 2
    finally:
        over.set()
    assert len(failed) > 2


def test_a_batch_that_was_under_way_when_its_replica_died_is_no_recovery(caplog):
    """A replica has two connections, and the batches in one may be read after the other has failed."""
    caplog.set_level(logging.INFO, "batchwire")
    both_asked, has_ended = threading.Barrier(2, timeout=30), threading.Event()

    class Dying(Indexed):
        @contextmanager
        def stream(self, body, interrupt):
            with super().stream(body, interrupt) as readinto:
                if body["stop"] == 0:
                    yield readinto
                    return
                if both_asked.wait():
                    self.down = True
                    raise UnavailableError("The connection failed.")
                wait_until(lambda: caplog.records)
                yield readinto
            has_ended.set()

    class Patient(Indexed):
        def _frames(self, body):
            if body["stop"] != 0:
                has_ended.wait(30)
            return super()._frames(body)

    loader = scripted_loader(Dying(url="http://dying"), Patient())
    assert list(loader) == [[0, step] for step in range(7)]
    assert [record.levelname for record in caplog.records] == ["WARNING"]


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_slow_batch_after_an_outage_may_outlast_retry_for(replicas):
    class Slow(Indexed):
        def _frames(self, body):
            time.sleep(1.2 * (body["stop"] != 0 and not self.faults))
            return super()._frames(body)

    servers = [Slow(1, f"http://{number}", faults={0: NO_WORKERS}) for number in range(replicas)]
    assert list(scripted_loader(*servers, retry_for=1)) == [[0, 0]]


@pytest.mark.parametrize("kind", [Indexed, ScriptedServer])
def test_replicas_are_left_alone_for_as_long_as_they_ask(kind):
    refused, returned = {}, {}

    class Busy(kind):
        @contextmanager
        def stream(self, body, interrupt):
            if body["stop"] != 0 and self not in refused:
                refused[self], (error := Deferred("Full.")).seconds = time.monotonic(), 0.4
                raise error
            if self in refused and body["stop"] == (0 if kind is Indexed else None):
                returned.setdefault(self, time.monotonic())
            with super().stream(body, interrupt) as readinto:
                yield readinto

    assert list(scripted_loader(*(Busy(1, f"http://{number}") for number in range(2)))) == [[0, 0]]
    assert min(returned[server] - refused[server] for server in returned) >= 0.4


def away(loader, loop):
    """Takes one batch, and lets the reader come to wait for room."""
    batch = next(loop)
    (source,) = loader._remote._open
    wait_until(lambda: source._reader_waits)
    return batch


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_stream_that_was_cut_while_it_lay_unread_goes_on_from_the_same_server_in_silence(replicas, caplog):
    first = ScriptedServer(faults={2: None, 4: UnavailableError("It lay unread.")})
    servers = [first, ScriptedServer(url="http://two")][:replicas]
    loader = scripted_loader(*servers, prefetch=1, retry_for=0)
    loop = iter(loader)
    assert [*(away(loader, loop) for _ in range(5)), *loop] == [[0, draw] for draw in range(7)]
    assert (len(first.requests), loader._meter.reconnects, caplog.messages) == (3, 2, [])


def test_only_one_try_is_free_and_none_after_silence():
    loader = scripted_loader(server := ScriptedServer(faults={2: None}), prefetch=1, retry_for=0)
    away(loader, loop := iter(loader))
    server.down = True
    assert take_until_error(loop, UnavailableError)[0] == [[0, 1]]
    stream = loader._remote._stream(None)
    stream.left_unread = True
    assert (stream._was_dropped(NO_WORKERS), stream._was_dropped(Silence("Nothing came."))) == (True, False)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("is_lock_held", [False, True])
def test_a_forked_process_does_not_wait_for_a_reader_that_it_lacks(is_lock_held):
    with scripted_loader(ScriptedServer(), prefetch=1) as loader:
        away(loader, loop := iter(loader))
        (source,) = loader._remote._open
        if not (child := os.fork()):
            code = 1
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(30)
                if is_lock_held:
                    source._lock.acquire(blocking=False)
                code = "forked process" not in take_until_error(loop, BatchwireError)[1]
            finally:
                os._exit(code)
        assert os.waitpid(child, 0)[1] == 0
        assert len(list(loop)) == 6
