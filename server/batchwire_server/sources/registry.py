"""The registry of source kinds.

A kind is a folder here. Its `options` module holds a model, which any process may import. Its `source` module has
`claims(config)` and `load(options, cache_dir)`, and is imported only where workers run, since only they may see the
data. So the HTTP process checks a dataset against the options of all kinds together.

Python code is the exception: it takes parameters and may give several pipelines, so `worker/targets` calls it itself.
"""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import create_model
from pydantic.fields import FieldInfo

from batchwire.errors import SettingsError
from batchwire_server.sources.feature_orders import FeatureColumns, FeatureOrders
from batchwire_server.sources.images.options import ImageSourceOptions
from batchwire_server.sources.options import SourceOptions
from batchwire_server.sources.python.options import PythonOptions
from batchwire_server.sources.shards.options import ShardOptions
from batchwire_server.sources.storage.urls import shown
from batchwire_server.sources.tables.options import TableOptions
from batchwire_server.sources.tokens.options import TokenOptions

if TYPE_CHECKING:
    from batchwire_server.pipeline.definition import Pipeline

# By folder: what messages call the kind, and its options. The first that claims a source gets it.
KINDS: dict[str, tuple[str, type[SourceOptions]]] = {
    "tokens": ("flat token files", TokenOptions),
    "shards": ("streamed shards", ShardOptions),
    "images": ("images", ImageSourceOptions),
    "tables": ("a table", TableOptions),
}

# The first to define an option gives its flag the choices and the help. Those of shards include those of tables.
_OTHERS = [model for _, model in KINDS.values() if not issubclass(ShardOptions, model)]
_MODELS: tuple[type[SourceOptions], ...] = (PythonOptions, ShardOptions, *_OTHERS)
DatasetConfig = create_model("DatasetConfig", __base__=_MODELS, __module__=__name__)


class Opened(NamedTuple):
    """A source's samples, and the last step, such as packing, which any part of them can take."""

    samples: "Pipeline"
    finish: Callable[["Pipeline"], "Pipeline"] = lambda samples: samples
    features: FeatureColumns | None = None


class OtherKind(SettingsError):
    """The finding that a source, by its content, is for the kind in `folder`."""

    folder: str


def load_source(config: SourceOptions, cache_dir: Path) -> "Pipeline":
    """All of a source's samples, whatever its `holdout`."""
    opened = open_source(config, cache_dir, FeatureOrders())
    return opened.finish(opened.samples)


def open_source(config: SourceOptions, cache_dir: Path, orders: FeatureOrders) -> Opened:
    """A table's features are known only once it is open, so one that needs another order is opened twice."""
    opened = _open(config, cache_dir)
    if opened.features and (features := orders.other_order(opened.features)):
        return _open(config.model_copy(update={"features": features}), cache_dir)
    return opened


def _open(config: SourceOptions, cache_dir: Path) -> Opened:
    try:
        return _open_as(next(folder for folder in KINDS if _module(folder).claims(config)), config, cache_dir)
    except OtherKind as found:
        if getattr(config, "stream", None):
            raise
        folder = found.folder
    return _open_as(folder, config, cache_dir)


def _module(folder: str) -> Any:
    return import_module(f"{__package__}.{folder}.source")


def _open_as(folder: str, config: SourceOptions, cache_dir: Path) -> Opened:
    kind, model = KINDS[folder]
    others = config.model_dump(exclude_defaults=True, exclude=(own := set(model.model_fields)))
    if others := {name: value for name, value in others.items() if (name, value) != ("stream", False)}:
        advice = " Files that are served with --stream take --shuffle-mb." if "shuffle_mb" in others else ""
        if "cache_samples" in others:
            advice = " Only image files can be cached: those of a folder, or that a table names."
        raise SettingsError(
            f"{shown(config.source)} is read as {kind}, which has no use for {as_flags(others)}.{advice}"
        )
    loaded = _module(folder).load(model(**config.model_dump(exclude_unset=True, include=own)), cache_dir)
    return loaded if isinstance(loaded, Opened) else Opened(loaded)


def as_flags(options: Any) -> str:
    return ", ".join(flag_of(option, DatasetConfig.model_fields[option]) for option in sorted(options))


def flag_of(name: str, field: FieldInfo) -> str:
    extra = field.json_schema_extra
    return str(extra["flag"]) if isinstance(extra, dict) else f"--{name.replace('_', '-')}"
