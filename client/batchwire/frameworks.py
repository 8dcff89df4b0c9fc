"""The `DataLoader` attributes that training frameworks reach for.

A `RemoteLoader` is no `DataLoader` subclass, since Accelerate would shard one a second time.
"""


class DataLoaderFace:
    """The base class of `RemoteLoader`."""

    def _on_batch(self, step: int, steps: int) -> None:
        """Called just before each batch is handed over."""

    def _on_loop_end(self) -> None:
        """Called when a loop ends, however it ends."""
