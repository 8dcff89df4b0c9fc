"""One table of checks for every sampler and every way of batching, from any stop and on to any new cut."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire.wire.settings import Cursor
from tests.support.sampling import SAME_SAMPLES_EACH_EPOCH, SAMPLERS, Case, cuts, saved_after, steps_of

BATCHINGS = ["fixed", "bucket", "budget"]
TABLE = [(sampler, batching) for sampler in SAMPLERS for batching in BATCHINGS] + [("user batches", "own")]


@dataclass
class Stretch:
    """The rest of an epoch from one cursor, under one cut."""

    case: Case
    options: dict
    cursor: Cursor
    left: list  # The draws that were not consumed before it, in order.

    def __post_init__(self):
        self.plans = self.case.plans(self.cursor, **self.options)
        self.steps = steps_of(self.plans)
        self.batches = [batch for step in self.steps for batch in step]
        self.ranks, self.lengths = self.options["world_size"], self.case.lengths

    def drawn(self, steps=None):
        return [index for step in self.steps[:steps] for batch in step if not batch.repeated for index in batch.indices]

    def variant(self, cursor=None, **options):
        return Stretch(self.case, {**self.options, **options}, cursor or self.cursor, self.left)


def every_draw_comes_once_and_in_order(run):
    drawn = run.drawn()
    assert drawn == (run.left[: len(drawn)] if run.options["drop_last"] else run.left)


def drop_last_drops_only_an_incomplete_step(run):
    if run.options["drop_last"]:
        assert all(len(step) == run.ranks and not any(batch.repeated for batch in step) for step in run.steps)
        assert len(run.variant(drop_last=False).steps) - len(run.steps) <= 1
        if run.options.get("batch_size") and "max_tokens" not in run.options:
            assert len(run.drawn()) == len(run.left) - len(run.left) % (run.options["batch_size"] * run.ranks)


def ranks_take_equal_steps_and_len_counts_them(run):
    counts = [sum(rank < len(step) for step in run.steps) for rank in range(run.ranks)]
    # A finished epoch's last step is counted in the state even for a rank that had no batch in it.
    assert [max(0, plan.rank_steps - run.cursor.step) for plan in run.plans] == counts
    assert max(counts) - min(counts) <= (not run.options["even_batches"])


def samples_repeat_only_where_nothing_else_would_do(run):
    if repeats := [batch for batch in run.batches if batch.repeated]:
        assert run.options["even_batches"]
        assert all(batch in run.steps[-1] and batch.repeated == len(batch.indices) for batch in repeats)
        assert run.case.sampler == "user batches" or all(len(batch.indices) == 1 for batch in run.batches)


def no_batch_is_empty_or_over_its_limits(run):
    for batch in run.batches:
        assert 1 <= len(batch.indices) <= (run.options.get("batch_size") or np.inf)
        assert len(batch.indices) * run.lengths[batch.indices].max() <= run.options.get("max_tokens", np.inf)


def only_the_last_two_steps_are_short(run):
    if "batch_size" in run.options and "max_tokens" not in run.options:
        assert all(len(batch.indices) == run.options["batch_size"] for step in run.steps[:-2] for batch in step)


def a_users_batches_stay_whole(run):
    if run.case.sampler == "user batches":
        epoch = run.case.unarranged(run.cursor.epoch)
        own = [part.tolist() for part in np.split(epoch.order.indices, epoch.bounds[1:-1])]
        assert all(batch.indices in own for batch in run.batches)


def all_ranks_save_the_same_state(run):
    for step in run.steps:
        assert len({saved_after(plan, batch) for plan, batch in zip(run.plans, step, strict=False)}) == 1
    assert not run.steps or saved_after(run.plans[0], run.steps[-1][0]).finished


def no_two_batches_share_a_seed(run):
    assert len({batch.position for batch in run.batches}) == len(run.batches)


def a_batch_is_the_same_however_it_is_reached(run):
    if run.steps:
        middle = len(run.steps) // 2
        batch = run.steps[middle][0]
        assert run.plans[0].batch(batch.step) == batch
        assert run.variant(saved_after(run.plans[0], batch)).steps == run.steps[middle + 1 :]


def len_is_the_same_in_every_epoch(run):
    if not run.cursor.step and (run.case.sampler in SAME_SAMPLES_EACH_EPOCH or "max_tokens" not in run.options):
        later = run.case.plans(Cursor(epoch=run.cursor.epoch + 1), **run.options)
        assert [plan.rank_steps for plan in later] == [plan.rank_steps for plan in run.plans]


def the_ranks_of_a_step_get_neighbouring_lengths(run):
    """No sample of another step lies between them, give or take the noise and the bands. So their costs are close."""
    if not run.cursor.step and run.plans[0].settings.cut.by_length:
        whole = [[i for batch in step for i in batch.indices] for step in run.variant(drop_last=True).steps]
        spans = sorted(((run.lengths[step].min(), run.lengths[step].max()) for step in whole), key=sum)
        assert all(longest <= shortest * 1.07 for (_, longest), (shortest, _) in pairwise(spans))


def a_budget_is_used(run):
    """By all but one short batch, and those that were halved to even the last step out."""
    if not run.cursor.step and "max_tokens" in run.options and not run.options["batch_size"]:
        costs = [len(batch.indices) * run.lengths[batch.indices].max() for batch in run.batches]
        assert sum(cost < 0.47 * run.options["max_tokens"] for cost in costs) < 2 * run.ranks


CHECKS = [
    every_draw_comes_once_and_in_order,
    drop_last_drops_only_an_incomplete_step,
    ranks_take_equal_steps_and_len_counts_them,
    samples_repeat_only_where_nothing_else_would_do,
    no_batch_is_empty_or_over_its_limits,
    only_the_last_two_steps_are_short,
    a_users_batches_stay_whole,
    all_ranks_save_the_same_state,
    no_two_batches_share_a_seed,
    a_batch_is_the_same_however_it_is_reached,
    len_is_the_same_in_every_epoch,
    the_ranks_of_a_step_get_neighbouring_lengths,
    a_budget_is_used,
]


def frozen_order(case, epoch, options):
    """Batching by length may rearrange the sampler's draws, and nothing may add or lose one."""
    order = case.unarranged(epoch).order
    own = order.at(np.arange(len(order))).tolist()
    if not options.get("bucket") and "max_tokens" not in options:
        return own
    plan = case.plans(Cursor(epoch=epoch), **options)[0]
    arranged = plan.epoch.order.at(np.arange(plan.draws)).tolist()
    assert Counter(arranged) == Counter(own)
    return arranged


@pytest.mark.parametrize(("sampler", "batching"), TABLE)
@settings(max_examples=30)
@given(size=st.integers(1, 12) | st.integers(13, 150), seed=st.integers(0, 3), epoch=st.integers(0, 3), data=st.data())
def test_an_epoch_that_is_stopped_and_cut_anew_twice(sampler, batching, size, seed, epoch, data):
    case, cursor, options = Case(sampler, size, seed), Cursor(epoch=epoch), data.draw(cuts(batching))
    left = frozen_order(case, epoch, options)
    for _ in range(3):
        run = Stretch(case, options, cursor, left)
        for check in CHECKS:
            check(run)
        if not run.steps:
            break
        stop = data.draw(st.integers(1, len(run.steps)), "steps taken")
        cursor = saved_after(run.plans[0], run.steps[stop - 1][0])
        # What drop_last left out of a finished epoch stays out.
        left = left[len(run.drawn(stop)) :] if stop < len(run.steps) else []
        options = data.draw(cuts("own") if batching == "own" else st.sampled_from(BATCHINGS).flatmap(cuts))


@pytest.mark.parametrize("options", [{"bucket": True, "batch_size": 32}, {"max_tokens": 2048}], ids=str)
def test_on_text_of_natural_lengths_little_is_padding_and_no_rank_waits(options):
    case = Case("random", 70_000)
    lengths, orders = case.lengths, []
    for epoch in range(2):
        steps = steps_of(case.plans(Cursor(epoch=epoch), world_size=4, **options))
        costs = np.array([[len(batch.indices) * lengths[batch.indices].max() for batch in step] for step in steps])
        assert lengths.sum() / costs.sum() >= 0.97
        assert costs.mean(axis=1).sum() / costs.max(axis=1).sum() >= 0.97
        longest = [lengths[step[0].indices].max() for step in steps]
        assert abs(np.corrcoef(longest, np.arange(len(steps)))[0, 1]) < 0.2  # No drift from short to long.
        orders.append({frozenset(batch.indices) for step in steps for batch in step})
    assert len(orders[0] & orders[1]) < len(orders[0]) / 50


@pytest.mark.parametrize("options", [{"bucket": True, "batch_size": 8}, {"max_tokens": 200}], ids=str)
def test_drop_last_leaves_out_no_sample_for_good(options):
    case, seen = Case("random", 100), set()
    for epoch in range(8):
        for step in steps_of(case.plans(Cursor(epoch=epoch), world_size=3, drop_last=True, **options)):
            seen.update(*[batch.indices for batch in step])
    assert seen == set(range(100))


def test_a_state_from_before_the_first_step_fits_any_cut():
    case = Case("random", 50)
    cursor = case.plans(Cursor(), bucket=True, batch_size=4, world_size=2)[0].cursor
    for options in ({"batch_size": 4}, {"bucket": True, "batch_size": 4, "world_size": 3}):
        assert steps_of(case.plans(cursor, **options)) == steps_of(case.plans(Cursor(), **options))


def test_a_new_budget_need_only_fit_the_samples_that_are_left():
    case = Case("sequential", 50)
    lengths, (plan,) = case.lengths, case.plans(Cursor(), batch_size=1)
    stop = int(lengths.argmax())
    steps = steps_of(case.plans(saved_after(plan, plan.batch(stop)), max_tokens=int(lengths.max()) - 1))
    assert [index for (batch,) in steps for index in batch.indices] == list(range(stop + 1, 50))


@pytest.mark.parametrize("sampler", ["sequential", "random", "laps"])
def test_an_epoch_longer_than_one_block_of_the_order(sampler):
    case, options = Case(sampler, 60_001), {"batch_size": 500, "world_size": 3}
    steps = steps_of(case.plans(Cursor(), **options))
    assert [i for step in steps for batch in step for i in batch.indices] == frozen_order(case, 0, options)
