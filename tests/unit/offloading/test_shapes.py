"""What an offloaded function returns, and what it takes."""

import pickle
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

from batchwire import RemoteLoader, SettingsError, offload
from batchwire.integrations.dataloader import DatasetView
from batchwire_server.sources.python.options import PythonOptions
from batchwire_server.sources.python.source import load

FLAGS = Namespace(size=1, lr=0.1)


class Loaders(NamedTuple):
    train: Any
    classes: int


def numbers(count=8):
    return TensorDataset(torch.arange(count))


def test_with_no_url_the_function_is_itself():
    loader = DataLoader(numbers())
    assert offload(lambda device: (loader, device))(torch.device("cpu")) == (loader, torch.device("cpu"))
    assert offload(name="other", seed=3)(lambda: loader)() is loader


@pytest.mark.parametrize("target", ["train", dict])
def test_only_functions_and_data_modules_are_decorated(target):
    with pytest.raises(SettingsError, match="offload decorates a function"):
        offload(target)


def test_containers_and_data_come_back_as_they_were(bridge):
    data = [None, 2**70, ("cat", "dog"), {1: Path("a")}, [str(number) for number in range(1000)], []]

    @bridge.serve
    @offload
    def make():
        train = DataLoader(numbers())
        return Loaders(train, 3), [DataLoader(numbers()), train], {("a", 1): data}, torch.tensor([0.5, 2])

    named, listed, mapping, weights = make()
    assert type(named) is Loaders and named.classes == 3 and type(listed) is list
    assert [one._remote.dataset for one in listed] == ["make.1.0", "make.0.train"]
    assert listed[1] is named.train and named.train._is_offloaded
    assert mapping == {("a", 1): data} and weights.tolist() == [0.5, 2]


def test_samplers_and_datasets_are_their_loaders(bridge):
    @bridge.serve
    @offload
    def make():
        whole = numbers()
        sampler = DistributedSampler(part := Subset(whole, range(4)))
        return sampler, part, DataLoader(part, sampler=sampler), whole

    sampler, part, loader, whole = make()
    sampler.set_epoch(5)
    assert loader._progress.named == 5 and part._loader is loader
    assert type(whole) is DatasetView and len(bridge.pipelines[0][whole._loader._remote.dataset].dataset) == 8


def test_keys_that_give_one_name_keep_their_own_loaders(bridge):
    keys = ["a b", "a-b", "a-b-2", 1, "1"]

    @bridge.serve
    @offload
    def make():
        return {key: DataLoader(numbers(at + 1)) for at, key in enumerate(keys)}

    sizes = {key: len(bridge.pipelines[0][one._remote.dataset].dataset) for key, one in make().items()}
    assert sizes == {key: at + 1 for at, key in enumerate(keys)}


def test_any_other_object_is_refused(bridge):
    @bridge.serve
    @offload
    def make():
        return DataLoader(numbers()), {"mixup": torch.nn.Identity()}

    with pytest.raises(SettingsError, match=r"its result\[1\]\['mixup'\] is a Identity, which cannot go"):
        make()


def test_arguments_go_by_name_and_as_plain_data(bridge):
    @bridge.serve
    @offload(seed=7)
    def make(count, /, *more, size=1, **options):
        return DataLoader(numbers(count)), size, options

    loader, size, options = make(3, size=(2, 2), flip=True)
    assert (type(loader), loader._sampling.seed, size, options) == (RemoteLoader, 7, (2, 2), {"flip": True})
    with pytest.raises(SettingsError, match=r"those in \*more have none"):
        make(3, 4)
    with pytest.raises(SettingsError, match="The parameter size is a device"):
        make(3, size=torch.device("cpu"))


def test_a_global_with_another_value_here_is_warned_of(bridge, monkeypatch):
    @bridge.serve
    @offload
    def make():
        return DataLoader(numbers(4 * FLAGS.size))

    def as_imported(*arguments, build=bridge._build):
        with monkeypatch.context() as patch:
            patch.setitem(globals(), "FLAGS", Namespace(size=1, lr=0.1))
            return build(*arguments)

    monkeypatch.setattr(bridge, "_build", as_imported)
    monkeypatch.setattr(FLAGS, "lr", 0.5)
    make()
    monkeypatch.setattr(FLAGS, "size", 2)
    with pytest.warns(UserWarning, match=r"reads the global FLAGS\.size, which has another value on the server"):
        make()


def test_defaults_that_fail_are_logged_unless_no_trainer_could_change_them(caplog):
    def make(root="/no/such/folder"):
        return DataLoader(list(Path(root).iterdir()))

    pipelines, offer = load("make", offload(make), PythonOptions(source="a.py:make"), None)
    assert (pipelines, offer.open) == ({}, ["root"]) and "FileNotFoundError" in caplog.text
    with pytest.raises(FileNotFoundError):
        load("make", offload(make), PythonOptions(source="a.py:make", args={"root": "/nor/this"}), None)


def test_a_decorated_function_can_be_copied_to_a_server():
    made = pickle.loads(cloudpickle.dumps(offload(lambda count=3: DataLoader(numbers(count)))))
    assert load("train", made, PythonOptions(source="a.py:make"), {"count": 5})[0]["train"].dataset[4] == (4,)
