"""Mixes of streams, and going on with `strict=False` after weights, parts or shards have changed."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire import DataError, StateError
from batchwire.wire.settings import Cursor
from batchwire_server import Pipeline, mix, packed
from tests.support.inline_server import on_server
from tests.support.numbered_shards import Numbers, numbered, taken

SHUFFLED = {"batch_size": 4, "shuffle": True}


def part(first, shards=4, size=25, **options):
    """The numbers of shard `first` and those after it."""
    return Numbers(dict.fromkeys(range(first, first + shards), size), window=30, group=7, **options)


def mixed(weights, schedule=None, **parts):
    parts = {"a": part(0), "b": part(100), "c": part(200)} | parts
    return mix({name: numbered(parts[name]) for name in weights}, weights, schedule=schedule)


def run(pipeline, steps, cursor=None, ranks=1, strict=True, **options):
    """The numbers of some more steps, the cursor after them, and what had changed."""
    options = SHUFFLED | options

    async def work(server):
        start, changes = (cursor, []) if strict else await server.adapt(cursor, **options)
        readings = await server.ranks(ranks, start, stop=(cursor.step if cursor else 0) + steps, **options)
        return taken(readings), readings[0].steps[-1].cursor if readings[0].steps else start, changes

    return on_server(pipeline, work)


def of_part(numbers, first):
    return [number for number in numbers if first <= number // 1000 < first + 100]


def check_laps(numbers, size):
    for start in range(0, len(numbers), size):
        assert len(set(numbers[start : start + size])) == len(numbers[start : start + size])


def test_a_mix_follows_its_schedule_and_reads_each_part_in_laps():
    numbers, *_ = run(mixed({"a": 3, "b": 1}, {400: {"a": 1, "b": 3}}), 100, ranks=2)
    assert [len(of_part(some, 0)) for some in (numbers[:400], numbers[400:])] == [300, 100]
    for first in (0, 100):
        check_laps(of_part(numbers, first), 100)
    assert of_part(numbers, 0)[:100] != of_part(numbers, 0)[100:200]


@pytest.mark.parametrize("options", [{}, {"bucket": True}, {"max_tokens": 40}])
def test_a_mix_resumes_exactly(options):
    pipeline = mixed({"a": 3, "b": 1, "c": 0})
    whole, end, _ = run(pipeline, 70, ranks=2, **options)
    first, cursor, _ = run(pipeline, 23, ranks=2, **options)
    assert (first + (rest := run(pipeline, 47, cursor, ranks=2, **options))[0], rest[1]) == (whole, end)


def test_new_weights_and_a_new_part_repeat_nothing_before_a_lap_ends():
    first, cursor, _ = run(mixed({"a": 3, "b": 1}), 10)
    with pytest.raises(StateError):
        run(mixed({"a": 1, "b": 3}), 1, cursor)
    second, cursor, changes = run(mixed({"c": 1, "b": 2, "a": 1}), 10, cursor, ranks=2, strict=False)
    assert "the weights were {'a': 3.0, 'b': 1.0}" in changes[1]
    assert [len(of_part(second, one)) for one in (0, 100, 200)] == [20, 40, 20]
    third, cursor, _ = run(mixed({"b": 1}), 5, cursor, strict=False)
    fourth, *_ = run(mixed({"a": 1, "b": 1, "c": 1}), 150, cursor, strict=False)
    for one in (0, 100, 200):
        check_laps(of_part(first + second + third + fourth, one), 100)


def test_new_weights_finish_a_block_that_was_sorted_under_the_old():
    large = {"a": part(0, size=250), "b": part(100, size=250)}
    first, cursor, _ = run(mixed({"a": 3, "b": 1}, **large), 10, bucket=True)
    second, *_ = run(mixed({"a": 1, "b": 3}, **large), 118, cursor, strict=False, bucket=True)
    assert len(set(first + second)) == 512
    assert len(of_part(first + second, 0)) == 192 + 64


@settings(max_examples=25)
@given(st.lists(st.integers(1, 12), min_size=2, max_size=3), st.booleans(), st.booleans(), st.booleans())
def test_added_shards_all_come_in_the_lap_that_is_running(stops, shuffle, splittable, bucket):
    sizes, numbers, cursor = {5: 30, 6: 0, 7: 45}, [], None
    for added, steps in zip([{}, {1: 20, 9: 33}, {3: 11}], [*stops[1:], 999], strict=False):
        dataset = Numbers(dict(sorted((sizes := sizes | added).items())), window=20, splittable=splittable, group=6)
        more, cursor, changes = run(numbered(dataset), steps, cursor, strict=not added, shuffle=shuffle, bucket=bucket)
        assert changes == [f"shards that are added, and spread over the rest of this lap: {len(added)}"] * bool(added)
        numbers += more
    assert sorted(numbers) == dataset.numbers


@pytest.mark.parametrize(("bucket", "most_lost"), [(False, 30), (True, 256 + 30)])
def test_a_removed_shard_repeats_nothing_and_costs_at_most_a_window_and_a_block(bucket, most_lost):
    first, cursor, _ = run(numbered(part(0, 20)), 10, bucket=bucket)
    rest, _, changes = run(numbered(part(1, 19)), 999, cursor, strict=False, bucket=bucket)
    assert changes == ["shards that are no longer there: 1"]
    assert max(Counter(first + rest).values()) == 1
    assert len(set(part(1, 19).numbers) - set(first + rest)) <= most_lost


def test_a_dataset_keeps_its_place_when_it_becomes_a_part_of_a_mix():
    first, cursor, _ = run(numbered(part(0)), 12)
    rest, _, changes = run(mixed({"a": 1, "b": 1}), 26, cursor, strict=False)
    assert "'a' goes on from the place of 'the dataset'" in changes
    assert sorted(first + of_part(rest, 0)) == part(0).numbers


def test_a_map_style_part_that_grows_repeats_nothing():
    def with_list(size):
        return mix({"a": numbered(part(100)), "list": numbered(list(range(size)))}, {"a": 1, "list": 9})

    numbers, cursor, _ = run(with_list(1200), 5, batch_size=50)
    for size, steps in ((1210, 5), (1600, 30)):
        more, cursor, _ = run(with_list(size), steps, cursor, strict=False, batch_size=50)
        numbers += more
    assert sorted(of_part(numbers, 0)[:1600]) == list(range(1600))


def test_a_new_part_does_not_take_the_place_of_one_with_like_shards():
    first, cursor, _ = run(mixed({"a": 1, "b": 1}), 10)
    second, cursor, changes = run(mixed({"a": 1, "c": 1}, c=part(100)), 50, cursor, strict=False)
    assert "parts that are new, and begin their first lap: ['c']" in changes
    assert sorted(of_part(second, 100)) == part(100).numbers
    third, *_ = run(mixed({"b": 1}), 20, cursor, strict=False)
    assert sorted(of_part(first, 100) + third) == part(100).numbers


def test_shards_that_are_divided_otherwise_than_before_are_refused():
    _, cursor, _ = run(numbered(part(0)), 3)
    with pytest.raises(StateError, match="4 shards were read whole and are now read in ranges, or the reverse"):
        run(numbered(part(0, splittable=False)), 1, cursor, strict=False)


def test_another_transform_before_packing_repeats_no_document():
    def rows(odd):
        """Both give as many tokens and rows, and lay them out differently."""
        documents = Pipeline(
            Numbers([200], window=400), transform=lambda one: [one + 1] + [0] * (one % 7 + (one + odd) % 2)
        )
        return packed(documents, 64)

    def documents(steps):
        return [token for step in steps for token in step.batch["input_ids"].flatten().tolist() if token]

    async def rest(server):
        return await server.read((await server.adapt(first[-1].cursor))[0])

    first = on_server(rows(0), lambda server: server.read(stop=3)).steps
    reading = on_server(rows(1), rest)
    assert not set(documents(first)) & set(documents(reading.steps))
    assert "its current group of samples gives other rows" in reading.told[0].message


def test_a_map_style_state_goes_on_in_a_stream_only_between_epochs():
    state = Cursor(epoch=2, step=5, consumed=20, draws=20, fingerprint="old", sampler="mix(...)", seed=0)
    cursor, changes = on_server(mixed({"a": 1, "b": 1}), lambda server: server.adapt(state))
    assert (cursor.epoch, cursor.step, "may repeat" in changes[0]) == (3, 0, True)
    with pytest.raises(StateError, match="saved between two epochs"):
        run(mixed({"a": 1, "b": 1}), 0, replace(state, draws=40), strict=False)


def test_other_options_leave_the_current_window_and_say_so():
    first, cursor, _ = run(numbered(part(0)), 3)
    (changed := part(0)).recipe, changed.group_weight = "another tokenizer", 3
    rest, _, changes = run(numbered(changed), 999, cursor, strict=False)
    assert "the rest of the current window is left out" in changes[0]
    assert 70 <= len(set(first + rest)) == len(first + rest) < 100


def test_a_part_that_gives_nothing_is_an_error_and_no_endless_wait():
    parts = {"a": numbered(part(0), on_error="skip"), "b": numbered(part(100, damaged=range(999)), on_error="skip")}
    with pytest.raises(DataError, match="'b' of 'data', which gave no sample"):
        run(mix(parts, {"a": 1, "b": 1}), 5)
