"""Finding what a target names, and saying what is wrong with one that names nothing servable."""

import sys

import pytest

from batchwire import SettingsError
from batchwire_server import Pipeline
from batchwire_server.config.targets import parse_targets
from batchwire_server.worker.targets import load_targets

APP = """
import argparse
from torch.utils.data import DataLoader, IterableDataset
from shop_sizes import SIZE

argparse.ArgumentParser().parse_args()

class Stream(IterableDataset):
    __iter__ = None

class Rows(list):
    def __init__(self):
        super().__init__(range(SIZE))

train, stream, number = DataLoader(Rows()), DataLoader(Stream()), 3

def needs(argument):
    pass

def rows(scale):
    return DataLoader(Rows())

def forgets():
    pass
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    files = {
        "shop.py": APP,
        "shop_sizes.py": "SIZE = 4",
        "random.py": "import random\ntrain = [random.random()]",
        "shop_raises.py": "def read():\n    return 1 / 0\nread()",
        "shop_exits.py": "raise SystemExit('no data')",
        "shop_typo.py": "train = (",
        "shop_lacks.py": "import shop_absent",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["template", "7", "1234"])
    yield lambda *targets: load_targets(parse_targets(targets, {})[0], tmp_path)
    for name in [name for name in sys.modules if name.startswith(("shop", "random_"))]:
        del sys.modules[name]


@pytest.mark.parametrize("where", ["shop.py", "shop"])
def test_a_script_is_imported_once_with_its_neighbours_and_no_arguments(load, where):
    loaded = load(f"{where}:train", f"again={where}:train", f"{where}:Rows")
    assert list(loaded) == ["train", "again", "Rows"]
    assert loaded["train"].dataset is loaded["again"].dataset
    assert loaded["Rows"].dataset == [0, 1, 2, 3]


def test_a_script_named_like_a_loaded_module_does_not_replace_it(load):
    assert load("random.py:train")["train"].dataset == [0.8444218515250481]
    assert hasattr(sys.modules["random"], "Random")


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("absent.py:train", r"there is no file .*absent\.py"),
        ("shop_absent.data:train", "there is no module 'shop_absent.data'"),
        ("shop.py:trian", "shop.py has no 'trian'. Its loaders and datasets: train, stream"),
        ("shop.py", "say what to serve, as shop.py:NAME"),
        ("shop.py:number", "this int is not one"),
        ("shop.py:forgets", "this NoneType is not one"),
        ("shop.py:needs", "it needs the argument argument. Fix it with --arg argument=VALUE, or .* --param argument"),
        ("shop.py:stream", "needs an __iter__ method, and this Stream has none"),
        ("shop_raises.py:train", r'(?s)last\):\s+File "\S*shop_raises.py", line 3.*in read.*ZeroDivisionError'),
        ("shop_exits.py:train", "SystemExit: no data"),
        ("shop_typo.py:train", r"(?s)shop_typo.py.*SyntaxError"),
        ("shop_lacks:train", "No module named 'shop_absent'"),
    ],
)
def test_a_bad_target(load, target, message):
    with pytest.raises(SettingsError, match=message):
        load(target)


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ("data.csv", {}, "this str is not one"),
        (iter([1]), {}, "this list_iterator is not one"),
        ({"train": [1]}, {}, "has keys such as 'train'"),
        ([1, 2], {"labels": [0]}, "labels has 1 entries, but the dataset has 2"),
        ([1, 2], {"lengths": [1, 2, 3]}, "lengths has 3 entries"),
        ([1, 2], {"lengths": map(len, "ab")}, "lengths must be a list or an array"),
        ([1, 2], {"labels": len}, "labels must be a list or an array"),
        ([1, 2], {"labels": "ab"}, "labels must be a list or an array"),
        ([1, 2], {"collate_fn": "pad"}, "collate_fn must be a function"),
        ([1, 2], {"samplers": [range(2)]}, "samplers must be a dict by name"),
        ([1, 2], {"samplers": {"balanced": [0]}}, "built in"),
        ([1, 2], {"on_error": "ignore"}, '"raise" or "skip"'),
    ],
)
def test_a_bad_pipeline(dataset, options, message):
    with pytest.raises(SettingsError, match=message):
        Pipeline(dataset, **options)


def test_a_mix_rests_on_its_parts_arguments_and_takes_no_parameters(load, tmp_path):
    def digest(line):
        tables = f'[datasets.a]\nsource = "shop.py:rows"\n{line}\n[datasets.both]\nmix = {{a = 1}}'
        (tmp_path / "batchwire.toml").write_text(tables)
        return load("batchwire.toml").offers["both"].digest

    assert digest("args = {scale = 1}") == digest("args = {scale = 1}") != digest("args = {scale = 2}")
    with pytest.raises(SettingsError, match=r"needs the argument scale\. A mix takes no parameters"):
        digest('params = ["scale"]')
