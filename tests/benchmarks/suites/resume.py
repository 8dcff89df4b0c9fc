"""The first batch after resuming deep in a huge shuffled epoch, against the first of a small one."""

import statistics
import time

from batchwire import RemoteLoader
from tests.benchmarks.processes import family, memory_mb, settle
from tests.benchmarks.results import Result, number, require, spread
from tests.benchmarks.servers import serving, target

_BATCH = 32
_STEP = int(0.9 * 10**9) // _BATCH


def _loader(server, name):
    return RemoteLoader(server.url, name, batch_size=_BATCH, shuffle=True, retry_for=0)


def _first_batch(server, name, epoch, state=None):
    """Each try has an epoch of its own, which the server has never planned. Loading the state is timed too."""
    with _loader(server, name) as loader:
        began = time.perf_counter()
        if state is None:
            loader.set_epoch(epoch)
        else:
            loader.load_state_dict({**state, "epoch": epoch})
        batch = next(loop := iter(loader))
        seconds = time.perf_counter() - began
        loop.close()
    with _loader(server, name) as unbroken:
        unbroken.set_epoch(epoch)
        require(batch.equal(unbroken.peek(_STEP if state else 0)), f"The first batch of {name} is not the right one.")
    settle(family(server.process.pid))
    return seconds


def resume(options):
    small, huge = [], []
    with serving(target("thousands"), target("billion")) as servers:
        with _loader(servers[1], "billion") as loader:
            for _ in loader:
                break
            state = {**loader.state_dict(), "step": _STEP, "consumed": _STEP * _BATCH}
        for epoch in range(1, 3 * options.rounds + 2):
            small.append(_first_batch(servers[0], "thousands", epoch))
            huge.append(_first_batch(servers[1], "billion", epoch, state))
        sizes = [memory_mb(family(server.process.pid)) for server in servers]
    small, huge = small[1:], huge[1:]  # The first pays for imports and new workers' first pages.
    result = Result(
        "The first batch of a shuffled dataset",
        ["samples", "place", "first batch, ms", "server memory, MB"],
        [
            ["10,000", "step 0", spread(small, 1000), number(sizes[0])],
            ["1,000,000,000", "resumed at 90%", spread(huge, 1000), number(sizes[1])],
        ],
        {"small_seconds": small, "huge_seconds": huge, "server_mb": sizes},
    )
    result.target("time to the first batch", statistics.median(huge) / statistics.median(small), "at most", 2)
    result.target("server memory", sizes[1] / sizes[0], "at most", 1.1)
    return result
