"""batchwire.toml as people save it, and the names that targets get."""

import pytest

from batchwire.errors import SettingsError
from batchwire_server.config.targets import parse_targets
from batchwire_server.worker.targets import load_targets

TEXT = '# Café\n[server]\ncache_dir = "cache"\n[datasets.a]\nsource = "café.csv"\n[datasets.b]\nmix = {a = 2}\n'


def read(folder, content, name="batchwire.toml"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return parse_targets([str(folder / name)], {})


@pytest.mark.parametrize("name", ["batchwire.toml", "BATCHWIRE.TOML"])
@pytest.mark.parametrize(("encoding", "ending"), [("utf-8", "\r"), ("utf-8-sig", "\r\n"), ("utf-16", "\n")])
def test_any_usual_way_of_saving_reads_alike_with_paths_from_its_folder(tmp_path, name, encoding, ending):
    targets, settings = read(tmp_path, TEXT.replace("\n", ending).encode(encoding), name)
    assert (targets["a"].source, targets["b"].mix) == (str(tmp_path / "café.csv"), {"a": 2})
    assert settings == {"cache_dir": str(tmp_path / "cache")}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (TEXT.encode("cp1252"), "in UTF-8"),
        ("[datasets.a]\nsource = \u201ca.csv\u201d", "line 2.*LEFT DOUBLE QUOTATION MARK"),
        ('[datasets.a]\nsource\u00a0= "a.csv"', "line 2.*NO-BREAK SPACE"),
        ('[datasets.a]\nsource = "a.csv', "not valid TOML"),
        ('[dataset.a]\nsource = "a.csv"', "but holds dataset"),
        ('[datasets.a]\ntext = "body"', "with a source"),
        ('[datasets.a]\nsource = "a.csv"\nlable = "y"', "lable is not one of"),
        ('[datasets.a]\nsource = "photos"\ncenter_crop = true', "center_crop: must be a number"),
        ('[datasets.a]\nsource = "app.py:train"\ntext = "body"', "text can only be used with a data file"),
        ('[datasets."a/b"]\nsource = "a.csv"', "cannot name a dataset"),
    ],
)
def test_a_mistake_is_named(tmp_path, content, message):
    with pytest.raises(SettingsError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize("source", ["train.csv", "train.csv.xz", "train.CSV.GZ", "train-*.jsonl", "train/*.parquet"])
def test_a_file_is_served_under_its_stem(source):
    assert list(parse_targets([source], {})[0]) == ["train"]


def test_a_mix_takes_a_schedule(tmp_path):
    (tmp_path / "café.csv").write_text("text\nhello\n")
    targets, _ = read(tmp_path, TEXT + "schedule = { 1_000 = { a = 1 } }\n")
    assert load_targets(targets, tmp_path)["b"].dataset.changes == ((1000, (1.0,)),)
