"""`serve_locally`, and the one message that a server gives when it cannot start."""

import os
import socket
import subprocess
import sys
import threading

import psutil
import pytest
from torch.utils.data import DataLoader

from batchwire import RemoteLoader, SettingsError
from batchwire_server import Pipeline, serve_locally
from tests.support import is_gone, wait_until
from tests.support.commands import run


def test_objects_lambdas_functions_and_files_side_by_side_and_nothing_left_after(tmp_path, monkeypatch):
    def started():
        return set(psutil.Process().children(recursive=True)) - before

    monkeypatch.setenv("BATCHWIRE_PORT", "not read")
    (tmp_path / "notes.csv").write_text("body\nhi\n")
    offset, before = 10, set(psutil.Process().children(recursive=True))
    targets = {
        "loader": DataLoader(range(3), batch_size=2, collate_fn=lambda samples: [one + offset for one in samples]),
        "built": lambda: Pipeline(["a", "b"], collate_fn="".join),
        "notes": tmp_path / "notes.csv",
    }
    with pytest.raises(ZeroDivisionError), serve_locally(targets, workers=2, text="body") as url:
        wait_until(lambda: len(started()) == 4, what="the server, its template and two workers")
        family = started()
        assert url.startswith("http://127.0.0.1:")
        assert list(RemoteLoader(url, "loader")) == [[10, 11], [12]]
        assert list(RemoteLoader(url, "built", batch_size=2)) == ["ab"]
        assert RemoteLoader(url, "notes").peek()["attention_mask"].tolist() == [[1, 1]]
        raise ZeroDivisionError
    wait_until(lambda: all(map(is_gone, family)), what="the server's processes to end")


def test_a_script_with_no_main_guard_serves_its_own_class_and_the_server_dies_with_it(tmp_path):
    (tmp_path / "script.py").write_text("""
from batchwire import RemoteLoader
from batchwire_server import serve_locally

class Doubles:
    def __len__(self):
        return 3
    def __getitem__(self, index):
        return 2 * index

with serve_locally(Doubles(), workers=1) as url:
    print([int(batch) for batch in RemoteLoader(url, "train")], flush=True)
    input()
""")
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": {**os.environ, "TMPDIR": str(tmp_path)}}
    with subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path, **options) as script:
        assert script.stdout.readline() == b"[0, 2, 4]\n"
        family = psutil.Process(script.pid).children(recursive=True)
        script.kill()
    wait_until(lambda: all(map(is_gone, family)), what="the server's processes to end")
    assert not list(tmp_path.glob("batchwire-*"))


@pytest.mark.parametrize(
    ("target", "settings", "message"),
    [
        ([threading.Lock()], {}, "'train' cannot be copied to the server.*Pass a function"),
        ({}, {}, "nothing to serve"),
        ({"a/b": [1]}, {}, "cannot name a dataset"),
        ([1], {"workers": 0}, "workers: .*greater than or equal to 1"),
        ([1], {"worker": 2}, "worker is not one of"),
        (lambda: 1 / 0, {}, "(?s)Cannot serve 'train'.*ZeroDivisionError"),
    ],
)
def test_serve_locally_raises_what_kept_the_server_from_starting(target, settings, message):
    with pytest.raises(SettingsError, match=message), serve_locally(target, **settings):
        pass


def refusal(*arguments, cwd):
    done = run("serve", *arguments, cwd=cwd)
    assert done.returncode != 0
    assert "Traceback" not in done.stdout + done.stderr
    return " ".join(done.stderr.split())


def test_a_bad_target_gets_one_message(tmp_path):
    (tmp_path / "app.py").write_text("train = [1]")
    assert refusal("app.py:test", "--port", 0, cwd=tmp_path).count("app.py has no 'test'") == 1


def test_a_busy_port_gets_one_message(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        assert f"Port {port} on 127.0.0.1 is in use" in refusal("app.py:train", "--port", port, cwd=tmp_path)


def test_a_bad_setting_gets_one_message(tmp_path):
    assert "workers: Input should be greater" in refusal("app.py:train", "--workers", 0, cwd=tmp_path)
