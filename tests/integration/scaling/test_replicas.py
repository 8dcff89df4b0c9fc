import logging
import signal

import pytest

from batchwire import AuthError, RemoteLoader, SettingsError, StateError, UnavailableError
from batchwire.streams.stream import Identity
from batchwire.wire.messages import EpochLayout
from batchwire.wire.settings import Batching, Cursor
from tests.support import assert_same, free_port, get_json, reader_threads, running, wait_until
from tests.support.contract import Contract
from tests.support.proxy import Proxy
from tests.support.scaling import assert_same_epoch, epoch, server


@pytest.fixture(scope="module")
def delay(tmp_path_factory):
    """The seconds in this file are added to each sample of the last replica."""
    return tmp_path_factory.mktemp("delay") / "seconds"


@pytest.fixture(scope="module")
def replicas(delay):
    with running(server("--workers", 1), server("--workers", 3), server("--workers", 1, DELAY=str(delay))) as three:
        yield three


@pytest.fixture
def url(replicas):
    return [one.url for one in replicas]


@pytest.fixture(scope="module")
def slow_epoch(replicas):
    """From the one server that has three workers, which `TestLocalWorkers` holds to the batches of `plain`."""
    return epoch(replicas[1].url, "slow")


def sent(replica):
    """Batches of "slow", to the loaders that are open."""
    return sum(one["totals"]["batches"] for one in get_json(replica.url, "/v1/sessions") if one["dataset"] == "slow")


class TestReplicas(Contract):
    pass


class TestLocalWorkers(Contract):
    @pytest.fixture
    def url(self, replicas):
        return replicas[1].url


def test_all_work_and_a_slow_one_gets_less(replicas, url, delay, slow_epoch):
    shares = []
    delay.write_text("0.04")
    try:
        count = {len(slow_epoch) - 1: lambda: shares.extend(map(sent, replicas))}
        assert_same_epoch(epoch(url, "slow", count), slow_epoch)
    finally:
        delay.unlink()
    assert shares[1] > shares[0] > 2 * shares[2] > 0


def test_one_dies_mid_epoch_and_is_taken_back(replicas, url, caplog):
    caplog.set_level(logging.INFO, "batchwire")
    victim, seen = replicas[0], []
    with RemoteLoader(url, "slow", batch_size=2, rank=0, world_size=4, prefetch=2) as loader:
        for step, batch in enumerate(loader):
            seen.append((batch, loader.last))
            if step == 5:
                victim.kill()
        assert loader.stats().reconnects == 1
        assert len([record for record in caplog.records if victim.url in record.message]) == 1
        victim.start()
        wait_until(lambda: list(loader) and f"{victim.url} is back" in caplog.text)
        assert sent(victim)
    assert_same_epoch(seen, epoch(replicas[1].url, "slow", batch_size=2, rank=0, world_size=4))


def test_a_frozen_one_is_raced_long_before_it_times_out(replicas, url, slow_epoch):
    frozen = replicas[0].process
    try:
        freeze = {3: lambda: frozen.send_signal(signal.SIGSTOP)}
        assert_same_epoch(epoch(url, "slow", freeze, timeout=3600), slow_epoch)
    finally:
        frozen.send_signal(signal.SIGCONT)


def test_one_that_is_down_from_the_start_is_named_and_done_without(url, plain, caplog):
    absent = f"http://127.0.0.1:{free_port()}"
    assert_same_epoch(epoch([absent, *url], "tokens"), epoch(plain, "tokens"))
    assert caplog.text.count(f"without the replica {absent}") == 1
    assert RemoteLoader([absent, *url], "tokens").label_names is None


def test_with_all_down_the_error_names_each():
    urls = [f"http://127.0.0.1:{free_port()}" for _ in range(2)]
    with pytest.raises(UnavailableError) as caught:
        list(RemoteLoader(urls, "tokens", retry_for=0.2))
    assert all(one in str(caught.value) for one in urls)


def test_one_that_differs_is_refused_by_name(url, plain, caplog):
    with server("--workers", 1, "--token", "key", PAD="7", SIZE="65") as other:
        with pytest.raises(StateError, match=f"(?s){other.url} serves other batches than {url[0]}.*probe.*tokenizer"):
            list(RemoteLoader([*url, other.url], "tokens", token="key"))
        with pytest.raises(StateError, match=f"(?s){other.url} serves other.*fingerprint: 65-.*against 64-"):
            len(RemoteLoader([*url, other.url], "sized", token="key"))
        with pytest.raises(AuthError, match=other.url):
            list(RemoteLoader([*url, other.url], "tokens"))

        # Once training is under way, it is left out and the others go on.
        other.kill()
        with RemoteLoader([other.url, *url], "tokens", token="key") as loader, RemoteLoader(plain, "tokens") as alone:
            assert_same(list(loader), list(alone))
            other.start()
            while f"{other.url} serves other batches" not in caplog.text:
                assert_same(list(loader), list(alone))
                assert loader.last.epoch < 200


def test_one_server_that_comes_back_with_another_collate_is_an_error():
    with server("--workers", 1, names=["tokens"]) as alone, RemoteLoader(alone.url, "tokens") as loader:
        next(iter(loader))
        alone.kill()
        alone.env = {"PAD": "7"}
        alone.start()
        with pytest.raises(StateError, match="other batches than it did before"):
            list(loader)


def test_replicas_that_answer_but_send_nothing_are_given_up_on(replicas, caplog):
    with Proxy(replicas[0].port) as one, Proxy(replicas[1].port) as other:
        one.limit = other.limit = 2000  # Enough for the epoch's layout, and not for a batch.
        with pytest.raises(UnavailableError, match="No replica could be used"):
            list(RemoteLoader([one.url, other.url], "pictures", retry_for=1))
    assert caplog.text.count("Going on without") == 2


def test_a_replica_with_other_defaults_is_refused_in_any_epoch():
    identity = Identity(replicas=True)

    def start(url, **cut):
        return EpochLayout(Cursor(cut=Batching(**cut)), 1, 1, {}, 1, url)

    identity.check(start("http://a", batch_size=8))
    identity.check(start("http://b", batch_size=8, world_size=2))
    with pytest.raises(StateError, match=r"(?s)http://b serves other.*batch_size=9"):
        identity.check(start("http://b", batch_size=9))


def test_no_thread_outlives_a_break(url):
    before = reader_threads()
    with RemoteLoader(url, "slow") as loader:
        next(iter(loader))
        wait_until(lambda: not any(thread.name.startswith("batchwire") for thread in reader_threads() - before))


@pytest.mark.parametrize("urls", [[], ["http://127.0.0.1:1", "http://127.0.0.1:1/"], ["http://127.0.0.1:1", None]])
def test_a_bad_list_is_refused(urls):
    with pytest.raises(SettingsError, match="url must"):
        RemoteLoader(urls, "tokens")
