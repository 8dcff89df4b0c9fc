"""Objects that wrap a `DataLoader`: timm's `PrefetchLoader` and `WebLoader` are served, and others are refused."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from batchwire.errors import SettingsError
from batchwire_server.pipeline.reach import attributes, is_a


@dataclass(frozen=True)
class Prefetched:
    """A collate function, followed by the normalisation and the random erasing of a `PrefetchLoader`."""

    collate_fn: Callable[[Any], Any]
    prefetcher: Any

    def __call__(self, samples: Any) -> Any:
        prefetcher = copy.copy(self.prefetcher)
        prefetcher.loader = [self.collate_fn(samples)]
        (batch,) = prefetcher
        return batch


def _unchanged(batch: Any) -> Any:
    return batch


def unwrap(loader: Any, collate_fn: Callable[[Any], Any] | None) -> tuple[Any, Callable[[Any], Any] | None]:
    """The `DataLoader` within, and the collate function that gives the wrapper's batches. Anything else as it is."""
    kind = type(loader)
    if (kind.__module__, kind.__name__) == ("timm.data.loader", "PrefetchLoader"):
        if loader.device.type != "cpu":
            raise SettingsError(
                f'This PrefetchLoader works on {loader.device}. Create it with device=torch.device("cpu"), or serve '
                "its .loader and wrap the RemoteLoader in a PrefetchLoader on the trainer."
            )
        return loader.loader, Prefetched(collate_fn or loader.loader.collate_fn, loader)
    if any((base.__module__, base.__name__) == ("webdataset.compat", "WebLoader") for base in kind.__mro__):
        if len(loader.pipeline) == 1 and loader.repetitions == 1:
            return loader.pipeline[0], collate_fn
        # Its further stages see the batches of all its workers, so it runs whole, in one lane.
        return DataLoader(loader, batch_size=None, collate_fn=_unchanged), collate_fn
    if hasattr(kind, "__iter__") and not hasattr(kind, "__getitem__") and not isinstance(loader, DataLoader):
        for _, name, value in attributes(loader):
            if is_a(value, DataLoader):
                raise SettingsError(
                    f"{kind.__name__} wraps a DataLoader, and a server cannot run its __iter__. Serve its .{name}, "
                    f"and wrap the RemoteLoader in {kind.__name__} on the trainer."
                )
    return loader, collate_fn
