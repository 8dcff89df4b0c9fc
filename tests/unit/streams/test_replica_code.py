"""The wait for replicas that reload one edit at different speeds."""

import pytest

from batchwire import RemoteLoader, UnavailableError
from batchwire.streams import session, variants
from batchwire.wire.messages import Built
from batchwire.wire.settings import Sampling
from tests.support.faults import warnings_logged

FAST, DOWN, SLOW = (f"http://127.0.0.1:{port}" for port in (1, 2, 3))


@pytest.mark.parametrize(("retry_for", "unasked"), [(60, []), (0, ["old", "old", "new"])])
def test_new_code_is_taken_once_every_replica_that_answers_has_it(monkeypatch, caplog, retry_for, unasked):
    slow = ["old", "old", "new"]

    def build(connection, body):
        if connection.url == DOWN:
            raise UnavailableError("down")
        return Built("", slow.pop(0) if connection.url == SLOW else "new", None, {})

    for module in (session, variants):
        monkeypatch.setattr(module, "build", build)
    monkeypatch.setattr(variants, "_POLL_SECONDS", 0)
    remote = RemoteLoader([FAST, DOWN, SLOW], "train", retry_for=retry_for)._remote
    assert remote.code_for("", Sampling(), 1, begins=True) == "new"
    assert slow == unasked
    assert [SLOW in line for line in warnings_logged(caplog)] == [True] * bool(retry_for)
