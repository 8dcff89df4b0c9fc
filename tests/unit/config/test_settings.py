"""Every server setting by flag, variable and TOML. A flag wins over a variable, and a variable over the file."""

import json
from typing import get_args

import pytest
import typer
from pydantic import SecretStr

from batchwire import SettingsError
from batchwire_server.cli.commands import app
from batchwire_server.cli.serve import read_arguments
from batchwire_server.config.server import PATH_SETTINGS, ServerSettings
from batchwire_server.sources.registry import DatasetConfig

SERVE = typer.main.get_command(app).commands["serve"]
# What a setting needs beside it, for its values below to be allowed.
BESIDE = {"tls_key": {"tls_cert": "/cert.pem"}, "share_mb": {"memory_mb": 4096}}


def two_values(name):
    """They come from the setting's type, so that a new setting is covered as soon as it is defined."""
    annotation = ServerSettings.model_fields[name].annotation
    kinds = [annotation, *get_args(annotation)]
    if choices := [one for kind in kinds for one in get_args(kind) if isinstance(one, str)]:
        return choices[-1], choices[0]
    if bool in kinds:
        return True, False
    if list[str] in kinds:
        return ["one", "two"], ["three"]
    if name in (*PATH_SETTINGS, "root_path"):
        return "/one", "/two"
    return (101, 102) if int in kinds else (101.5, 102.5) if float in kinds else ("one", "two")


def as_flags(name, value):
    word = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{word}" if value else f"--{word[3:]}" if word.startswith("no-") else f"--no-{word}"]
    return [f"--{word}={one}" for one in (value if isinstance(value, list) else [value])]


def parse(*arguments):
    options = SERVE.make_context("serve", list(map(str, arguments))).params
    # Typer makes lists of these only as it calls the command, in its older versions.
    options = {name: list(value) if isinstance(value, tuple) else value for name, value in options.items()}
    return read_arguments(options.pop("targets"), options)


@pytest.fixture
def settle(tmp_path, monkeypatch):
    def settle(name, flag=None, variable=None, file=None):
        table = BESIDE.get(name, {}) | ({} if file is None else {name: file})
        lines = [f"{key} = {json.dumps(value)}" for key, value in table.items()]
        (path := tmp_path / "batchwire.toml").write_text(
            "\n".join(["[server]", *lines, "[datasets.a]", "source='a.csv'"])
        )
        spelled = ",".join(variable) if isinstance(variable, list) else "" if variable is None else str(variable)
        monkeypatch.setenv(f"BATCHWIRE_{name.upper()}", spelled)
        value = getattr(parse(path, *([] if flag is None else as_flags(name, flag)))[1], name)
        return value.get_secret_value() if isinstance(value, SecretStr) else value

    return settle


@pytest.mark.parametrize("name", ServerSettings.model_fields)
def test_each_way_sets_it_and_the_nearest_wins(settle, name):
    assert settle(name) == getattr(ServerSettings(), name)
    for wins, loses in (two_values(name), two_values(name)[::-1]):
        assert settle(name, file=wins) == settle(name, variable=wins) == settle(name, flag=wins) == wins
        assert settle(name, variable=wins, file=loses) == wins
        assert settle(name, flag=wins, variable=loses, file=loses) == wins


def test_a_zero_is_a_value_and_names_may_share_a_flag(settle):
    assert settle("port", flag=0, variable=9) == 0
    assert settle("allowed_hosts", flag=["a,b", "c"]) == ["a", "b", "c"]


def test_every_dataset_option_has_a_flag():
    assert {one.name for one in SERVE.params} >= DatasetConfig.model_fields.keys() - {"source"}
    targets, _ = parse("a.csv", "--text", "x", "--text", "y", "--no-header", "--skip-lines", 0, "--on-error", "skip")
    assert targets["a"] == DatasetConfig(source="a.csv", text=["x", "y"], header=False, skip_lines=0, on_error="skip")


def test_the_file_in_the_working_folder_is_the_default(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SettingsError, match="nothing to serve"):
        parse()
    (tmp_path / "batchwire.toml").write_text("server.port = 9\ndatasets.a.source = 'a.csv'")
    targets, settings = parse()
    assert (list(targets), settings.port) == (["a"], 9)


@pytest.mark.parametrize("way", ["flag", "variable", "file"])
def test_a_bad_value_names_its_setting_and_keeps_a_secret(settle, way):
    with pytest.raises(SettingsError, match="workers"):
        settle("workers", **{way: 0})
    with pytest.raises(SettingsError, match="token") as caught:
        settle("token", **{way: "sécret"})
    assert "sécret" not in str(caught.value)
