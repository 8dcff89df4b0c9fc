"""The `palette` encoding through a real server, and over a link that is made slow."""

from contextlib import closing, contextmanager
from itertools import islice

import pytest
import torch
from torch.utils.data import default_collate

from batchwire import RemoteLoader
from batchwire.streams import link
from batchwire.streams.prefetch import Prefetcher
from tests.benchmarks.relay import Relay
from tests.support import assert_same, get_json, http, wait_until
from tests.support.apps import pixels
from tests.support.loading import serve_module

RAW = 8 * pixels.photo(0).nbytes


@pytest.fixture(scope="module")
def url():
    with serve_module(pixels, "--workers", 2, "--share-mb", 32, "--read-ahead-mb", 4) as server:
        yield server.url


@contextmanager
def slow_link(url):
    with closing(Relay(int(url.rpartition(":")[2]), bytes_per_second=10e6)) as relay:
        yield f"http://127.0.0.1:{relay.port()}"


@pytest.fixture
def short_windows(monkeypatch):
    monkeypatch.setattr(link, "_WINDOW_SECONDS", 0.1)
    monkeypatch.setattr(link, "_CALM_SECONDS", 1000)


def check(loader, batch, collate=default_collate):
    assert_same(batch, collate([pixels.photo(index) for index in loader.last.indices]))


def until_a_palette(loader):
    for batch in loader:
        check(loader, batch)
        if loader._meter.palette_batches:
            return
    pytest.fail("No batch had a palette.")


@pytest.mark.parametrize("name", ["photos", "lanes", "windows"])
def test_forced_on_it_gives_the_same_batches_in_a_quarter_of_the_bytes(url, name):
    got, sizes = [], []
    for palette in (True, False):
        with RemoteLoader(url, name, batch_size=8, palette=palette, prefetch=2) as loader:
            got.append((loader.peek(1), list(islice(loader, 6)), loader.state_dict()))
            sizes.append((round(loader.stats().bytes / 6 / RAW, 2), loader.stats().palette_batches))
    assert_same(*got)
    assert sizes == [(0.25, 6), (1, 0)]


@pytest.mark.usefixtures("short_windows")
@pytest.mark.parametrize(("name", "seed"), [("photos", 1), ("lanes", 2), ("windows", 3)])
def test_a_slow_link_turns_it_on_within_the_stream_and_the_next_epoch_begins_with_it(url, name, seed):
    with slow_link(url) as slow, RemoteLoader(slow, name, batch_size=8, seed=seed) as loader:
        until_a_palette(loader)
        assert loader.last.step > 2
        check(loader, next(iter(loader)))
        assert (loader.stats().palette_batches, loader.stats().reconnects) == (2, 0)


@pytest.mark.usefixtures("short_windows")
def test_replicas_behind_slow_links(url):
    with slow_link(url) as one, slow_link(url) as other, RemoteLoader([one, other], "photos", seed=4) as loader:
        until_a_palette(loader)


@pytest.mark.usefixtures("short_windows")
def test_a_slow_trainer_on_a_slow_link_fills_the_socket_and_gets_raw_batches(url, monkeypatch):
    # The trainer comes for each batch once it is there. For the first too, or a late wake-up would count as a wait.
    get = Prefetcher.get
    monkeypatch.setattr(Prefetcher, "get", lambda source: wait_until(source.ready) and get(source))
    with slow_link(url) as slow, RemoteLoader(slow, "photos", seed=5, prefetch=2) as loader:
        assert len(list(islice(loader, 9))) == 9
        assert not loader._remote.link.palette


@pytest.mark.parametrize("name", ["mixup", "mixed_lanes"])
def test_batches_that_do_not_fit_come_raw_and_the_advice_says_why(url, name):
    with RemoteLoader(url, name, palette=True, prefetch=2) as loader:
        for batch in islice(loader, 3):
            check(loader, batch, pixels.mixed_up)
        (session,) = loader._remote.sessions()
        assert session["unfit"] >= 3
        assert loader.stats().palette_batches == 0
        assert "mixup" in "".join(loader._meter._levers("network", [session], True))
        assert session["levers"] == ["cache"] * (name == "mixup")


def test_shared_palettes_go_only_to_readers_that_know_them(url):
    def read(*encodings, seed):
        body = {"dataset": "photos", "seed": seed, "stop": 2, "encodings": encodings, "id": f"job{next(jobs)}"}
        with http(url) as client:
            size = len(client.post("/v1/sessions", json=body, headers={"Accept": "application/msgpack"}).content)
        return round(size / RAW / 2, 2), get_json(url, f"/v1/sessions/{body['id']}")["totals"]["shared"]

    jobs = iter(range(9))
    assert [read("palette", seed=6), read("palette-standby", seed=6), read(seed=6)] == [(0.25, 0), (0.25, 2), (1, 0)]
    assert [read("palette-standby", seed=7), read("palette", seed=7)] == [(1, 0), (0.25, 0)]


def test_a_switch_gives_no_palette_to_a_reader_that_did_not_name_it(url):
    with http(url) as client:
        session = client.post("/v1/sessions", json={"dataset": "photos", "seed": 8}).json()["id"]
        assert client.patch(f"/v1/sessions/{session}?palette=true").status_code == 204
        assert len(client.get(f"/v1/sessions/{session}/epochs/0?stop=1").content) > RAW
        assert client.patch("/v1/sessions/gone?palette=true").status_code == 404


def test_a_batch_that_is_kept_or_edited_changes_no_other(url):
    with RemoteLoader(url, "photos", palette=True, prefetch=2) as loader:
        kept = [batch.add_(1)[0] for batch in islice(loader, 12)]
    assert_same(kept, [pixels.photo(8 * step) + 1 for step in range(12)])


@pytest.mark.cuda
def test_expansion_on_the_gpu_under_a_slow_consumer(url):
    """The host runs far ahead of the GPU here, so memory that was reused too early would change a copy."""
    copies = []
    with RemoteLoader(url, "photos", device="cuda", palette=True, prefetch=2) as loader:
        for batch in islice(loader, 20):
            torch.cuda._sleep(50_000_000)
            copies.append(batch.clone())
    assert_same(torch.cat(copies), default_collate([pixels.photo(index) for index in range(160)]))
