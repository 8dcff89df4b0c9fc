"""The example of docs/parameters.md runs."""

import re
import shlex

from tests.support import ROOT, Server


def test_the_example_of_the_parameters_page(tmp_path):
    app, command, program, *_ = re.findall(r"(?s)```\w+\n(.*?)```", (ROOT / "docs/parameters.md").read_text())
    (tmp_path / "crops.py").write_text(app)
    with Server(*shlex.split(command)[2:], "--workers", 1, cwd=tmp_path) as server:
        exec(program.replace("http://127.0.0.1:8470", server.url), found := {})
        assert (len(found["loader"]), found["images"].shape) == (8, (8, 3, 24, 24))
