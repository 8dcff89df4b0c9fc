"""The pipeline of a Python source. This imports user code."""

import copy
import logging
from dataclasses import replace
from functools import reduce
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from batchwire.errors import BatchwireError, SettingsError
from batchwire.wire.params import Params
from batchwire_server.pipeline.definition import Pipeline, is_map_style
from batchwire_server.pipeline.fetcher import USER_FAILURES, user_traceback
from batchwire_server.sources.options import split_python_target
from batchwire_server.sources.python.building import Build, of_call, of_object
from batchwire_server.sources.python.calling import offer_of
from batchwire_server.sources.python.importing import import_target
from batchwire_server.sources.python.offer import Offer
from batchwire_server.sources.python.options import PythonOptions
from batchwire_server.transforms.pack import packed

logger = logging.getLogger("batchwire")


def find(options: PythonOptions) -> Any:
    return _find(*split_python_target(options.source) or ())


def load(name: str, value: Any, options: PythonOptions, params: Params | None) -> tuple[dict[str, Pipeline], Offer]:
    """`params` are a trainer's, once they have been admitted. Without any, a function that needs some is not called."""
    if not callable(value) or _is_servable(value):
        return _served(of_object(name, value), Offer(opened=tuple(options.params)), options, {})
    offer = offer_of(value, options)
    if params is None and (missing := offer.missing(())):
        if closed := [one for one in offer.missing(offer.open) if one in missing]:
            raise SettingsError(
                f"it needs the argument {', '.join(closed)}. Fix it with --arg {closed[0]}=VALUE, or let trainers "
                f"set it with --param {closed[0]}."
            )
        return {}, offer
    try:
        return _served(of_call(name, value, offer, offer.fixed | (params or {})), offer, options, params or {})
    except USER_FAILURES as error:
        if params is not None or not (offer.opens_all and (offer.open or offer.takes_any)):
            raise
        # Its defaults may name paths that only a laptop has, and --arg may fix just a part of a namespace.
        failure = str(error) if isinstance(error, BatchwireError) else user_traceback(error)
        logger.warning("%s waits for a trainer's arguments, since it cannot be built with its own:\n%s", name, failure)
        return {}, replace(offer, failure=failure)


def _served(build: Build, offer: Offer, options: PythonOptions, params: Params) -> tuple[dict[str, Pipeline], Offer]:
    pipelines = {key: _with_options(part, options) for key, part in build.parts.items()}
    is_named = all(pipeline.fingerprint for pipeline in pipelines.values())  # The name then stands for what is fixed.
    offer = replace(offer, datasets=tuple(pipelines), shape=build.shape, read=build.read)
    return pipelines, replace(offer, digest=offer.digest_of(({} if is_named else offer.fixed) | params))


def _with_options(value: Any, options: PythonOptions) -> Pipeline:
    pipeline = copy.copy(value if isinstance(value, Pipeline) else Pipeline(value))
    if "on_error" in options.model_fields_set:
        pipeline.on_error = options.on_error
    pipeline.fingerprint = options.fingerprint or pipeline.fingerprint
    return pipeline if options.pack is None else packed(pipeline, options.pack)


def _is_servable(value: object) -> bool:
    return isinstance(value, Pipeline | DataLoader | IterableDataset) or is_map_style(value)


def _find(where: str, attribute: str) -> Any:
    module = import_target(where, attribute)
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
