"""Every kind of target and sampler, and what a served `DataLoader` sets as defaults."""

import warnings

import numpy as np
import pytest
import torch
from torch.utils import data

from batchwire import SettingsError, StateError
from tests.support import assert_same, http
from tests.support.apps import loading as app
from tests.support.loading import dealt, drawn, flat


@pytest.mark.parametrize("name", ["bare", "ten", "array", "empty"])
def test_a_bare_dataset_gets_the_defaults_of_dataloader(remote, name):
    assert_same(list(remote(name)), list(data.DataLoader(getattr(app, name))))
    assert_same(list(remote(name, batch_size=3)), list(data.DataLoader(getattr(app, name), batch_size=3)))


@pytest.mark.parametrize("name", ["single", "by_lists", "many_at_once", "torch_batches"])
def test_a_dataloader_comes_through_as_it_is(remote, name):
    assert len(remote(name)) == len(getattr(app, name))
    assert_same(list(remote(name)), list(getattr(app, name)))


def test_a_function_a_dotted_name_and_a_pipeline(remote):
    assert_same(list(remote("factory")), list(app.factory()))
    assert drawn(remote("inner")) == [[0], [1], [2]]
    assert list(remote("piped", batch_size=2)) == [{"sum": 1}, {"sum": 5}, {"sum": 4}]
    assert remote("piped").label_names == ["no", "yes"]
    assert remote("bare").label_names is None


def test_a_dataloader_lends_defaults_that_the_trainer_can_replace(server, remote):
    batches = list(remote("inherited"))
    assert [(type(batch), len(batch)) for batch in batches] == [(tuple, 4)] * 2
    assert flat(batches) != list(range(8))
    assert list(remote("inherited", shuffle=False)) == [(0, 1, 2, 3), (4, 5, 6, 7)]
    assert list(remote("inherited", shuffle=False, batch_size=6, drop_last=False)) == [(0, 1, 2, 3, 4, 5), (6, 7, 8, 9)]
    assert list(remote("rewrapped")) == [6, 22]
    assert server.output.count("num_workers and pin_memory are ignored") == 1


def test_the_seed_is_the_trainers_else_the_generators_else_0(remote):
    assert drawn(remote("numbers")) == drawn(remote("numbers", seed=0)) == drawn(remote("seeded", seed=0))
    assert drawn(remote("seeded")) == drawn(remote("numbers", seed=7)) != drawn(remote("numbers"))
    sampler = data.RandomSampler(range(50), generator=torch.Generator().manual_seed(7))
    assert drawn(remote("numbers", sampler=sampler)) == drawn(remote("seeded"))


def test_seed_and_epoch_are_not_added(remote):
    later = remote("numbers", seed=0)
    later.set_epoch(1)
    assert drawn(later) != drawn(remote("numbers", seed=1))


def test_worker_init_fn_and_the_datasets_set_epoch_are_called(remote):
    assert list(remote("initialised")) == [["opened by 0"] * 5]
    loader = remote("curriculum", batch_size=2)
    assert [torch.cat(list(loader)).tolist() for _ in range(3)] == [[0] * 5, [1] * 5, [2] * 5]


def test_sequential_and_random_samplers(remote):
    assert flat(drawn(remote("numbers", sampler=data.SequentialSampler(range(7))))) == list(range(7))
    assert sorted(flat(drawn(remote("numbers", sampler=data.RandomSampler(range(50)))))) == list(range(50))
    laps = flat(drawn(remote("ten", sampler=data.RandomSampler(range(10), num_samples=25))))
    assert sorted(laps[:10]) == sorted(laps[10:20]) == list(range(10))
    assert len(set(laps[20:])) == 5
    replaced = flat(drawn(remote("numbers", sampler=data.RandomSampler(range(50), replacement=True))))
    assert len(set(replaced)) < len(replaced) == 50


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_a_subset_from_the_trainer(remote, kind):
    loader = remote("numbers", sampler=data.SubsetRandomSampler(kind([5, 7, 7, 11, 13, 17, 19, 49])))
    first, second = flat(drawn(loader)), flat(drawn(loader))
    assert sorted(first) == sorted(second) == [5, 7, 7, 11, 13, 17, 19, 49]
    assert first != second


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor])
def test_indices_from_the_trainer_come_in_order(remote, kind):
    loader = remote("numbers", sampler=kind([7, 3, 3, -1, 20]))
    assert drawn(loader) == drawn(loader) == [[7, 3, 3, 49], [20]]


def test_a_range_from_the_trainer_is_never_listed(remote):
    assert flat(drawn(remote("numbers", sampler=range(9, -3, -3)))) == [9, 6, 3, 0]
    assert drawn(remote("numbers", sampler=range(0))) == drawn(remote("numbers", sampler=[])) == []
    loader = remote("endless", sampler=range(10**9 - 1, 0, -1), batch_size=2)
    assert (len(loader.sampler), loader.peek(10**8).tolist()) == (10**9 - 1, [799_999_999, 799_999_998])


@pytest.mark.parametrize("indices", [[0, 50], range(40, 51), range(-51, 0)], ids=str)
def test_indices_past_the_dataset_are_refused(remote, indices):
    with pytest.raises(SettingsError, match=r"holds index (50|-51), but the dataset has 50"):
        len(remote("numbers", sampler=indices))


def test_indices_resume_and_other_indices_do_not(remote):
    loader = remote("numbers", sampler=range(30, 20, -1))
    next(iter(loader))
    resumed = remote("numbers", sampler=range(30, 20, -1))
    resumed.load_state_dict(loader.state_dict())
    assert flat(drawn(resumed)) == [26, 25, 24, 23, 22, 21]
    with pytest.raises(StateError, match="sampler: the loader's state has listed"):
        remote("numbers", sampler=range(20, 30)).load_state_dict(loader.state_dict())


def test_a_mix_never_loses_its_weights_in_silence(remote):
    with pytest.raises(SettingsError, match=r"all parts of the mix 'lopsided'.* weights, \[1.0, 0.0\]"):
        len(remote("lopsided", sampler="balanced"))
    with pytest.warns(UserWarning, match="'lopsided' is a mix, and this sampler ignores its weights"):
        assert sorted(flat(drawn(remote("lopsided", sampler=data.RandomSampler(range(10)))))) == list(range(10))
    with warnings.catch_warnings(action="error"):
        assert drawn(remote("lopsided", sampler=[9, 0])) == [[9], [0]]


def test_drop_last_and_the_samplers_length_are_as_they_are_locally(remote):
    for name in ("inherited", "numbers", "held_out", "torch_batches"):
        local = getattr(app, name)
        assert (len(remote(name).sampler), remote(name).drop_last) == (
            len(local.sampler),
            local.batch_sampler.drop_last,
        )
    assert remote("inherited", drop_last=False).drop_last is False
    loader = remote("named", sampler="longer")
    assert [[len(loader.sampler) for _ in loader] for _ in range(2)] == [[2] * 2, [3] * 3]


@pytest.mark.filterwarnings("ignore:The last step has too few")
@pytest.mark.parametrize("options", [{"batch_size": 4}, {"batch_size": 1}, {"batch_size": 1, "even_batches": False}])
def test_the_samplers_length_is_what_this_rank_gets(remote, options):
    for rank in range(3):
        loader = remote("ten", rank=rank, world_size=3, **options)
        assert len(loader.sampler) == len(flat(drawn(loader)))


def test_exposed_attributes_keep_their_types_and_stay_out_of_the_listing(server, remote):
    dataset, local = remote("animals").dataset, app.Animals()
    assert_same(
        [dataset.classes, dataset.class_to_idx, dataset.facts], [local.classes, local.class_to_idx, local.facts]
    )
    assert dataset.facts is dataset.facts
    with http(server.url) as client:
        assert len(client.get("/v1/datasets/animals").content) < 1000
        assert client.get("/v1/datasets/animals/attributes/other").status_code == 404


def test_what_the_dataset_does_not_expose_is_absent(remote):
    dataset = remote("ten").dataset
    assert not any(hasattr(dataset, name) for name in ("classes", "class_to_idx", "transform", "set_epoch"))
    with pytest.raises(AttributeError, match=r"expose=\['targets'\]"):
        _ = dataset.targets
    with pytest.raises(AttributeError, match=r"call loader\.set_epoch"):
        remote("curriculum").dataset.set_epoch(1)


def test_a_served_subset_never_leaks_the_rest(remote):
    assert sorted(flat(drawn(remote("held_out")))) == list(range(90, 100))
    assert sorted(flat(drawn(remote("held_out", shuffle=False, batch_size=3)))) == list(range(90, 100))
    with pytest.raises(SettingsError, match="shuffle=True and the served sampler"):
        len(remote("held_out", shuffle=True))


@pytest.mark.parametrize(
    ("name", "sampler"),
    [("weighted", None), ("classes", data.WeightedRandomSampler(app.WEIGHTS, 1000)), ("classes", "balanced")],
    ids=["served weights", "sent weights", "balanced"],
)
def test_the_rare_class_of_900_and_100_gets_about_half_the_draws(remote, name, sampler):
    loader = remote(name, batch_size=100, sampler=sampler)
    for _ in range(3):
        labels = torch.cat(list(loader))
        assert len(labels) == 1000
        assert 450 <= labels.sum() <= 550


def test_weights_without_replacement(remote):
    sampler = data.WeightedRandomSampler([0, 1, 0, 5, 0, 1e-9, 0, 2, 0, 1], 5, replacement=False)
    assert sorted(flat(drawn(remote("ten", sampler=sampler)))) == [1, 3, 5, 7, 9]


def test_a_users_own_sampler(remote):
    assert drawn(remote("own_sampler")) == [[9, 8, 7, 6], [5, 4, 3, 2], [1, 0]]
    assert drawn(remote("own_sampler", batch_size=7, drop_last=True)) == [[9, 8, 7, 6, 5, 4, 3]]
    rotated = remote("named", sampler="rotated", batch_size=10)
    assert [drawn(rotated)[0][0] for _ in range(3)] == [0, 1, 2]
    assert flat(drawn(remote("named", sampler="listed"))) == [3, 1, 9]
    assert len(set(flat(drawn(remote("named", sampler="torch"))))) == 4


@pytest.mark.parametrize(("name", "sampler"), [("own_batches", None), ("named", "growing")])
def test_a_users_own_batches_stay_whole_and_are_shuffled_anew(remote, name, sampler):
    loader = remote(name, sampler=sampler)
    first, second = drawn(loader), drawn(loader)
    assert list(map(len, first)) == list(map(len, second)) == [1, 2, 3, 4]
    assert sorted(flat(first)) == list(range(10))
    assert first != second
    assert dealt([drawn(remote(name, sampler=sampler, rank=rank, world_size=2)) for rank in range(2)]) == first


@pytest.mark.parametrize("name", ["distributed", "distributed_subclass"])
def test_a_served_distributed_sampler_shards_once(remote, name):
    alone = remote(name)
    first, second = flat(drawn(alone)), flat(drawn(alone))
    assert sorted(first) == sorted(second) == list(range(12))
    assert first != second
    assert flat(dealt([drawn(remote(name, rank=rank, world_size=3)) for rank in range(3)])) == first


def test_ranks_come_from_the_environment_at_first_use(remote, monkeypatch):
    loader = remote("ten")
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert drawn(loader) == [[1], [3], [5], [7], [9]]
    assert len(remote("ten", world_size=1)) == 10
    monkeypatch.delenv("RANK")
    with pytest.raises(SettingsError, match="rank is unknown"):
        len(remote("ten"))


def test_evaluating_10_samples_on_3_ranks_sees_each_once(remote):
    ranks = [drawn(remote("ten", batch_size=3, rank=rank, world_size=3)) for rank in range(3)]
    assert list(map(len, ranks)) == [2, 2, 2]
    assert flat(dealt(ranks)) == list(range(10))


def test_evaluating_2_samples_on_4_ranks_flags_the_repeats(remote):
    def rank_of_4(rank, **options):
        return remote("ten", batch_size=3, sampler=data.SequentialSampler(range(2)), rank=rank, world_size=4, **options)

    for rank in (0, 1):
        assert drawn(loader := rank_of_4(rank)) == [[rank]]
        assert loader.last.repeated == 0
    for rank in (2, 3):
        loader = rank_of_4(rank)
        with pytest.warns(UserWarning, match="even_batches=False") as caught:
            assert drawn(loader) == drawn(loader) == [[rank - 2]]
        assert (len(caught), loader.last.repeated) == (1, 1)
    assert [drawn(rank_of_4(rank, even_batches=False)) for rank in range(4)] == [[[0]], [[1]], [], []]


def test_token_budgets_on_3_ranks(remote):
    loaders = [remote("texts", max_tokens=400, shuffle=True, rank=rank, world_size=3) for rank in range(3)]
    steps, orders = len(loaders[0]), []
    for _ in range(3):
        assert [len(loader) for loader in loaders] == [steps] * 3
        ranks = [drawn(loader) for loader in loaders]
        assert list(map(len, ranks)) == [steps] * 3
        assert sorted(flat(dealt(ranks))) == list(range(300))
        assert all(len(batch) * max(len(app.texts.dataset[i]) for i in batch) <= 400 for batch in dealt(ranks))
        assert ranks not in orders
        orders.append(ranks)


def test_bucketing_with_lengths_that_the_workers_measure(remote):
    def padded(**options):
        return sum(len(rows) * max(map(len, rows)) for rows in remote("texts", batch_size=8, shuffle=True, **options))

    tokens = sum(map(len, app.texts.dataset))
    assert padded(bucket=True) < 1.05 * tokens < 1.5 * tokens < padded()
