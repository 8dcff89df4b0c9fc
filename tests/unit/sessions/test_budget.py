"""The memory budget, and the sizing of jobs by their cost."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchwire_server.sessions.budget import Budget, Cost

MB = 2**20


def fill(budget, size):
    """What one more stream holds once it has read as far ahead as it may."""
    held = 0
    while budget.allows(held, size):
        held += size
        budget.used += size
    return held


def test_a_lone_stream_gets_its_own_limit_or_half_of_all():
    assert fill(Budget(1000, 300, streams=1), 10) == 300
    assert fill(Budget(1000, 900, streams=1), 10) == 500


def test_past_the_first_half_each_stream_gets_an_even_share_until_an_eighth_is_left():
    budget = Budget(800, 800, streams=4)
    assert [fill(budget, 10) for _ in range(5)] == [400, 100, 100, 100, 0]


def test_what_is_cached_for_sharing_is_not_there_to_read_ahead_in():
    assert fill(Budget(1000, 1000, used=400, cached=400, streams=1), 10) == 300


@given(st.integers(1, 2000), st.integers(1, 2000), st.lists(st.integers(1, 300), min_size=1, max_size=12))
def test_no_order_of_stalled_streams_passes_a_limit(total, per_stream, sizes):
    budget = Budget(total, per_stream, streams=len(sizes))
    assert max([fill(budget, size) for size in sizes]) <= per_stream
    assert budget.used <= total * 7 / 8


def test_the_first_measure_is_taken_whole_and_later_ones_by_half():
    cost = Cost()
    assert (cost.quick, cost.batches_per_job(MB)) == (False, 1)
    cost.learn(4, 0.004, 400)
    assert (cost, cost.quick) == (Cost(0.001, 100), True)
    cost.learn(1, 0.099, 300)
    assert (cost.seconds, cost.bytes, cost.quick) == (pytest.approx(0.05), 200, False)


@pytest.mark.parametrize(
    ("cost", "share", "batches"),
    [
        (Cost(0.002, 100), 512 * MB, 10),
        (Cost(5.0, 100), 512 * MB, 1),
        (Cost(0.0001, MB), 512 * MB, 4),
        (Cost(0.0001, 40 * MB), 512 * MB, 1),
        (Cost(0.0001, 1000), 16_000, 2),
        (Cost(0.0, 10), 512 * MB, 256),
    ],
    ids=["by time", "slow", "by bytes", "huge", "by the stream's share", "by count"],
)
def test_the_size_of_a_job(cost, share, batches):
    assert cost.batches_per_job(share) == batches
