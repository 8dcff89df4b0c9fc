"""The decorator. It imports no torch, and the server reads its mark."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar, overload

from batchwire.errors import SettingsError

URL_VARIABLE = "BATCHWIRE_URL"
WORKER_VARIABLE = "_BATCHWIRE_WORKER"  # Set in every process in which a server runs user code.
MARK = "_batchwire_offload"

Target = TypeVar("Target", bound=Callable[..., Any])


@dataclass(frozen=True)
class Offloaded:
    """What the decorator was told."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)


@overload
def offload(target: Target, /) -> Target: ...
@overload
def offload(*, name: str | None = None, **options: Any) -> Callable[[Target], Target]: ...
def offload(target: Any = None, /, *, name: str | None = None, **options: Any) -> Any:
    """Moves a function that builds loaders to the server that `BATCHWIRE_URL` names.

    There, `batchwire serve train.py:make_loaders` runs it with the trainer's arguments. On the trainer its body never
    runs, and it returns the same shape with a `RemoteLoader` for each loader. With no URL it runs as it is written.

    Args:
        name: The name that it is served under. Default: its own.
        options: For each `RemoteLoader`, such as `device` or `seed`.
    """
    if target is None:
        return functools.partial(offload, name=name, **options)
    if not callable(target):
        raise SettingsError(f"offload decorates a function, not {target!r:.80}. A name goes in offload(name=...).")
    offloaded = Offloaded(name or getattr(target, "__name__", ""), options)

    @functools.wraps(target)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not (urls := server_urls()):
            return target(*args, **kwargs)
        from batchwire.offloading.calls import call_remotely

        return call_remotely(urls, offloaded, target, args, kwargs)

    setattr(wrapper, MARK, offloaded)
    return wrapper


def server_urls() -> list[str]:
    """Empty where the code is to run in this process."""
    if os.environ.get(WORKER_VARIABLE):
        return []
    return [url.strip() for url in os.environ.get(URL_VARIABLE, "").split(",") if url.strip()]
