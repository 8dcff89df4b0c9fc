"""The HTTP process, as a real server runs it: it stays free of torch, and tells a later client that it is too old."""

import dataclasses
from pathlib import Path

import pytest
from torch.utils.data import WeightedRandomSampler

from batchwire import RemoteLoader, SettingsError
from batchwire.wire.settings import SamplerSpec, Sampling
from tests.support import ROOT, Server, http


@pytest.fixture(scope="module")
def server():
    with Server(ROOT / "tests/fixtures/batchwire.toml", "--workers", 1, "--share-mb", 1, cold=True) as server:
        yield server


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads /proc")
def test_it_never_loads_torch_or_a_library_of_the_sources(server):
    for dataset, settings in [
        ("numbers", {"sampler": "own"}),
        ("numbers", {"sampler": "balanced", "max_tokens": 200}),
        ("numbers", {"sampler": WeightedRandomSampler([1.0] * 23, 5)}),
        ("reviews", {"bucket": True, "batch_size": 2}),
        ("rows", {}),
        ("both", {}),
    ]:
        with RemoteLoader(server.url, dataset, **settings) as loader:
            assert len(list(loader)) == loader.stats().batches > 0
    with http(server.url) as client:
        paths = ["/", "/metrics", "/openapi.json", "/readyz", "/v1/server", "/v1/sessions", "/v1/datasets"]
        paths += [f"/v1/datasets/reviews/{rest}" for rest in ("stats", "samples/0?rich=1", "batches/0?rich=1")]
        assert [client.get(path).status_code for path in paths] == [200] * len(paths)

    def libraries(process):
        mapped = Path(f"/proc/{process.pid}/maps").read_text()
        return {name for name in ("numpy", "torch", "pyarrow", "tokenizers", "PIL") if f"/{name}/" in mapped}

    assert libraries(server.process) == {"numpy"}
    assert libraries(server.workers()[0]) >= {"torch", "pyarrow"}


def with_field(kind, name):
    return dataclasses.make_dataclass("Later", [(name, int, None)], bases=(kind,), frozen=True, kw_only=True)


@pytest.mark.parametrize(
    ("sampling", "refused"),
    [
        (with_field(Sampling, "later")(), None),
        (with_field(Sampling, "later")(later=1), "later"),
        (Sampling(sampler=with_field(SamplerSpec, "lanes")(kind="random", lanes=1)), r"sampler\.\S*lanes"),
    ],
    ids=["unused", "a setting", "a sampler's"],
)
def test_a_later_clients_setting_is_refused_by_name_and_only_when_used(server, sampling, refused):
    loader = RemoteLoader(server.url, "numbers")
    loader._sampling = sampling
    if refused is None:
        assert len(loader) == 6
    else:
        with pytest.raises(SettingsError, match=f"{server.url} is too old for {refused}"):
            len(loader)


@pytest.mark.parametrize(("more", "name"), [('{"window": 0}', "window"), ('{"cut": {"lanes": 2}}', "cut.lanes")])
def test_a_checkpoint_with_a_later_servers_field_is_not_resumed_without_it(server, more, name):
    with RemoteLoader(server.url, "numbers") as loader:
        next(iter(loader))
        with pytest.raises(SettingsError, match=f"too old for cursor.{name}"):
            loader.load_state_dict({**loader.state_dict(), "version": 2, "more": more})
