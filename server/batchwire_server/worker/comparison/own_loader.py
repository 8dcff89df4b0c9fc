"""The user's own loader, made to give one chosen batch through its own `__iter__` and torch's own fetcher."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

from batchwire.errors import DataError
from batchwire_server.ipc.jobs import MakeBatches
from batchwire_server.pipeline.epochs import muted
from batchwire_server.pipeline.fetcher import USER_FAILURES, Fetcher
from batchwire_server.pipeline.transformed import Transformed, untransformed
from batchwire_server.pipeline.wrapped_loaders import Prefetched

_IN_THIS_PROCESS = {"num_workers": 0, "persistent_workers": False, "pin_memory": False, "timeout": 0}


def inner_loader(loader: Any) -> DataLoader[Any]:
    """The loader itself, or the one within a wrapper, such as timm's `PrefetchLoader` or one of Accelerate's."""
    if isinstance(loader, DataLoader) and "batch_sampler" in vars(loader):
        return loader
    return inner_loader(next(held for held in vars(loader).values() if isinstance(held, DataLoader)))


def own_iteration(loader: Any) -> str | None:
    """The name of the method by which a loader may give other batches than torch's would."""
    if loader is None:
        return None
    for name in ("__iter__", "_get_iterator"):
        if getattr(type(loader), name, None) is not getattr(DataLoader, name):
            return f"{type(loader).__name__}.{name}"
    return None


def stock_loader(fetcher: Fetcher) -> DataLoader[Any]:
    batch_size = None if fetcher.unbatched else 1
    return DataLoader(fetcher.dataset, batch_size=batch_size, collate_fn=fetcher.pipeline.collate_fn)


def own_batches(fetcher: Fetcher, loader: Any, job: MakeBatches) -> list[Any]:
    """What the loader gives for the indices and the seeds of the job's batch: one batch, unless it drops or adds any.

    Tensors are stacked as they are with `num_workers=0`, which is all that `stack_in_plain_memory` changes.
    """
    (draws,), inner = job.batches, inner_loader(loader)
    seed = partial(fetcher.seed, job.seed, job.epoch, draws.position)
    key = draws.indices[0] if fetcher.unbatched and not fetcher.list_keys else list(draws.indices)
    name = "sampler" if inner.batch_sampler is None else "batch_sampler"
    chosen = _Chosen(getattr(inner, name), key, seed)
    changes = {**_IN_THIS_PROCESS, name: chosen}
    # Pipeline(loader, collate_fn=other) asks for the other. What a prefetcher adds to it, the real one does itself.
    collate_fn = fetcher.pipeline.collate_fn
    changes["collate_fn"] = collate_fn.collate_fn if isinstance(collate_fn, Prefetched) else collate_fn
    if type(fetcher.dataset) is Transformed:
        changes["dataset"] = fetcher.dataset
    fetcher.begin(job.epoch)
    batches: list[Any] = []
    # A loader that counts its own loops would tell its parts another epoch than the one that is compared.
    with _changed(loader, {}), _changed(inner, changes), muted((untransformed(fetcher.dataset), inner.collate_fn)):
        try:
            batches.extend(islice(loader, 2))
        except USER_FAILURES as error:
            # A generator that counts on a whole epoch runs out with this error.
            if not (batches and isinstance(error.__cause__, StopIteration)):
                raise fetcher.failure("The real loader", error) from None
    if not chosen.passes:
        raise DataError(
            f"{own_iteration(loader)} does not draw from the loader's {name}, so it cannot be given the same indices. "
            "The server draws from that alone. Serve a plain DataLoader that gives the batches you want."
        )
    return batches[:1] if chosen.passes > 1 else batches  # One that never ends has begun its next epoch.


class _Chosen:
    """A sampler of one key, which otherwise answers as the sampler that it replaces."""

    def __init__(self, original: Any, key: Any, seed: Callable[[], None]) -> None:
        self._original, self._key, self._seed = original, key, seed
        self.passes = 0

    def __iter__(self) -> Iterator[Any]:
        self.passes += 1
        self._seed()  # No sooner: torch's iterator draws a seed of its own from the global generator as it starts.
        yield self._key

    def __len__(self) -> int:
        return 1

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


@contextmanager
def _changed(loader: Any, changes: dict[str, Any]) -> Iterator[None]:
    """Past `DataLoader.__setattr__`, which forbids it. What the loader itself sets meanwhile is undone too."""
    state = vars(loader)
    before = dict(state)
    state.update(changes)
    try:
        yield
    finally:
        state.clear()
        state.update(before)
