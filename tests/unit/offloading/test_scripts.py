"""Scripts that would train as the server imports them."""

import sys

import pytest

from batchwire import SettingsError
from batchwire_server.config.targets import parse_targets
from batchwire_server.worker.targets import load_targets

HEAD = "import argparse, batchwire, torch\n{}\ndef make():\n    return torch.utils.data.DataLoader(range(4))\n"
TRAIN = "torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()"
GUARD = '\nif __name__ == "__main__":\n    pass'


@pytest.fixture
def serve(tmp_path, monkeypatch):
    def serve(decorator, rest):
        (tmp_path / "unguarded.py").write_text(HEAD.format(decorator) + rest)
        return load_targets(parse_targets([f"{tmp_path}/unguarded.py:make"], {})[0], tmp_path)

    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    yield serve
    sys.modules.pop("unguarded", None)


@pytest.mark.parametrize(
    "rest",
    ["loader = make()", TRAIN + GUARD, "p = argparse.ArgumentParser(); p.add_argument('data'); args = p.parse_args()"],
)
def test_an_offloaded_script_is_stopped_and_told_of_the_guard(serve, rest):
    with pytest.raises(SettingsError, match='Put what trains under `if __name__ == "__main__":`'):
        serve("@batchwire.offload", rest)


def test_a_guarded_script_may_call_its_function_at_import(serve):
    assert list(serve("@batchwire.offload", "loader = make()" + GUARD)) == ["make"]


def test_any_other_target_that_trains_at_import_is_served_with_a_warning(serve, caplog):
    assert list(serve("", TRAIN)) == ["make"]
    assert "steps an optimizer" in caplog.text


def test_an_error_at_import_is_not_put_off(serve):
    with pytest.raises(SettingsError, match="No module named 'missing'"):
        serve("@batchwire.offload", "import missing")
