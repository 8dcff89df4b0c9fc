"""Hugging Face streaming, WebDataset and Lhotse, against their own loaders."""

from itertools import islice

import pytest

from batchwire import RemoteLoader, SettingsError, StateError
from batchwire_server import Pipeline
from batchwire_server.worker.lanes.describe import examine
from tests.support import Server, assert_same
from tests.support.apps import iterable_libraries as app

for library in ("datasets", "webdataset", "lhotse"):
    pytest.importorskip(library)

EXACT = "shuffled", "inline", "interleaved", "tars", "counting", "web_loader", "rebatched", "speech", "bucketed"

# These libraries leave their files to the collector.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """With so little room it forgets batches at once, so that each resume is a replay."""
    app.write(folder := tmp_path_factory.mktemp("streams"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STREAMS", str(folder))
        targets = (f"{app.__file__}:{name}" for name in (*EXACT, "bare", "clocked"))
        with Server(*targets, "--workers", 1, "--read-ahead-mb", 0.001) as running:
            yield running


@pytest.mark.parametrize("name", EXACT)
def test_batches_are_the_local_loaders_in_each_epoch_and_after_a_resume(server, name):
    local = getattr(app, name)()
    with RemoteLoader(server.url, name) as loader:
        for epoch in range(2):
            for part in ("dataset", "sampler"):
                getattr(getattr(local, part, None), "set_epoch", int)(epoch)
            batches = iter(loader)
            first, state = next(batches), loader.state_dict()
            assert_same([first, *batches], expected := list(local))
    assert len(expected) > 5
    with RemoteLoader(server.url, name) as loader:
        loader.load_state_dict(state)
        assert_same(list(loader), expected[1:])


def test_a_bare_streaming_dataset_is_padded(server):
    with RemoteLoader(server.url, "bare", batch_size=3) as loader:
        batch = next(iter(loader))
    assert (batch["id"].tolist(), batch["text"]) == ([0, 1, 2], ["row 0", "row 1", "row 2"])
    assert batch["input_ids"].tolist() == [[7, 0, 0], [7, 7, 0], [7, 7, 7]]
    assert batch["attention_mask"].sum() == 6


@pytest.mark.filterwarnings("ignore:.*same seed gave other samples")
def test_webdatasets_default_shuffle_is_served_with_a_warning_and_cannot_resume(server):
    with pytest.warns(match="same seed gave other samples"), RemoteLoader(server.url, "clocked") as loader:
        assert sum(len(labels) for (labels,) in loader) == app.SHARDS * app.ROWS + 6
        list(islice(loader, 3))
        state = loader.state_dict()
    with RemoteLoader(server.url, "clocked", batch_size=2) as loader, pytest.raises(StateError, match="exact=False"):
        loader.load_state_dict(state)
        list(loader)


def test_a_streaming_shuffle_with_no_seed_brings_a_warning(server):
    assert "made with no seed" in examine("data", Pipeline(app.bare().shuffle(buffer_size=4))).warnings[0]
    assert "made with no seed" not in server.output


def test_one_ranks_share_is_refused(server):
    from datasets.distributed import split_dataset_by_node

    for pipeline in (app.one_rank(), Pipeline(split_dataset_by_node(app.bare(), 0, 2))):
        with pytest.raises(SettingsError, match="one rank's share"):
            examine("data", pipeline, probe=False)
