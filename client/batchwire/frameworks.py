"""The `DataLoader` attributes that training frameworks reach for.

A `RemoteLoader` is no `DataLoader` subclass, since Accelerate would shard one a second time.
"""


class DataLoaderFace:
    """The base class of `RemoteLoader`."""
