"""Settings and fixtures for every test."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support import scaling

pytest.register_assert_rewrite("tests.support.contract")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# Nothing here is large enough to gain from threads, which only fight the servers for the processors.
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    """No test sees the developer's token, ranks or cache."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name in ("RANK", "WORLD_SIZE") or (name.startswith("BATCHWIRE_") and "_TEST_" not in name):
                patch.delenv(name)
        cache = tmp_path_factory.mktemp("cache")
        # Downloaded tokenizers stay where they are.
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(cache))
        yield


@pytest.fixture(scope="session")
def plain():
    """The reference for the scaling tests: one local worker."""
    with scaling.server("--workers", 1) as running:
        yield running.url


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
