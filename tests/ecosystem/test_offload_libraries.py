"""Data modules and Hugging Face datasets under the decorator."""

import copy
import pickle
from argparse import Namespace
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset, random_split

from batchwire import RemoteLoader, SettingsError, offload
from batchwire_server.sources.python.options import PythonOptions
from batchwire_server.sources.python.source import load
from tests.support.offloading import Bridge, settings

lightning = pytest.importorskip("lightning")


@pytest.fixture
def bridge(monkeypatch):
    return Bridge(monkeypatch)


class Plain(lightning.LightningDataModule):
    def __init__(self, batch_size=4, count=12):
        super().__init__()
        self.save_hyperparameters()
        self.count, self.shift, self.vocabulary, self.stages = count, 0, None, []

    def prepare_data(self):
        self.is_prepared = True

    def setup(self, stage=None):
        self.stages.append(stage)
        self.parts = random_split(TensorDataset(torch.arange(self.count) + self.shift), [0.5, 0.5])
        self.train_set, self.mean, self.vocabulary = self.parts[0], torch.tensor(5.5), Namespace()

    def train_dataloader(self):
        return DataLoader(self.train_set, self.hparams.batch_size, shuffle=True)

    def test_dataloader(self):
        return [DataLoader(self.parts[1]), DataLoader(range(3))]

    def teardown(self, stage):
        del self.vocabulary.file


@offload
class Numbers(Plain):
    pass


def test_with_no_url_a_data_module_is_itself():
    class Wider(Numbers):
        def __init__(self, width, **options):
            super().__init__(**options)

    module = Wider(3, count=8)
    module.setup("fit")
    assert type(module.train_dataloader()) is DataLoader
    assert dict(module.hparams) == {"width": 3, "batch_size": 4, "count": 8}
    assert pickle.loads(pickle.dumps(Numbers(2))).hparams.batch_size == 2


def test_what_setup_makes_is_sent_or_refused(bridge):
    module = bridge.serve(Numbers)(count=8)
    module.prepare_data()
    assert bridge.offers == []
    module.setup()
    assert (module.is_prepared, module.stages, module.mean.item()) == (True, [None], 5.5)
    assert module.train_dataloader() is not module.train_dataloader() is module.train_set._loader
    with pytest.raises(SettingsError, match=r"self\.vocabulary is a Namespace that Numbers has made on the server"):
        bool(module.vocabulary)
    module.teardown("fit")


def test_stages_are_built_as_they_come_from_one_split(bridge):
    module = bridge.serve(Numbers)()
    module.setup("fit")
    assert type(module.train_dataloader()) is RemoteLoader and len(bridge.offers) == 1
    assert [one._remote.dataset for one in module.test_dataloader()] == ["Numbers.test.0", "Numbers.test.1"]
    fit, test = bridge.pipelines
    assert sorted(fit["Numbers.train"].dataset.indices + test["Numbers.test.0"].dataset.indices) == list(range(12))
    assert module.stages == ["fit", "test"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_is_offloaded_too(bridge, duplicate):
    module = bridge.serve(Numbers)(2)
    module.setup("fit")
    twin = duplicate(module)
    twin.count = 6
    assert (twin.train_dataloader()._params.given["count"], twin.hparams.batch_size) == (6, 2)
    assert "count" not in module.train_dataloader()._params.given


def test_a_later_change_reaches_the_server_or_is_refused(bridge):
    module = bridge.serve(Numbers)()
    module.note, module.hparams.batch_size = "unused", 3
    module.train_dataloader()
    assert bridge.pipelines[-1]["Numbers.train"].defaults.batch_size == 3
    module.shift = 1
    with pytest.raises(SettingsError, match=r"Numbers\.shift has been changed here"):
        module.train_dataloader()


def test_self_trainer_has_the_ranks_and_nothing_else(bridge):
    @bridge.serve
    class Divided(Numbers):
        def train_dataloader(self):
            self.per_device = self.hparams.batch_size // self.trainer.world_size
            return DataLoader(self.train_set, self.per_device)

        def test_dataloader(self):
            return DataLoader(range(self.trainer.current_epoch))

    module = Divided(6)
    module.trainer = SimpleNamespace(global_rank=1, world_size=2, reload_dataloaders_every_n_epochs=1)
    with pytest.warns(UserWarning, match="whatever reload_dataloaders_every_n_epochs is"):
        assert (settings(module.train_dataloader()), module.per_device) == ((3, None, None), 3)
    with pytest.raises(SettingsError, match=r"reads self\.trainer\.current_epoch, and the server has no Trainer"):
        module.test_dataloader()


def test_a_kept_namespace_and_an_object_that_setup_changes(bridge):
    @bridge.serve
    @offload
    class Fitted(lightning.LightningDataModule):
        def __init__(self, args):
            super().__init__()
            args.batch_size *= 2
            self.args, self.scaler, self.unchanged = args, torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)

        def train_dataloader(self):
            torch.nn.init.ones_(self.scaler.bias)
            return DataLoader(range(8), self.args.batch_size)

    with pytest.warns(UserWarning, match="changes its scaler in place"):
        Fitted(args := Namespace(batch_size=2, lr=0.1)).train_dataloader()
    assert (args.batch_size, bridge.pipelines[-1]["Fitted.train"].defaults.batch_size) == (4, 4)
    assert [offer.read for offer in bridge.offers] == [{"args.batch_size"}]


@pytest.mark.parametrize("target", [Plain, Plain(), lambda: Plain()])
def test_an_undecorated_data_module_is_served_by_name(target):
    pipelines, _ = load("data", target, PythonOptions(source="a.py:data"), None)
    assert list(pipelines) == ["data.train", "data.test.0", "data.test.1"]
    assert sorted(pipelines["data.train"].dataset.indices + pipelines["data.test.0"].dataset.indices) == list(range(12))


def test_a_dataset_dict_gives_a_loader_for_each_split(bridge):
    datasets = pytest.importorskip("datasets")

    @bridge.serve
    @offload
    def make():
        splits = datasets.Dataset.from_dict({"x": range(10)}).train_test_split(test_size=2, seed=0)
        return splits, splits["train"].to_iterable_dataset(), splits["train"].column_names

    splits, stream, columns = make()
    assert {name: len(bridge.pipelines[0][one._remote.dataset].dataset) for name, one in splits.items()} == {
        "train": 8,
        "test": 2,
    }
    assert (type(stream), columns) == (RemoteLoader, ["x"])
