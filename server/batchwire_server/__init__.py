"""The batchwire server, which serves PyTorch data loading over the network."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from batchwire_server.collate.padding import PadCollate, pad_collate
    from batchwire_server.local import serve_locally
    from batchwire_server.pipeline.definition import Pipeline
    from batchwire_server.sources.shards.custom import shards
    from batchwire_server.sources.simple import SimpleDataset
    from batchwire_server.transforms.mix import mix
    from batchwire_server.transforms.pack import packed

__all__ = ["PadCollate", "Pipeline", "SimpleDataset", "mix", "packed", "pad_collate", "serve_locally", "shards"]

# Imported on first use: the HTTP process has no use for torch, and workers set thread limits before it loads.
_HOMES = {
    "PadCollate": "collate.padding",
    "Pipeline": "pipeline.definition",
    "SimpleDataset": "sources.simple",
    "mix": "transforms.mix",
    "packed": "transforms.pack",
    "pad_collate": "collate.padding",
    "serve_locally": "local",
    "shards": "sources.shards.custom",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"batchwire_server.{name} needs the server extra, and {error.name} is not installed. "
            "In a clone, run: pip install '.[server]'"
        ) from error
