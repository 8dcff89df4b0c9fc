"""What the Trainer loops over in place of a loader."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

from batchwire.integrations.dataloader import DataLoaderAttributes
from batchwire.loader import RemoteLoader


class View(DataLoaderAttributes):
    """A loader whose batches the trainer finishes, or a training loader with no `len()`.

    The Trainer takes all of a run's steps so far to lie in one epoch of the latter, and would skip that many batches of
    it. So a restored state stands in for the Trainer's own idea of its place.
    """

    def __init__(self, loader: RemoteLoader, finish: Callable[[Any], Any] | None) -> None:
        self.loader, self._finish = loader, finish
        self.epochs_ahead: int | None = None  # Of the Trainer's count, once a stream's state has been restored.

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "loader"), name)

    def __iter__(self) -> Generator[Any]:
        return self._finished(iter(self.loader))

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return bool(self.loader)

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch + (self.epochs_ahead or 0))

    def _loop_from(self, step: int | None) -> Generator[Any]:
        return self._finished(self.loader._loop_from(step if self.epochs_ahead is None else None))

    def _finished(self, batches: Generator[Any]) -> Generator[Any]:
        with closing(batches):
            yield from batches if self._finish is None else map(self._finish, batches)


def remote_loader(given: Any) -> RemoteLoader | None:
    loader = given.loader if isinstance(given, View) else given
    return loader if isinstance(loader, RemoteLoader) else None
