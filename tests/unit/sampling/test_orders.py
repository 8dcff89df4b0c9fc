"""The shuffle is a permutation, and each sampler draws with the odds that torch's does."""

import math
from collections import Counter
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire.wire.settings import SamplerSpec
from batchwire_server.sampling.keys import derive_key
from batchwire_server.sampling.orders import Classes
from batchwire_server.sampling.permutation import Permutation, read_laps
from batchwire_server.sampling.samplers import Sampler, build_order, checked_sampler, plain_sampler


def draws(sampler, seed=0, epoch=0, positions=None, labels=None):
    order = build_order(sampler, seed, epoch, None if labels is None else Classes(labels))
    return order.at(np.arange(len(order)) if positions is None else np.array(positions))


def assert_fits(counts, odds):
    """Chi-square, by Wilson and Hilferty's approximation. A fair source fails once in a thousand seeds."""
    counts, odds = np.array(counts, float), np.array(odds, float)
    expected, freedom = counts.sum() * odds / odds.sum(), len(counts) - 1
    statistic, spread = ((counts - expected) ** 2 / expected).sum(), 2 / (9 * freedom)
    assert ((statistic / freedom) ** (1 / 3) - (1 - spread)) / math.sqrt(spread) < 3.1


@pytest.mark.parametrize("size", [0, 1, 2, 5, *[2**k + extra for k in (3, 12, 13, 16, 17) for extra in (-1, 0, 1)]])
def test_a_shuffle_is_a_permutation(size):
    np.testing.assert_array_equal(np.sort(draws(plain_sampler(size, True))), np.arange(size))


@pytest.mark.parametrize("size", [2, 3, 4, 5])
@pytest.mark.parametrize("varied", ["seed", "epoch"])
def test_every_order_of_a_few_samples_is_equally_likely(size, varied):
    sampler = plain_sampler(size, True)
    counts = Counter(tuple(draws(sampler, **{varied: number}).tolist()) for number in range(1500))
    assert_fits([counts[order] for order in permutations(range(size))], np.ones(math.factorial(size)))


@pytest.mark.parametrize("size", [4097, 8192, 10**9, 2**53])
def test_a_large_shuffle_spreads_samples_and_neighbours_evenly(size):
    sampler = plain_sampler(size, True)
    rows = np.array([draws(sampler, epoch=epoch, positions=[0, 1, size // 2, size - 1]) for epoch in range(640)])
    assert 0 <= rows.min() <= rows.max() < size
    for cells in (rows * 8 // size, rows % 8):
        for other in (1, 2, 3):
            assert_fits(np.bincount(cells[:, 0] * 8 + cells[:, other], minlength=64), np.ones(64))


def test_one_large_shuffle_keeps_no_trace_of_the_datasets_order():
    size = 100_000
    order = draws(plain_sampler(size, True))
    cells = order * 20 // size
    assert_fits(np.bincount(np.arange(size) * 20 // size * 20 + cells), np.ones(400))
    assert_fits(np.bincount(cells[::2] * 20 + cells[1::2]), np.ones(400))
    assert_fits(np.bincount(np.diff(order) % size * 100 // size), np.ones(100))


def test_seed_and_epoch_are_hashed_together():
    sampler = plain_sampler(20, True)
    seeds = [-(2**63), -1, 0, 1, 2, 11, 2**32, 2**64 - 1]
    assert len({tuple(draws(sampler, seed, epoch)) for seed in seeds for epoch in (0, 1, 2, 11)}) == 32


@settings(max_examples=40)
@given(st.sampled_from([1, 2, 7, 4096, 4097]), st.lists(st.integers(0, 120), max_size=200), st.integers(0, 10**6))
def test_laps_read_together_equal_laps_read_one_by_one(size, laps, offset):
    def key(lap):
        return derive_key("test", lap)

    positions = np.array([lap * size + (offset + place) % size for place, lap in enumerate(laps)], np.int64)
    expected = [Permutation(size, key(one // size)).at(np.array([one % size]))[0] for one in positions.tolist()]
    assert read_laps(size, key, positions).tolist() == expected


def test_a_hundred_thousand_laps_of_two_samples():
    pairs = draws(checked_sampler(SamplerSpec(kind="random", num_samples=200_000), 2)).reshape(-1, 2)
    assert (pairs.sum(axis=1) == 1).all()
    assert_fits(np.bincount(pairs[:, 0]), [1, 1])


def test_draws_with_replacement_are_even():
    sampler = checked_sampler(SamplerSpec(kind="random", replacement=True, num_samples=20_000), 7)
    first, second = draws(sampler).reshape(-1, 2).T
    assert_fits(np.bincount(first * 7 + second), np.ones(49))


@pytest.mark.parametrize("scale", [1, 1e-300, 1e307])
def test_weighted_draws_follow_the_weights(scale):
    weights = [scale * weight for weight in (0, 1, 2, 0, 7, 10, 0)]
    spec = SamplerSpec(kind="weighted", weights=weights, num_samples=20_000, replacement=True)
    counts = np.bincount(draws(checked_sampler(spec, 7)), minlength=7)
    assert counts[[0, 3, 6]].sum() == 0
    assert_fits(counts[[1, 2, 4, 5]], [1, 2, 7, 10])


def test_weighted_draws_without_replacement_follow_the_weights_that_are_left():
    weights = [1, 2, 3, 6, 0]
    sampler = checked_sampler(SamplerSpec(kind="weighted", weights=weights, num_samples=2), 5)
    counts = Counter(tuple(draws(sampler, epoch=epoch).tolist()) for epoch in range(1000))
    odds = {(a, b): weights[a] * weights[b] / (12 - weights[a]) for a, b in permutations(range(4), 2)}
    assert counts.keys() <= odds.keys()
    assert_fits([counts[pair] for pair in odds], list(odds.values()))


def test_balanced_draws_are_even_over_classes_and_within_each():
    labels = np.array([5, 0, 5, 5, 9, 5, 0, 5, 5, 5] * 2)
    sampler = Sampler("balanced", "balanced", len(labels))
    drawn = np.concatenate([draws(sampler, epoch=epoch, labels=labels) for epoch in range(400)])
    assert_fits(np.bincount(drawn), 1 / np.bincount(labels)[labels])


@pytest.mark.parametrize("size", [4097, 8192, 8193, 100_000, 2**21 + 5])
def test_many_positions_at_once_are_those_read_a_few_at_a_time(size):
    permutation, positions = Permutation(size, 7), np.arange(size - 4096, size)
    few = [permutation.at(part) for part in np.split(positions, 128)]
    assert permutation.at(positions).tolist() == np.concatenate(few).tolist()
