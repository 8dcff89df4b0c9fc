"""The examples of docs/server.md run."""

import re

from tests.support import ROOT

SERVER = (ROOT / "docs/server.md").read_text()


def test_the_examples_of_the_server_page(tmp_path, monkeypatch):
    for language, code in re.findall(r"(?s)```(python|toml)\n(.*?)```", SERVER):
        if named := re.match(r"# (\w+\.py)\n", code):
            (tmp_path / named[1]).write_text(code)
        elif language == "toml":
            (tmp_path / "batchwire.toml").write_text(code)
        else:
            program = code
    monkeypatch.chdir(tmp_path)
    exec(program, found := {})
    assert found["features"].shape == (32, 3)
    assert found["ids"].tolist() == [[8, 0], [9, 9]]
    assert found["noise"].shape == (1,)
