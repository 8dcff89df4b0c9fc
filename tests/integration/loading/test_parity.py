"""Through a real server, batches equal those of torch's `DataLoader` given the same indices."""

import pytest
import torch
from torch.utils.data import DataLoader

from batchwire import RemoteLoader
from tests.support import assert_same
from tests.support.apps import parity as parity_app
from tests.support.loading import flat, serve_module


@pytest.fixture(scope="module")
def server():
    with serve_module(parity_app, "--workers", 2) as server:
        yield server


@pytest.mark.parametrize("name", parity_app.COMPARED)
def test_with_the_served_settings(server, name):
    local = getattr(parity_app, name)
    with RemoteLoader(server.url, name) as loader:
        assert len(loader) == len(local)
        assert_same(list(loader), list(local))


@pytest.mark.parametrize("name", parity_app.COMPARED)
def test_shuffled_at_another_batch_size(server, name):
    local = getattr(parity_app, name)
    with RemoteLoader(server.url, name, batch_size=5, shuffle=True) as loader:
        for _ in range(2):
            batches, indices = zip(*[(batch, loader.last.indices) for batch in loader], strict=True)
            assert sorted(flat(indices)) == list(range(len(local.dataset))) != flat(indices)
            expected = DataLoader(local.dataset, batch_sampler=indices, collate_fn=local.collate_fn)
            assert_same(list(batches), list(expected))


def test_ten_pairs_at_batch_size_3(server):
    batches = list(RemoteLoader(server.url, "pairs"))
    assert [len(labels) for _, _, labels in batches] == [3, 3, 3, 1]
    ids, mask, labels = batches[0]
    assert_same(ids, torch.tensor([[1, 2, 3, 4, 0, 0, 0], [1, 2, 3, 4, 0, 0, 0], [1, 2, 3, 4, 5, 6, 7]]))
    assert_same(mask, (ids > 0).long())
    assert_same(labels, torch.tensor([0, 1, 2]))
    dropping = RemoteLoader(server.url, "pairs", drop_last=True)
    assert len(dropping) == 3
    assert_same(list(dropping), batches[:3])


def test_a_tensor_dataset_of_100_by_3_at_32(server):
    assert [x.shape for x, _ in RemoteLoader(server.url, "table")] == [(32, 3)] * 3 + [(4, 3)]


def test_tokenized_triplets_move_to_a_device(server):
    anchors, _, _ = RemoteLoader(server.url, "triplets").peek()
    assert anchors.to("meta").input_ids.is_meta
    for part in RemoteLoader(server.url, "triplets", device="meta").peek():
        assert all(value.is_meta for value in dict(**part).values())


def test_a_tokenizer_used_before_the_fork_neither_hangs_nor_warns(server):
    assert len(list(RemoteLoader(server.url, "triplets", batch_size=1))) == 19
    assert "fork" not in server.output.lower()
    assert "warning" not in server.output.lower()


def test_a_seeded_collator_that_asks_which_worker_it_is_in(server):
    batches = list(RemoteLoader(server.url, "language_model"))
    assert len(batches) == 8
    assert any((batch["labels"] != -100).any() for batch in batches)
