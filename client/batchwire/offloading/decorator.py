"""The decorator. It imports no torch until a call goes to a server."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, overload

from batchwire.errors import SettingsError
from batchwire.offloading.marks import MARK, WORKER_VARIABLE, announce
from batchwire.offloading.stages import data_module_base

URL_VARIABLE = "BATCHWIRE_URL"
REMOTE = "_batchwire_remote"  # The attribute of a data module whose hooks run on a server.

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
    """Moves a function that builds loaders, or a `LightningDataModule`, to the server that `BATCHWIRE_URL` names.

    There, `batchwire serve train.py:make_loaders` runs it with the trainer's arguments. On the trainer its body never
    runs, and it returns the same shape with a `RemoteLoader` for each loader. With no URL it runs as it is written.

    Args:
        name: The name that it is served under. Default: its own.
        options: For each `RemoteLoader`, such as `device` or `seed`. `strict=False` becomes the default of its
            `load_state_dict`, and `job` is its `name`.
    """
    if target is None:
        return functools.partial(offload, name=name, **options)
    if not callable(target) or (isinstance(target, type) and data_module_base(target) is None):
        raise SettingsError(
            f"offload decorates a function that builds loaders, or a LightningDataModule, not {target!r:.80}. "
            "A name goes in offload(name=...)."
        )
    offloaded = Offloaded(name or getattr(target, "__name__", ""), options)
    if isinstance(target, type):
        return _offload_class(target, offloaded)

    @functools.wraps(target)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        announce(wrapper)
        if not (urls := server_urls()):
            return target(*args, **kwargs)
        from batchwire.offloading.calls import call_remotely

        return call_remotely(urls, offloaded, target, args, kwargs)

    setattr(wrapper, MARK, offloaded)
    return wrapper


def _offload_class(kind: Any, offloaded: Offloaded) -> Any:
    """In place, and with `__init__` left alone: `save_hyperparameters` reads the frames that have called it."""
    create, assign = kind.__new__, kind.__setattr__

    @functools.wraps(kind.__init__, assigned=("__doc__", "__annotations__"))
    def new(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        announce(cls)
        module = create(cls) if create is object.__new__ else create(cls, *args, **kwargs)
        if (urls := server_urls()) and REMOTE not in vars(module):
            from batchwire.offloading.data_modules import RemoteModule

            RemoteModule(module, urls, vars(cls).get(MARK) or replace(offloaded, name=cls.__name__), args, kwargs)
        return module

    def setattr_(module: Any, name: str, value: Any) -> None:
        if REMOTE in vars(module):
            vars(module)[REMOTE].note_assignment(name)
        assign(module, name, value)

    def reduce(module: Any, protocol: int) -> tuple[Any, ...]:
        return object.__new__, (type(module),), module.__getstate__()  # A copy has no arguments for `new`.

    kind.__new__, kind.__setattr__ = staticmethod(new), setattr_
    if kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__:
        kind.__reduce_ex__ = reduce
    setattr(kind, MARK, offloaded)
    return kind


def server_urls() -> list[str]:
    """Empty where the code is to run in this process."""
    if os.environ.get(WORKER_VARIABLE):
        return []
    return [url.strip() for url in os.environ.get(URL_VARIABLE, "").split(",") if url.strip()]
