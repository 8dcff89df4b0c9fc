"""DeepSpeed's Ulysses sequence parallelism.

Each rank takes a batch of its own. An adapter round the loader gathers those of a group of ranks, and hands out each
in turn, cut along the sequence. It has no epochs and cannot skip, so they are added here.
"""

from typing import Any, Self

from batchwire.errors import SettingsError
from batchwire.integrations.trainer.arguments import check_batch_size
from batchwire.integrations.trainer.views import remote_loader
from batchwire.loader import RemoteLoader


class Ulysses:
    """A `UlyssesSPDataLoaderAdapter` round a remote loader."""

    def __init__(self, adapter: Any) -> None:
        self._adapter, self.loader, self.size = adapter, adapter.dl, int(adapter.sp_world_size)
        adapter.set_epoch = self._set_epoch  # The Trainer calls it where there is one.

    @classmethod
    def around(cls, adapter: Any) -> Self | None:
        return cls(adapter) if is_adapter(adapter) else None

    def _set_epoch(self, epoch: int) -> None:
        self._adapter.iter.close()
        self.loader.set_epoch(epoch)
        self._adapter.iter = iter(self.loader)
        self._adapter.micro_batches.clear()


def is_adapter(given: Any) -> bool:
    return hasattr(given, "sp_world_size") and remote_loader(getattr(given, "dl", None)) is not None


def is_in_use(accelerator: Any) -> bool:
    config = getattr(accelerator, "parallelism_config", None)
    return getattr(config, "sp_size", 1) > 1 and getattr(config, "sp_backend", None) == "deepspeed"


def check_loader(loader: RemoteLoader, args: Any, accelerator: Any) -> None:
    """What only the Trainer needs: it counts by `len()`, and builds the attention for its own batch size."""
    ranks = accelerator.num_processes // accelerator.parallelism_config.tp_size
    if (world_size := loader._ranked().world_size) != ranks:
        raise SettingsError(
            f"Under Ulysses each of the {ranks} ranks takes a batch of its own, and {loader!r} has "
            f"world_size={world_size}, so batches would be trained on more than once. Leave rank and world_size out."
        )
    if loader._length() is None:
        raise SettingsError(f"Under Ulysses the Trainer needs a len(). Give {loader!r} steps_per_epoch=.")
    check_batch_size(loader, args, "train", even_the_default=True)
