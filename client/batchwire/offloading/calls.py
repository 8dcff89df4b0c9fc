"""The call of an offloaded function on the trainer."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

from batchwire.errors import SettingsError
from batchwire.loader import RemoteLoader
from batchwire.offloading.decorator import Offloaded
from batchwire.offloading.shapes import rebuild
from batchwire.progress import Parameters
from batchwire.wire.params import Variant, pack_params, to_text


def call_remotely(
    urls: list[str], offloaded: Offloaded, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    params = pack_params(_bind(function, args, kwargs))
    asking = RemoteLoader(urls, offloaded.name, **offloaded.options)._remote
    built = asking.build(Variant(to_text(params)), skip_fixed=True)
    if differing := [name for name, differs in built.fixed.items() if differs]:
        warnings.warn(f"The server fixes {', '.join(differing)} with --arg, at another value.", stacklevel=3)
    params = {name: value for name, value in params.items() if name not in built.fixed}

    def make(name: str) -> RemoteLoader:
        loader = RemoteLoader(urls, name, **offloaded.options)
        loader._params, loader._remote = Parameters(params), loader._remote.successor(Variant(to_text(params)))
        loader._is_offloaded = True
        return loader

    return rebuild(built.shape, make)


def _bind(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    signature, named = inspect.signature(function), {}
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        kind = signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            raise SettingsError(f"Arguments go to the server by name, and those in *{name} have none.")
        named |= value if kind is inspect.Parameter.VAR_KEYWORD else {name: value}
    return named
