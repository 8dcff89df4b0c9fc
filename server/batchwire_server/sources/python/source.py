"""The pipeline of a Python source. This imports user code."""

import copy
import importlib
import importlib.util
import os
import random
import sys
from dataclasses import replace
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from batchwire.errors import SettingsError
from batchwire.wire.params import Params
from batchwire_server.pipeline.definition import Pipeline, is_map_style
from batchwire_server.sources.options import split_python_target
from batchwire_server.sources.python.calling import call, offer_of
from batchwire_server.sources.python.offer import Offer
from batchwire_server.sources.python.options import PythonOptions
from batchwire_server.sources.python.pinning import pinned
from batchwire_server.sources.python.results import take_apart
from batchwire_server.transforms.pack import packed


def find(options: PythonOptions) -> Any:
    return _find(*split_python_target(options.source) or ())


def load(name: str, value: Any, options: PythonOptions, params: Params | None) -> tuple[dict[str, Pipeline], Offer]:
    """`params` are a trainer's, once they have been admitted. Without any, a function that needs some is not called."""
    offer = Offer(opened=tuple(options.params))
    if callable(value) and not _is_servable(value):
        offer = offer_of(value, options)
        if params is None and (missing := offer.missing(())):
            if closed := [one for one in offer.missing(offer.open) if one in missing]:
                raise SettingsError(
                    f"it needs the argument {', '.join(closed)}. Fix it with --arg {closed[0]}=VALUE, or let trainers "
                    f"set it with --param {closed[0]}."
                )
            return {}, offer
        seed_globals()
        value = call(value, offer.fixed | (params or {}))
    parts, shape = take_apart(name, value)
    pipelines = {key: _with_options(part, options) for key, part in parts.items()}
    is_named = all(pipeline.fingerprint for pipeline in pipelines.values())  # The name then stands for what is fixed.
    digest = offer.digest_of(({} if is_named else offer.fixed) | (params or {}))
    return pipelines, replace(offer, datasets=tuple(pipelines), shape=shape, digest=digest)


def _with_options(value: Any, options: PythonOptions) -> Pipeline:
    pipeline = copy.copy(value if isinstance(value, Pipeline) else Pipeline(value))
    if "on_error" in options.model_fields_set:
        pipeline.on_error = options.on_error
    pipeline.fingerprint = options.fingerprint or pipeline.fingerprint
    return pipeline if options.pack is None else packed(pipeline, options.pack)


def seed_globals() -> None:
    """So that data drawn at import is the same in every worker, and after every restart."""
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)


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
    assert spec is not None
    loader = pinned(spec).loader
    assert loader is not None
    # As `python app.py` would have them, so that its own imports and its argument parser work.
    sys.path.insert(0, str(path.parent))
    sys.argv = [str(path)]
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module
