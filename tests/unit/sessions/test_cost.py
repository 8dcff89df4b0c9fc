"""The sizing of jobs by their cost."""

import pytest

from batchwire_server.sessions.cost import Cost

MB = 2**20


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
