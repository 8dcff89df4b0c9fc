"""Aliases for the modules that pickles of the first release name. Nothing is imported until a pickle asks for it."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

_MOVED = {  # For each old module: where its contents are now, and the new name of each.
    "connection": ("transport.connection", {"Connection": "Connection"}),
    "frameworks": ("integrations.dataloader", {name: name for name in ("DatasetView", "SamplerView", "Tickets")}),
    "loop": ("delivery.batches", {"BatchInfo": "BatchInfo"}),
    "remote": ("streams.session", {"Remote": "Session"}),
    "wire.containers": ("wire.codec.records", {"make_record": "make_record", "TensorDict": "TensorDict"}),
}


class _Alias(ModuleType):
    """A module that has moved."""

    def __getattr__(self, name: str) -> Any:
        home, names = _MOVED[self.__name__.removeprefix("batchwire.")]
        if name not in names:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"batchwire.{home}"), names[name])


sys.modules.update({f"batchwire.{old}": _Alias(f"batchwire.{old}") for old in _MOVED})
