import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire.errors import SettingsError
from batchwire_server.sampling.mixing import MixOrder

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
mixes = st.lists(st.tuples(st.integers(1, 40), st.integers(1, 9) | st.floats(1e-12, 1e3)), min_size=1, max_size=12).map(
    lambda parts: tuple(zip(*parts, strict=True))
)


def draws(sizes, weights, epoch_size, seed=0, epoch=0, shuffle=True):
    return MixOrder(sizes, weights, epoch_size, seed=seed, epoch=epoch, shuffle=shuffle).take(0, epoch_size)


def parts_of(indices, sizes):
    return np.searchsorted(np.cumsum(sizes), indices, side="right")


def worst_gap(indices, sizes, weights):
    counts = np.cumsum(parts_of(indices, sizes)[:, None] == np.arange(len(sizes)), axis=0)
    return np.abs(counts - np.arange(1, len(indices) + 1)[:, None] * np.array(weights) / sum(weights)).max()


@seeded
@given(mixes, st.integers(1, 10**30))
def test_every_prefix_follows_the_weights(mix, epoch):
    sizes, weights = mix
    bound = 0.5001 if len(sizes) <= 2 else 1.7
    assert worst_gap(draws(sizes, weights, 300), sizes, weights) <= bound
    # A later epoch is the difference of two prefixes of the whole run.
    assert worst_gap(draws(sizes, weights, 300, epoch=epoch), sizes, weights) <= 2 * bound


@seeded
@given(mixes, st.integers(1, 60), st.booleans())
def test_each_part_carries_on_across_epochs_in_whole_laps(mix, epoch_size, shuffle):
    sizes, weights = mix
    run = np.concatenate([draws(sizes, weights, epoch_size, epoch=epoch, shuffle=shuffle) for epoch in range(4)])
    assert run.tolist() == draws(sizes, weights, 4 * epoch_size, shuffle=shuffle).tolist()
    for part, size in enumerate(sizes):
        own = (run[parts_of(run, sizes) == part] - sum(sizes[:part])).tolist()
        for start in range(0, len(own), size):
            lap = own[start : start + size]
            assert len(set(lap)) == len(lap)
            assert shuffle or lap == list(range(len(lap)))


@seeded
@given(mixes, st.integers(0, 10**20), st.lists(st.tuples(st.integers(0, 120), st.integers(0, 120)), max_size=4))
def test_any_range_can_be_read_in_any_order(mix, epoch, ranges):
    order = MixOrder(*mix, 100, seed=1, epoch=epoch, shuffle=True)
    whole = draws(*mix, 100, seed=1, epoch=epoch)
    assert len(order) == 100
    for start, stop in ranges:
        np.testing.assert_array_equal(order.take(start, stop), whole[start:stop], strict=True)


def test_laps_seeds_and_parts_are_shuffled_differently():
    first, second = draws([50, 50], [1, 1], 200).reshape(2, 50, 2) % 50
    other_seed = draws([50, 50], [1, 1], 100, seed=1).reshape(50, 2)
    assert len({tuple(lap) for lap in (first[:, 0], first[:, 1], second[:, 0], other_seed[:, 0])}) == 4


def test_only_the_ratio_of_the_weights_matters():
    assert draws([9, 9, 9], [0.3, 0, 0.7], 500).tolist() == draws([9, 9, 9], [30, 0, 70], 500).tolist()
    assert np.bincount(parts_of(draws([9, 9, 9], [3, 0, 7], 500), [9, 9, 9])).tolist() == [150, 0, 350]


def test_huge_parts_and_positions_do_not_overflow():
    sizes, weights = [10**12, 10**15], [np.pi, np.e]
    indices = MixOrder(sizes, weights, 2**62, seed=0, epoch=10**9, shuffle=True).take(2**62 - 1000, 2**62)
    assert len(set(indices.tolist())) == 1000
    assert 0 <= indices.min() <= indices.max() < sum(sizes)
    assert worst_gap(indices, sizes, weights) <= 1


def test_the_order_is_frozen():
    """Checkpoints mean these draws. A change here breaks every saved state of a mix."""
    assert draws([3, 2], [3, 1], 8, shuffle=False).tolist() == [0, 1, 3, 2, 0, 1, 4, 2]
    shuffled = draws([5, 9000, 3], [2, np.pi, 2], 12, seed=7, epoch=1000)
    assert shuffled.tolist() == [2, 5821, 9005, 5782, 0, 9006, 7494, 1, 4039, 9005, 4266, 3]


@pytest.mark.parametrize(
    ("sizes", "weights"), [([1], [1, 1]), ([1], [0]), ([1, 1], [2, -1]), ([1], [np.nan]), ([0, 1], [1, 1])]
)
def test_impossible_mixes_are_refused(sizes, weights):
    with pytest.raises(SettingsError, match="A mix"):
        draws(sizes, weights, 1)
