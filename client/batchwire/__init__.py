"""A PyTorch DataLoader that runs on another machine. This package is the trainer's side."""

from typing import TYPE_CHECKING, Any

from batchwire import released  # noqa: F401
from batchwire.errors import (
    AuthError,
    BatchwireError,
    DataError,
    LimitError,
    NotFoundError,
    ProtocolError,
    SettingsError,
    StateError,
    UnavailableError,
)
from batchwire.offloading.decorator import offload
from batchwire.wire.codec.registration import register

if TYPE_CHECKING:
    from batchwire.loader import RemoteLoader

__all__ = [
    "AuthError",
    "BatchwireError",
    "DataError",
    "LimitError",
    "NotFoundError",
    "ProtocolError",
    "RemoteLoader",
    "SettingsError",
    "StateError",
    "UnavailableError",
    "offload",
    "register",
]


def __getattr__(name: str) -> Any:
    # On first use, so that the server's HTTP process can import the wire format without torch.
    if name != "RemoteLoader":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from batchwire.loader import RemoteLoader

    return RemoteLoader
