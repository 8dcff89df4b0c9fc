"""User code that raises: by default an error after all earlier batches, and in skip mode a counted gap."""

import pytest
from torch.utils.data import RandomSampler

from batchwire import DataError
from tests.support import assert_same, http
from tests.support.apps.faulty import BAD, SIZE
from tests.support.faults import FaultyServer, indices_of, take_until_error

NAMES = """raises raises_batched exits raises_connection_error raises_unprintable batch_fails bad_collate bad_lazy
    skip_raises skip_none skip_batched_raises skip_batched_none skip_unprintable skip_batch_fails skip_runs
    skip_long_run skip_everything skip_by_chance skip_collate skip_unbatched skip_measured"""
GOOD = [index for index in range(SIZE) if index not in BAD]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with FaultyServer(tmp_path_factory.mktemp("faults"), NAMES, "--workers", 2) as server:
        yield server


def steps(server, name, **options):
    """Each batch of one epoch, with what `loader.last` said of it."""
    with server.loader(name, **options) as loader:
        taken = [(batch, loader.last) for batch in loader]
    for batch, last in taken:
        assert batch["index"].tolist() == last.indices
    return taken


@pytest.mark.parametrize(
    ("name", "told"),
    [
        ("raises", ["Sample 101", "ValueError: this sample is broken", "faulty.py", "in __getitem__", "in fail"]),
        ("raises_batched", ["Sample 101", "ValueError", "in fail"]),
        ("exits", ["Sample 101", "SystemExit"]),
        ("raises_connection_error", ["Sample 101", "the store hung up"]),
        ("raises_unprintable", ["Sample 101", "Unprintable", "in fail_without_words"]),
        ("batch_fails", ["[100, 101]", "too many at once", "in __getitems__"]),
        ("bad_collate", ["Collating samples [100, 101]", "these do not go together", "in picky_collate"]),
        ("skip_collate", ["Collating samples [100, 101]", "these do not go together"]),
        ("bad_lazy", ["[100, 101]", "too late to load"]),
    ],
)
def test_an_exception_arrives_after_all_earlier_batches(server, name, told):
    with server.loader(name, batch_size=2) as loader:
        for _ in range(2):  # The second time the cost is known, and many batches share a job.
            batches, message = take_until_error(loader, DataError)
            assert indices_of(batches) == list(range(100))
            assert [words for words in told if words not in message] == [], message
    assert "Replacing a worker" not in server.output


def test_after_an_error_a_loop_takes_the_next_epoch_unless_the_state_is_loaded(server):
    with server.loader("raises", batch_size=4) as loader:
        take_until_error(loader, DataError)
        loader.load_state_dict(loader.state_dict())
        assert take_until_error(loader, DataError)[0] == []
        next(iter(loader))
        assert (loader.last.epoch, loader.last.step) == (1, 0)


def test_an_error_in_the_next_epoch_does_not_spoil_this_one(server):
    with server.loader("raises", batch_size=4, rank=0, world_size=2) as loader:
        assert len(list(loader)) == 25  # The bad sample is the other rank's.


@pytest.mark.parametrize(
    "name", ["skip_raises", "skip_none", "skip_batched_raises", "skip_batched_none", "skip_unprintable"]
)
def test_bad_samples_are_dropped_from_their_batch_and_listed(server, name):
    taken = steps(server, name, batch_size=8)
    for step, (_, last) in enumerate(taken):
        drawn = range(8 * step, 8 * step + 8)
        assert last.skipped == [index for index in drawn if index in BAD]
        assert last.indices == [index for index in drawn if index not in BAD]
        assert last.repeated == 0
    assert len(taken) == 25


def test_a_failed_getitems_is_retried_sample_by_sample_with_the_same_randomness(server):
    taken = steps(server, "skip_batch_fails", batch_size=8)
    assert [last.indices for _, last in taken] == [list(range(start, start + 8)) for start in range(0, SIZE, 8)]
    batched, single = (steps(server, name, batch_size=8) for name in ("skip_batched_raises", "skip_raises"))
    assert_same([batch for batch, _ in batched], [batch for batch, _ in single])


def test_an_all_bad_batch_becomes_the_next_loadable_draw(server):
    told = [(last.indices, last.skipped, last.repeated) for _, last in steps(server, "skip_runs", batch_size=4)]
    assert len(told) == 50
    assert told[1:6] == [
        ([4, 5, 6, 7], [], 0),
        ([21], [8, 9, 10, 11], 1),
        ([21], [12, 13, 14, 15], 1),
        ([21], [16, 17, 18, 19], 1),
        ([21, 22, 23], [20], 0),
    ]
    assert told[-1] == ([0], [196, 197, 198, 199], 1)


@pytest.mark.parametrize(("world_size", "batch_size", "shuffle"), [(3, 4, False), (4, 1, True), (7, 3, True)])
def test_ranks_stay_in_step_and_account_for_every_draw(server, world_size, batch_size, shuffle):
    options = {"batch_size": batch_size, "shuffle": shuffle, "world_size": world_size}
    ranks = [steps(server, "skip_runs", rank=rank, **options) for rank in range(world_size)]
    assert len({len(taken) for taken in ranks}) == 1
    told = [last for taken in ranks for _, last in taken]
    skipped = [index for last in told for index in last.skipped]
    assert sorted(skipped) == [*range(8, 21), *range(196, 200)]
    assert sorted(skipped + [index for last in told if not last.repeated for index in last.indices]) == [*range(SIZE)]


def test_skipping_gives_the_same_batches_after_a_resume_and_to_peek(server):
    whole = [batch for batch, _ in steps(server, "skip_runs", batch_size=4)]
    with server.loader("skip_runs", batch_size=4) as first, server.loader("skip_runs", batch_size=4) as second:
        assert_same(first.peek(3), whole[3])
        for _ in zip(range(3), first, strict=False):
            pass
        second.load_state_dict(first.state_dict())
        assert_same(list(second), whole[3:])


def test_a_sample_drawn_twice_may_fail_only_once(server):
    taken = steps(server, "skip_by_chance", batch_size=8, sampler=RandomSampler(range(4), True, 160))
    assert any(set(last.indices) & set(last.skipped) for _, last in taken)
    assert {len(last.indices) + len(last.skipped) for _, last in taken} == {8}


def test_single_samples_are_skipped_too(server):
    with server.loader("skip_unbatched") as loader:
        told = [(sample["index"], loader.last.repeated) for sample in loader]
    assert len(told) == SIZE
    assert [index for index, repeated in told if not repeated] == GOOD


@pytest.mark.parametrize("options", [{"bucket": True, "batch_size": 8}, {"max_tokens": 40}])
def test_batching_by_length_skips_samples_that_cannot_be_measured(server, options):
    told = [last for _, last in steps(server, "skip_measured", shuffle=True, **options)]
    assert sorted(index for last in told for index in last.skipped) == list(BAD)
    assert sorted(index for last in told if not last.repeated for index in last.indices) == GOOD


@pytest.mark.parametrize(("name", "good"), [("skip_long_run", 40), ("skip_everything", 0)])
def test_a_long_run_of_failures_raises(server, name, good):
    with server.loader(name, batch_size=8) as loader:
        batches, message = take_until_error(loader, DataError)
    assert indices_of(batches) == list(range(good))
    assert f"Sample {good} raised ValueError: this sample is broken" in message


def test_the_session_and_the_log_say_what_was_skipped_and_why(server):
    with server.loader("skip_raises", batch_size=8) as loader, http(server.url) as client:
        list(loader)
        (session,) = [one for one in client.get("/v1/sessions").json() if one["dataset"] == "skip_raises"]
    assert session["totals"]["skipped"] == len(BAD)
    assert session["skipped"][0] == {"index": 3, "reason": "raised ValueError: this sample is broken"}
    assert "skip_raises: skipped sample 198, which raised ValueError" in server.output
