"""Plain and JSON logs."""

import json
import logging
import subprocess
import sys
from datetime import datetime

import pytest

from batchwire import DataError, RemoteLoader
from tests.support import Server, python_path
from tests.support.commands import run

APP = """
import logging, warnings
from batchwire_server import Pipeline, SimpleDataset, packed
from tests.support.apps.inspected import failing, skipping

warnings.warn("a warning at import")
logging.getLogger("mine").warning("a line of my own")
rows = packed(Pipeline(SimpleDataset([[1, 2], [3]])), 4)
"""


def test_json_logs_are_one_object_a_line_from_every_process(tmp_path):
    (app := tmp_path / "logged.py").write_text(APP)
    targets = [f"{app}:{name}" for name in ("rows", "failing", "skipping")]
    with Server(*targets, "--workers", 1, env={"BATCHWIRE_LOG_FORMAT": "json", **python_path(".")}) as server:
        with RemoteLoader(server.url, "skipping") as loader:
            loader.peek()
        with RemoteLoader(server.url, "failing") as loader, pytest.raises(DataError):
            loader.peek()
        server.stop()
        entries = [json.loads(line) for line in server.output.splitlines()]
    assert all(datetime.fromisoformat(entry["time"]).tzinfo for entry in entries)
    for level, words in [
        ("warning", "a warning at import"),
        ("warning", "a line of my own"),
        ("info", "Packed 2 documents"),
        ("info", f"Serving rows, failing, skipping at {server.url}"),
        ("warning", "skipped sample 3"),
        ("error", "Traceback"),
    ]:
        assert [entry["level"] for entry in entries if words in entry["message"]] == [level]


def test_a_failure_to_start_is_json_too():
    done = run("serve", "app.py:train", "--log-format", "json", "--tls-cert", "missing.pem")
    entry = json.loads(done.stderr)
    assert (done.returncode, entry["level"], "missing.pem" in entry["message"]) == (1, "error", True)


def test_plain_logs_keep_to_their_level_and_indent_further_lines():
    script = f"""
import logging
from batchwire_server.config.logs import configure_logs
from batchwire_server.config.server import ServerSettings
configure_logs(ServerSettings(log_level="error"))
for name in "batchwire", "uvicorn.error":
    logging.getLogger(name).log({logging.WARNING}, "left out")
logging.getLogger("batchwire").error("é\\x1b\\n12:00:00 INFO    quoted")
"""
    logged = subprocess.run([sys.executable, "-c", script], capture_output=True, encoding="utf-8").stderr
    assert logged[8:] == " ERROR   é\\x1b\n    12:00:00 INFO    quoted\n"
