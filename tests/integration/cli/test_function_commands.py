"""What `serve` prints, and `peek`, `bench` and `status`, for functions with arguments."""

import json
import re
import shutil
from argparse import Namespace
from pathlib import Path

import pytest

from batchwire import RemoteLoader, SettingsError
from batchwire.wire.params import pack_params
from batchwire_server.api.models import printable_params
from batchwire_server.cli.parameters import listed, read_params
from tests.support import Server, get_json, http, wait_until
from tests.support.apps import functions
from tests.support.commands import has_no_controls, invoke

SECRET = "s3cret-key"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It has no dataset until a trainer asks for one."""
    folder = tmp_path_factory.mktemp("functions")
    shutil.copy(functions.__file__, folder / "train.py")
    (folder / "train.py").write_text((folder / "train.py").read_text().replace("key, size=2", "key, size"))
    flags = ["--arg", f"key={SECRET}", *(f"--param={name}" for name in ("size", "rate", "extra", "count"))]
    with Server("train.py:pair", "train.py:needy", "train.py:scripted", *flags, "--workers", 1, cwd=folder) as server:
        yield server


def test_the_announcement_tells_what_trainers_can_set_and_how(server):
    output = wait_until(lambda: "Inspect it" in server.output and server.output)
    assert re.search(r"^  needy +built when a trainer asks$", output, re.MULTILINE)
    assert re.search(r"^  pair +size \(required\), rate=1.0, extra=None$", output, re.MULTILINE)
    assert f"\nBATCHWIRE_URL={server.url} python train.py\n" in output
    assert SECRET not in output
    scope = {}
    program = output.partition("In the training script:")[2].partition("Inspect it")[0]
    exec(program.replace(": ...", ": 3"), scope)
    with scope["needy"] as loader:
        assert list(loader) == [["first needy #0", "first needy #1"], ["first needy #2"]]


def test_peek_bench_and_status_follow_a_trainers_parameters(server):
    params = {"size": 3, "rate": 2.0, "extra": ("a\x1b", {1: None})}
    flags = ["--param=size=3", "--param=rate=2.0", r"--param=extra=('a\x1b', {1: None})"]
    with RemoteLoader(server.url, "pair.train", params=params) as loader:
        expected = list(loader)
        session = next(one["id"] for one in get_json(server.url, "/v1/sessions") if one["dataset"] == "pair.train")
        for choice in flags, ["--session", session]:
            document = json.loads(invoke("peek", server.url, "pair.train", *choice, "--step", 1, "--json"))
            assert [field["values"] for field in document["fields"].values()] == [expected[1]]
        output = invoke("status", server.url)
    assert "val 10 #5" in invoke("peek", server.url, "pair.val", *flags, "--sample", 5)
    result = json.loads(invoke("bench", server.url, "pair.train", *flags, "--seconds", 0, "--json"))
    assert (result["batches"], result["samples"]) == (1, 3)
    shown = re.escape(r"extra=('a\x1b', {1: None}), rate=2.0, size=3")
    assert "pair  trainers can set size (required), rate=1.0, extra=None" in output
    assert re.search(rf"^  (idle \d+ s|in use) +{shown}$", output, re.MULTILINE)
    assert re.search(rf" {session} *\n(.*\n)*  params +pair.train: {shown}$", output, re.MULTILINE)
    assert has_no_controls(output)
    assert SECRET not in output + invoke("status", server.url, "--json")
    assert len(get_json(server.url, "/v1/variants")[0]["variants"]) == 1


def test_a_session_is_not_shown_under_other_parameters(server):
    with http(server.url) as client:
        client.post("/v1/sessions", json={"id": "moved", "dataset": "needy", "params": {"count": 3}}).raise_for_status()
    assert "needy #1" in invoke("peek", server.url, "needy", "--session", "moved", "--param", "count=3")
    with pytest.raises(SettingsError, match=r'reads with params=\{"count":3\} in epoch'):
        invoke("peek", server.url, "needy", "--session", "moved", "--param", "count=4")


def test_status_says_when_the_source_has_changed(server):
    assert "changed on disk" not in invoke("status", server.url)
    with (server.cwd / "train.py").open("a") as file:
        file.write("# An edit.\n")
    wait_until(lambda: get_json(server.url, "/v1/server")["changed_files"])
    assert "train.py changed on disk, and the server still runs the earlier code" in invoke("status", server.url)


def test_what_status_prints_can_be_given_as_a_flag():
    values = [1, 1.0, True, None, "1", "a b", (1,), [1, (2,)], {1: Path("a")}, {"$a": 1}, Path("/a b"), 2**64, 1e400]
    for value in values:
        packed = pack_params({"args": Namespace(x=value)})
        assert json.dumps(pack_params(read_params([listed(packed)]))) == json.dumps(packed)
    assert read_params(["a=false", "b=val-2", 'c={"$tuple": []}', "d="]) == {"a": False, "b": "val-2", "c": (), "d": ""}
    for flags, message in (["a"], "NAME=VALUE"), (["a=[1, 2"], "neither JSON"), (["a=1", "a.b=2"], "both"):
        with pytest.raises(SettingsError, match=message):
            read_params(flags)


def test_a_lone_surrogate_in_a_parameter_cannot_break_a_listing():
    assert printable_params(r'{"name": ["\udc80é", 1.0]}') == {"name": ["?é", 1.0]}
