"""The fingerprint of a dataset whose first samples are slow, or never load."""

import pytest

from batchwire import RemoteLoader
from tests.support import ROOT, Server, get_json, python_path

APP = """
import time

from tests.support.apps.inspected import Made


def numbers(seconds):
    return Made(8, lambda index: time.sleep(seconds(index)) or index)


quick, slow, stuck = numbers(lambda _: 0), numbers(lambda _: 0.05), numbers(lambda index: 3600 * (index == 7))
"""


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("slow")).joinpath("app.py").write_text(APP)
    targets = "app.py:stuck", "app.py:quick", "app.py:slow"
    with Server(*targets, "--workers", 1, "--batch-timeout", 1, cwd=folder, env=python_path(ROOT)) as server:
        yield server.url


def test_samples_that_outlast_the_time_out_only_together_give_the_usual_fingerprint(url):
    quick, slow = (get_json(url, f"/v1/datasets/{name}")["fingerprint"] for name in ("quick", "slow"))
    assert slow == quick


def test_a_fingerprint_that_covers_no_sample_is_a_warning(url):
    with RemoteLoader(url, "stuck") as loader, pytest.warns(UserWarning, match="fingerprint covers no sample"):
        assert next(iter(loader)).tolist() == [0]
