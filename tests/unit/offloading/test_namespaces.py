"""Which attributes of `args` a build rests on."""

import copy
import os
import pickle
from argparse import Namespace

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from batchwire import SettingsError, offload

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


def flags(**changes):
    return Namespace(**{"size": 4, "scale": 2, "lr": 0.1, "resume": None, "device": torch.device("cpu")} | changes)


def in_a_child(args):
    if not (child := os.fork()):
        os._exit(args.scale)
    return os.waitpid(child, 0)


class Keeping(Dataset):
    def __init__(self, args, key):
        self.args, self.key = args, key

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index * self.args.scale if index else getattr(self.args, self.key, None)


@pytest.mark.parametrize(
    ("use", "read"),
    [
        (lambda args: args.size, {"size"}),
        (lambda args: getattr(args, "mixup", 0), {"mixup"}),
        (lambda args: "scale" in args, {"scale"}),
        (lambda args: copy.deepcopy(copy.copy(args)).size, {"size"}),
        (lambda args: (setattr(args, "lr", 1), args.lr), set()),
        (in_a_child, {"scale"}),
        (vars, None),
        (repr, None),
        (pickle.dumps, None),
    ],
)
def test_only_what_is_read_decides(bridge, use, read):
    @bridge.serve
    @offload
    def make(args):
        use(args)
        return DataLoader(range(4))

    make(flags())
    make(flags(lr=0.5, resume="last.pt"))
    first, resumed = bridge.offers
    assert first.read == (read and {f"args.{name}" for name in read})
    assert (first.digest == resumed.digest) == (read is not None)


def test_a_kept_namespace_gives_what_its_code_mentions_and_refuses_the_rest(bridge):
    @bridge.serve
    @offload
    def make(args, key):
        return DataLoader(Keeping(args, key))

    for key in ("lr", "mixup"):
        make(flags(), key)
        dataset = bridge.pipelines[-1]["make"].dataset
        assert dataset[3] == 6 and {"args.scale", "args.lr", "args.resume"} & bridge.offers[-1].read == {"args.scale"}
        with pytest.raises(SettingsError, match=f"args.{key} is read only now"):
            dataset[0]
    with pytest.raises(SettingsError, match="All of args is read only now"):
        vars(dataset.args)


def test_an_attribute_that_was_not_sent_cannot_be_read(bridge):
    @bridge.serve
    @offload
    def make(args):
        return DataLoader(range(4), pin_memory=getattr(args, "device", None) == "cuda")

    with pytest.raises(SettingsError, match=r"args\.device is a device on the trainer"):
        make(flags())


def test_changes_to_arguments_reach_the_caller(bridge):
    @bridge.serve
    @offload
    def make(args, config):
        args.classes, args.transform, config["mean"] = 10, torch.nn.Identity(), 0.5
        args.sizes.append(3)
        return DataLoader(range(4))

    args, config = flags(sizes=[1]), {"crop": 2}
    make(args, config)
    assert (args.classes, args.sizes, args.device.type, config) == (10, [1, 3], "cpu", {"crop": 2, "mean": 0.5})
    with pytest.raises(SettingsError, match=r"args\.transform is a Identity that make has made on the server"):
        args.transform(1)
