"""Settings and fixtures for every test.

xdist's controller runs no test but reads this before it starts a worker, so torch is imported only where it is used.
"""

import gc
import os

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support.contract")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# The files in each of these share servers, which every worker that got one of the files would start again.
TOGETHER = ("tests/compatibility/", "tests/integration/loading/", "tests/integration/scaling/")
# The longest, which would keep one worker busy after the others have ended.
FIRST = ("tests/compatibility/", "tests/ecosystem/test_ray.py", "tests/ecosystem/test_libraries.py")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadFileScheduling

    class ByFileOrFolder(LoadFileScheduling):
        def _split_scope(self, nodeid):
            return next(filter(nodeid.startswith, TOGETHER), None) or super()._split_scope(nodeid)

    return ByFileOrFolder(config, log) if config.getvalue("dist") == "loadfile" else None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.startswith(FIRST))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the test modules import lives to the end, so looking through it for garbage is wasted, now and later."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _one_thread():
    import torch

    torch.set_num_threads(1)  # Nothing here is large enough to gain from threads, which fight the servers for cores.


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


@pytest.fixture(scope="session", autouse=True)
def _warm_starts(_own_environment):
    from tests.support.warm import warm_starts

    with warm_starts():
        yield


@pytest.fixture(autouse=True)
def _not_left_as_a_worker():
    """A fetcher makes `get_worker_info()` answer, which changes how a later test's `DataLoader` collates."""
    from torch.utils.data._utils import worker

    yield
    worker._worker_info = None


@pytest.fixture(autouse=True)
def _not_left_seeded():
    """After `torch.manual_seed`, a later test's shuffled loader would warn that it has no seed of its own."""
    import torch

    yield
    torch.default_generator.seed()


@pytest.fixture(scope="session")
def plain():
    """The reference for the scaling tests: one local worker."""
    from tests.support import scaling

    with scaling.server("--workers", 1) as running:
        yield running.url


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
