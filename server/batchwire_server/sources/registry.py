"""The registry of source kinds.

A kind is a folder here. Its `options` module holds a model, which any process may import. Its `source` module has
`recognizes(source)` and `load(options, cache_dir)`, and is imported only where workers run, since only they may see
the data. So the HTTP process checks a dataset against the options of all kinds together.

Python code is the exception: it takes parameters and may give several pipelines, so `worker/targets` calls it itself.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import create_model
from pydantic.fields import FieldInfo

from batchwire.errors import SettingsError
from batchwire_server.sources.images.options import FolderOptions
from batchwire_server.sources.options import SourceOptions
from batchwire_server.sources.python.options import PythonOptions
from batchwire_server.sources.shards.options import ShardOptions
from batchwire_server.sources.storage.urls import shown
from batchwire_server.sources.tables.options import TableOptions

if TYPE_CHECKING:
    from batchwire_server.pipeline.definition import Pipeline

# By folder: what messages call the kind, and its options. The first that recognizes a source gets it.
KINDS: dict[str, tuple[str, type[SourceOptions]]] = {
    "shards": ("streamed shards", ShardOptions),
    "images": ("an image folder", FolderOptions),
    "tables": ("a table", TableOptions),
}

_MODELS: tuple[type[SourceOptions], ...] = (PythonOptions, *(model for _, model in KINDS.values()))
DatasetConfig = create_model("DatasetConfig", __base__=_MODELS, __module__=__name__)


def load_source(config: SourceOptions, cache_dir: Path) -> "Pipeline":
    modules = ((import_module(f"{__package__}.{folder}.source"), *kind) for folder, kind in KINDS.items())
    asked = ShardOptions if getattr(config, "stream", None) else None
    module, kind, model = next(found for found in modules if found[2] is asked or found[0].recognizes(config.source))
    others = config.model_dump(exclude_defaults=True, exclude=(own := set(model.model_fields)))
    if others := {name: value for name, value in others.items() if (name, value) != ("stream", False)}:
        advice = " Files that are served with --stream take those." if model is TableOptions else ""
        if "cache_samples" in others:
            advice = " Only an image folder's samples can be cached."
        raise SettingsError(
            f"{shown(config.source)} is read as {kind}, which has no use for {as_flags(others)}.{advice}"
        )
    pipeline: Pipeline = module.load(model(**config.model_dump(exclude_unset=True, include=own)), cache_dir)
    return pipeline


def as_flags(options: Any) -> str:
    return ", ".join(flag_of(option, DatasetConfig.model_fields[option]) for option in sorted(options))


def flag_of(name: str, field: FieldInfo) -> str:
    extra = field.json_schema_extra
    return str(extra["flag"]) if isinstance(extra, dict) else f"--{name.replace('_', '-')}"
