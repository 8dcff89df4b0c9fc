"""Loading targets into pipelines. This imports user code, so it never runs in the HTTP process."""

import copy
import importlib
import importlib.util
import os
import pickle
import random
import sys
import traceback
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from batchwire.errors import BatchwireError, SettingsError
from batchwire_server.config.datasets import DatasetConfig
from batchwire_server.config.targets import MixConfig, Pickled, Target, split_python_target
from batchwire_server.pipeline.definition import Pipeline, is_map_style
from batchwire_server.transforms.mix import mix
from batchwire_server.transforms.pack import packed

_PACKAGE = str(Path(__file__).parent.parent)


def load_targets(targets: Mapping[str, Target], cache_dir: Path) -> dict[str, Pipeline]:
    loaded: dict[str, Pipeline] = {}
    for name, target in sorted(targets.items(), key=lambda item: isinstance(item[1], MixConfig)):
        try:
            loaded[name] = _load(target, loaded, cache_dir)
        except BatchwireError as error:
            raise SettingsError(f"Cannot serve {name!r}: {error}") from None
        except (Exception, SystemExit) as error:
            raise SettingsError(f"Cannot serve {name!r}: loading it raised\n{user_traceback(error)}") from None
    return {name: loaded[name] for name in targets}


def user_traceback(error: BaseException) -> str:
    """The traceback from the first frame that is not the server's own."""
    frame = error.__traceback__
    while frame and frame.tb_next and frame.tb_frame.f_code.co_filename.startswith((_PACKAGE, "<frozen")):
        frame = frame.tb_next
    return "".join(traceback.format_exception(type(error), error, frame)).rstrip()


def _load(target: Target, loaded: dict[str, Pipeline], cache_dir: Path) -> Pipeline:
    _seed_globals()
    if isinstance(target, MixConfig):
        if unknown := [part for part in target.mix if part not in loaded]:
            raise SettingsError(f"it mixes {unknown[0]!r}, which is not one of {', '.join(loaded) or 'the datasets'}.")
        return mix({part: loaded[part] for part in target.mix}, target.mix, epoch_size=target.epoch_size)
    if isinstance(target, Pickled):
        sys.path[:0] = [entry for entry in target.sys_path if entry not in sys.path]
        return _as_pipeline(pickle.loads(Path(target.path).read_bytes()))
    if python := split_python_target(target.source):
        return _with_options(_as_pipeline(_find(*python)), target)
    # PyArrow and tokenizers cost time and memory, so only those who serve files pay for them.
    from batchwire_server.sources.tables.source import file_pipeline

    return file_pipeline(target, cache_dir)


def _seed_globals() -> None:
    """So that data drawn at import is the same in every worker, and after every restart."""
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)


def _as_pipeline(value: Any) -> Pipeline:
    if callable(value) and not _is_servable(value):
        _seed_globals()
        value = value()
    return value if isinstance(value, Pipeline) else Pipeline(value)


def _with_options(pipeline: Pipeline, config: DatasetConfig) -> Pipeline:
    pipeline = copy.copy(pipeline)
    if "on_error" in config.model_fields_set:
        pipeline.on_error = config.on_error
    pipeline.fingerprint = config.fingerprint or pipeline.fingerprint
    return pipeline if config.pack is None else packed(pipeline, config.pack)


def _is_servable(value: object) -> bool:
    return isinstance(value, Pipeline | DataLoader | IterableDataset) or is_map_style(value)


def _find(where: str, attribute: str) -> Any:
    module = _import_file(Path(where)) if where.endswith(".py") else _import_module(where)
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        names = [
            name
            for name, value in vars(module).items()
            if _is_servable(value) and not isinstance(value, str | bytes) and not name.startswith("_")
        ]
        problem = f"{where} has no {attribute!r}" if attribute else f"say what to serve, as {where}:NAME"
        raise SettingsError(f"{problem}. Its loaders and datasets: {', '.join(names) or 'none'}.") from None


def _import_module(name: str) -> ModuleType:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    sys.argv = [name]  # Its argument parser must not meet this process's arguments.
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{name}.".startswith(f"{error.name}."):
            raise
        raise SettingsError(f"there is no module {name!r} in {os.getcwd()} or among the installed packages.") from None


def _import_file(path: Path) -> ModuleType:
    path = path.absolute()
    if not path.is_file():
        raise SettingsError(f"there is no file {path}.")
    name = path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    # As `python app.py` would have them, so that its own imports and its argument parser work.
    sys.path.insert(0, str(path.parent))
    sys.argv = [str(path)]
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
