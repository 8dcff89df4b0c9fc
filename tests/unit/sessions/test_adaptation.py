"""A run goes on through schedules and through `strict=False`, and repeats nothing before a source's lap ends."""

import json
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, SubsetRandomSampler, WeightedRandomSampler

from batchwire.errors import StateError
from batchwire.wire.settings import Cursor
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.transforms.mix import mix
from batchwire_server.transforms.pack import packed
from tests.support.inline_service import InlineService

GOLDEN = Path(__file__).parents[2] / "fixtures" / "golden_runs.json"


def source(name, size):
    return [f"{name}{index}" for index in range(size)]


def length(sample):
    return 1 + int(sample[1:]) % 7


def mixed(parts, epoch_size=None, schedule=None, code=str, version=None, **sampling):
    """`parts` has each one's size and weight."""
    datasets = {
        name: Pipeline(list(map(code, source(name, size))), lengths=length, fingerprint=version and name + version)
        for name, (size, _) in parts.items()
    }
    weights = {name: weight for name, (_, weight) in parts.items()}
    served = mix(datasets, weights, epoch_size=epoch_size, schedule=schedule)
    return InlineService(served, **{"batch_size": 4, "shuffle": True} | sampling)


@cache
def alone(size, **sampling):
    return InlineService(Pipeline(source("a", size), lengths=length), **{"batch_size": 4, "shuffle": True} | sampling)


class Laps:
    """Fails on a sample that comes again while another of its source is unseen."""

    def __init__(self):
        self.seen = {}

    def add(self, samples, **sizes):
        for sample in samples:
            seen = self.seen.setdefault(name := sample[0].lower(), set())
            if len(seen) == sizes[name]:
                seen.clear()
            assert sample.lower() not in seen
            seen.add(sample.lower())


def shares(samples):
    return Counter(sample[0] for sample in samples)


def test_after_an_epoch_at_three_to_one_and_a_change_to_one_to_three_nothing_repeats():
    first, cursor = mixed({"a": (1000, 3), "b": (1000, 1)}, 400).samples(Cursor())
    changed = mixed({"a": (1000, 1), "b": (1000, 3)}, 400)
    with pytest.raises(StateError, match="sampler"):
        changed.take(cursor)
    cursor, changes = changed.adapt(cursor)
    assert changes == "the weights were a=3, b=1, and are a=1, b=3"
    later, cursor = changed.samples(cursor, 1000)
    assert (shares(first), shares(later[:400]), cursor.epoch) == ({"a": 300, "b": 100}, {"a": 100, "b": 300}, 10)
    Laps().add(first + later, a=1000, b=1000)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.data(), st.booleans())
def test_no_series_of_changes_repeats_a_sample_within_its_lap(data, shuffle):
    sizes, names, cursor, laps = {"a": 7, "b": 12}, ["a", "b"], None, Laps()
    for number in range(data.draw(st.integers(2, 6))):
        if number > 1:  # By now the state has the names.
            names = data.draw(st.permutations("abcd"))[: data.draw(st.integers(1, 4))]
        sizes |= {
            name: sizes.get(name, 20 + ord(name) % 4) + data.draw(st.sampled_from([0, 0, 1, 3])) for name in names
        }
        weights = st.fixed_dictionaries({name: st.integers(0, 4) for name in names}).filter(lambda w: any(w.values()))
        parts = {name: (sizes[name], weight + (number == 1) / 2) for name, weight in data.draw(weights).items()}
        service = mixed(
            {name: parts[name] for name in names},
            epoch_size=data.draw(st.none() | st.integers(1, 60)),
            schedule=data.draw(st.dictionaries(st.integers(1, 150), weights, max_size=2)),
            batch_size=data.draw(st.integers(1, 5)),
            world_size=data.draw(st.integers(1, 3)),
            shuffle=shuffle,
        )
        cursor = Cursor() if cursor is None else service.adapt(cursor)[0]
        samples, cursor = service.samples(cursor, data.draw(st.integers(0 if number else 1, 9)))
        laps.add(samples, **sizes)
    laps.add(service.samples(cursor, 25)[0], **sizes)


@settings(max_examples=12, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 4)), min_size=1, max_size=4), st.booleans())
def test_every_epoch_of_a_growing_dataset_has_each_sample_once(changes, shuffle):
    size, epoch = 10, []
    cursor = alone(size, shuffle=shuffle).adapt(Cursor())[0]
    for added, steps in [*changes, (0, 14)]:
        service = alone(size := size + added, shuffle=shuffle)
        cursor = service.adapt(cursor)[0]
        for _ in range(steps):
            indices, cursor = service.take(cursor, 1)
            epoch += indices
            if cursor.finished:
                assert sorted(epoch) == list(range(size))
                epoch = []


def test_a_large_source_grows_within_its_lap():
    first, cursor = alone(5000, batch_size=500).take(Cursor(), 3)
    grown = alone(9000, batch_size=500)
    cursor, changes = grown.adapt(cursor)
    rest, cursor = grown.take(cursor)
    assert "grown from 5,000 to 9,000" in changes
    assert (sorted(first + rest), max(rest[:50]) > 5000) == (list(range(9000)), True)
    assert grown.take(cursor)[0] == grown.take(Cursor(epoch=1))[0]
    assert grown.take(cursor.at_epoch(0))[0] == first + rest


def test_a_schedule_changes_the_weights_at_its_draws_across_epochs():
    parts, schedule = {"a": (30, 3), "b": (17, 1)}, {100: {"a": 0, "b": 1}, 140: {"a": 1, "b": 3}}
    samples, _ = mixed(parts, 60, schedule).samples(Cursor(), 85)
    assert samples[:100] == mixed(parts, 60).samples(Cursor(), 25)[0]
    assert (shares(samples[100:140]), shares(samples[140:])) == ({"b": 40}, {"a": 50, "b": 150})
    Laps().add(samples, a=30, b=17)
    assert mixed(parts, 60, schedule).samples(Cursor(epoch=3))[0] == samples[180:240]


def test_a_schedule_that_is_added_later_counts_from_the_start_of_the_run():
    parts = {"a": (30, 1), "b": (17, 0)}
    _, cursor = mixed(parts, 20).take(Cursor(), 8)
    changed = mixed(parts, 36, {44: {"a": 0, "b": 1}})
    assert [sample[0] for sample in changed.samples(changed.adapt(cursor)[0], 10)[0]] == ["a"] * 12 + ["b"] * 28


def test_changed_code_keeps_the_order_and_the_state():
    parts = {"a": (30, 3), "b": (17, 1)}
    _, cursor = (before := mixed(parts)).take(Cursor(), 3)
    adapted, changes = (after := mixed(parts, code=str.upper)).adapt(cursor)
    assert "the code that makes them" in changes
    assert (adapted.sampler, after.take(adapted, 20)[0]) == (cursor.sampler, before.take(cursor, 20)[0])


@pytest.mark.parametrize("version", [None, "1"])
@pytest.mark.parametrize("order", ["ba", "abc", "cab", "bca"])
def test_sources_of_one_size_are_told_apart_by_the_fingerprint(order, version):
    first, cursor = mixed({"a": (40, 3), "b": (40, 1)}, version=version).samples(Cursor(), 7)
    changed = mixed(dict.fromkeys(order, (40, 1)), version=version)
    cursor, changes = changed.adapt(cursor)
    Laps().add(first + changed.samples(cursor, 50)[0], a=40, b=40, c=40)
    assert ("'c' is new" in changes, "the code" in changes) == ("c" in order, False)


@pytest.mark.parametrize(
    ("before", "after"), [((40, 40), (40, 40, 40)), ((40, 40), (40,)), ((20, 40), (40, 80)), ((20, 40), (25, 45, 9))]
)
def test_a_match_that_nothing_settles_is_refused(before, after):
    _, cursor = mixed({name: (size, 1) for name, size in zip("abc", before, strict=False)}).take(Cursor(), 3)
    changed = mixed({name: (size, 1) for name, size in zip("abc", after, strict=False)}, code=str.upper)
    with pytest.raises(StateError, match="only by their sizes"):
        changed.adapt(cursor)


def test_a_dataset_becomes_a_part_of_a_mix_and_a_dataset_again():
    laps = Laps()
    samples, cursor = alone(30).samples(Cursor(), 11)
    for service in mixed({"b": (17, 1), "a": (30, 1)}), alone(30):
        laps.add(samples, a=30, b=17)
        samples, cursor = service.samples(service.adapt(cursor)[0], 25)
    laps.add(samples, a=30)


@pytest.mark.parametrize("batching", [{"bucket": True}, {"max_tokens": 14}])
def test_an_epoch_that_is_arranged_by_length_ends_as_it_began(batching):
    first, cursor = (before := mixed({"a": (90, 3), "b": (70, 1)}, 48, **batching)).samples(Cursor(), 3)
    rest = before.samples(cursor)[0]
    for parts in {"a": (90, 1), "b": (70, 3)}, {"c": (50, 2), "a": (95, 1), "b": (70, 3)}:
        cursor, changes = (changed := mixed(parts, 60, **batching)).adapt(cursor)
        assert "apply from epoch 1" in changes
    with pytest.raises(StateError, match="end of an epoch"):
        mixed({"a": (95, 1)}, **batching).adapt(cursor)
    same, cursor = changed.samples(cursor)
    following = changed.samples(cursor)[0]
    assert (same, shares(following)) == (rest, {"a": 10, "b": 30, "c": 20})
    assert len({*first, *rest, *following}) == 108


def test_new_lengths_are_accepted_only_between_epochs():
    def by(lengths):
        return InlineService(Pipeline(source("a", 40), lengths=lengths), batch_size=4, bucket=True)

    with pytest.raises(StateError, match="repeat some samples"):
        by(len).adapt(by(length).take(Cursor(), 3)[1])
    cursor, changes = by(len).adapt(by(length).take(Cursor())[1])
    assert (cursor.epoch, cursor.finished, "lengths" in changes) == (0, True, True)


def test_other_samplers_go_on_midway_only_with_replacement():
    def weighted(size):
        return InlineService(DataLoader(range(size), sampler=WeightedRandomSampler([1.0] * size, size)))

    def subset(size):
        return InlineService(DataLoader(range(size), sampler=SubsetRandomSampler(range(1, size))))

    cursor, changes = weighted(12).adapt(weighted(9).take(Cursor(), 4)[1])
    assert (len(weighted(12).take(cursor)[0]), "with replacement" in changes) == (8, True)
    with pytest.raises(StateError, match="repeat some samples"):
        subset(12).adapt(subset(9).take(Cursor(), 4)[1])
    cursor, _ = subset(12).adapt(subset(9).take(Cursor())[1])
    assert sorted(subset(12).take(cursor)[0]) == list(range(1, 12))


def test_rows_that_are_packed_anew_say_what_will_repeat():
    before, after = (InlineService(packed([[1, 2]] * size, 4)) for size in (10, 20))
    cursor, changes = after.adapt(before.take(Cursor(), 3)[1])
    assert "the documents in the 3 rows that its last lap had drawn will repeat" in changes
    assert after.take(cursor)[0] == list(range(10))


def test_a_source_that_may_be_a_removed_one_says_what_would_repeat():
    _, cursor = mixed({"a": (30, 1), "b": (17, 1)}, schedule={99: {"a": 1, "b": 2}}).take(Cursor(), 3)
    changes = mixed({"a": (30, 1), "c": (18, 1)}).adapt(cursor)[1]
    assert "'c' is new, with 18 samples. If it holds 'b', the 6 samples" in changes


@pytest.mark.parametrize(
    ("size", "sampling", "message"),
    [(30, {"seed": 1}, "seed"), (30, {"shuffle": False}, "shuffle=True"), (29, {}, "had 30 samples and has 29")],
)
def test_what_cannot_go_on_is_refused(size, sampling, message):
    with pytest.raises(StateError, match=message):
        alone(size, **sampling).adapt(alone(30).take(Cursor(), 3)[1])


@pytest.mark.parametrize(
    ("old", "new"), [('"parts":[0,1]', '"parts":[0,5]'), ('"taken":0', '"taken":-1'), ("[[0,30]]", "[]"), ("}]", "")]
)
def test_a_damaged_history_is_named(old, new):
    changed = mixed({"a": (30, 1), "b": (17, 3)})
    cursor, _ = changed.adapt(mixed({"a": (30, 3), "b": (17, 1)}).take(Cursor(), 3)[1])
    with pytest.raises(StateError, match="damaged"):
        changed.take(replace(cursor, sampler=cursor.sampler.replace(old, new)))


def golden_runs():
    runs = {
        "schedule": [mixed({"a": (9, 3), "b": (5, 1)}, 20, {10: {"a": 1, "b": 2}, 30: {"a": 0.7, "b": 0.3}})],
        "grown": [alone(30), alone(41), alone(5000)],
        "changed": [
            mixed({"a": (30, 3), "b": (7, 1)}),
            mixed({"a": (35, 1), "b": (7, 3)}, 50),
            mixed({"c": (11, 1), "a": (38, 2)}),
            mixed({"b": (9, 1), "a": (38, 2)}, 20, {70: {"a": 1, "b": 1}}),
        ],
    }
    for name, services in runs.items():
        cursor = Cursor()
        for number, service in enumerate(services):
            start = service.adapt(cursor)[0]
            indices, cursor = service.take(start, 12 if service is services[-1] else 5)
            yield f"{name} {number}", {"sampler": start.sampler, "indices": indices}


def test_orders_and_histories_are_frozen():
    assert dict(golden_runs()) == json.loads(GOLDEN.read_text())
