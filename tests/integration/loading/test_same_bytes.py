"""A batch does not depend on the number of workers, on how they start, or on the rank that gets it."""

import pytest
import torch

from batchwire import RemoteLoader, UnavailableError
from tests.support import Server, assert_same
from tests.support.loading import dealt

NAMES = ["augmented", "collated", "drawn_at_import", "vocabulary", "own_generator", "open_file"]
NAMES += ["seeded_at_start", "reshuffled"]


def serve(*arguments):
    return Server(*[f"tests/support/apps/randomness.py:{name}" for name in NAMES], *arguments)


def two_epochs_of_everything(server):
    results = {}
    for name in NAMES:
        with RemoteLoader(server.url, name) as loader:
            results[name] = [list(loader), list(loader), loader.state_dict()]
    return results


@pytest.fixture(scope="module")
def server():
    with serve("--workers", 4) as server:
        yield server


@pytest.fixture(scope="module")
def expected(server):
    return two_epochs_of_everything(server)


def test_one_worker_gives_the_same_bytes_as_four_and_a_cut_stream_is_no_finished_epoch(expected):
    with serve("--workers", 1) as other:
        assert_same(two_epochs_of_everything(other), expected)
        endless = torch.utils.data.RandomSampler(range(200), replacement=True, num_samples=10**9)
        with pytest.raises(UnavailableError, match="retry_for=0"):
            for _ in RemoteLoader(other.url, "augmented", sampler=endless, retry_for=0, prefetch=2):
                other.kill()


def test_spawned_workers_give_the_same_bytes_as_forked_ones(expected):
    with serve("--workers", 2, "--start-method", "spawn") as other:
        assert_same(two_epochs_of_everything(other), expected)


def test_no_random_value_comes_twice_across_batches_epochs_and_libraries(expected):
    batches = expected["augmented"][0] + expected["augmented"][1]
    values = torch.cat([values[:, :3] for values, _ in batches])
    # To 32 bits, since one stream would give the libraries floats that differ only in their last bits.
    assert len((values * 2**32).long().unique()) == values.numel() == 1200
    assert len({int(seeds[0]) for _, seeds in batches}) == len(batches)
    assert len(torch.cat(expected["own_generator"][0] + expected["own_generator"][1]).unique()) == 400


def test_the_seed_changes_the_augmentation_and_the_rank_does_not(server, expected):
    first = expected["augmented"][0]
    assert not torch.equal(RemoteLoader(server.url, "augmented", seed=1).peek()[0], first[0][0])
    assert_same(RemoteLoader(server.url, "augmented").peek(17), first[17])
    ranks = [list(RemoteLoader(server.url, "augmented", rank=rank, world_size=2)) for rank in range(2)]
    assert_same(dealt(ranks), first)


def test_a_generator_from_worker_init_fn_never_draws_twice_and_resumes(server, expected):
    first, second, state = expected["seeded_at_start"]
    assert len(torch.cat(first + second).unique()) == 800
    assert "seeded_at_start: seeding for each batch: dataset.rng" in server.output
    with RemoteLoader(server.url, "seeded_at_start") as loader:
        loader.load_state_dict({**state, "step": 60, "consumed": 240})
        assert_same(list(loader), second[60:])


def test_every_worker_has_made_a_local_runs_calls_of_set_epoch(expected):
    orders = [torch.cat([items for items, _ in epoch]).tolist() for epoch in expected["reshuffled"][:2]]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(400))
    assert orders[0] != orders[1]
    calls = [{one for _, some in epoch for one in some} for epoch in expected["reshuffled"][:2]]
    assert calls == [{"[0]"}, {"[0, 1]"}]


def test_a_file_opened_at_import_is_read_rightly_by_every_worker(server):
    loader = RemoteLoader(server.url, "open_file")
    assert [batch.tolist() == loader.last.indices for batch in loader] == [True] * 300
