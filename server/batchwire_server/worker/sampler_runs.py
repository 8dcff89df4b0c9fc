"""The jobs that run a user's sampler: in one go, or, where it is slow, in a thread that is asked how far it is."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from batchwire_server.ipc.jobs import FollowSampler, RunSampler, SamplerProgress
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.pipeline.transformed import untransformed
from batchwire_server.worker.user_samplers import run_sampler

_followed = WeakKeyDictionary[Fetcher, tuple[Future[Any], SamplerProgress]]()


def draw_epoch(fetcher: Fetcher, job: RunSampler, max_draws: int, progress: SamplerProgress | None = None) -> Any:
    """The indices are narrow, since the HTTP process stands still while it unpickles them."""
    fetcher.begin(job.epoch)
    indices, bounds = run_sampler(fetcher, job.served_as, job.seed, job.epoch, max_draws, progress)
    return indices.astype(np.min_scalar_type(-len(fetcher.dataset) - 1)), bounds


def follow_sampler(fetcher: Fetcher, job: FollowSampler, max_draws: int) -> Any:
    """What `draw_epoch` gives, or the progress so far. It leaves the worker unfit for any other job."""
    if fetcher not in _followed:
        _followed[fetcher] = result, progress = Future[Any](), SamplerProgress()

        def run() -> None:
            try:
                result.set_result(draw_epoch(fetcher, job, max_draws, progress))
            except BaseException as error:
                result.set_exception(error)

        _count_loads(type(untransformed(fetcher.dataset)), progress)
        threading.Thread(target=run, name="batchwire-sampler", daemon=True).start()
    result, progress = _followed[fetcher]
    return result.result() if wait([result], job.seconds).done else progress


def _count_loads(kind: type[Any], progress: SamplerProgress) -> None:
    """A sampler may load every sample before it yields its first index."""
    load: Callable[..., Any] = kind.__getitem__

    @wraps(load)
    def counted(*arguments: Any) -> Any:
        progress.loads += 1
        return load(*arguments)

    with suppress(TypeError):  # A built-in type, which is never slow.
        kind.__getitem__ = counted
