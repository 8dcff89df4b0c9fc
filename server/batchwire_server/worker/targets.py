"""The loader of targets, which turns each into pipelines."""

import hashlib
import pickle
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from batchwire.errors import BatchwireError, SettingsError
from batchwire.wire.params import Params
from batchwire_server.caching.folder import bounds, trim
from batchwire_server.config.targets import MixConfig, Pickled, Target, python_options
from batchwire_server.ipc.jobs import Description
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.pipeline.fetcher import USER_FAILURES, user_traceback
from batchwire_server.sources.feature_orders import FeatureOrders
from batchwire_server.sources.python import source as python
from batchwire_server.sources.python.building import seed_globals
from batchwire_server.sources.python.offer import Offer
from batchwire_server.sources.registry import open_source
from batchwire_server.sources.storage.urls import shown, without_url_secrets
from batchwire_server.transforms.holdout import split
from batchwire_server.transforms.mix import mix
from batchwire_server.worker.trials.caches import open_caches


class Loaded(dict[str, Pipeline]):
    """Pipelines by name, and the offer of each target that they came from."""

    offers: dict[str, Offer]


def load_targets(
    targets: Mapping[str, Target], cache_dir: Path, cache_mb: float | None = None, params: Params | None = None
) -> Loaded:
    loaded: dict[str, Pipeline] = {}
    offers: dict[str, Offer] = {}
    orders = FeatureOrders()
    bounds[cache_dir] = cache_mb
    for name, target in sorted(targets.items(), key=lambda item: isinstance(item[1], MixConfig)):
        try:
            if isinstance(target, MixConfig):
                _check_called(target, offers)
            pipelines, offers[name] = _load(name, target, loaded, cache_dir, params, orders)
            for other in (loaded.keys() | targets.keys() - {name}) & pipelines.keys():
                raise SettingsError(f"one of its loaders would be named {other!r}, as another dataset is.")
            loaded |= pipelines
            if isinstance(target, MixConfig):
                offers[name] = replace(offers[name], digest=_digest_of_parts(target, offers))
        except BatchwireError as error:
            raise SettingsError(f"Cannot serve {name!r}: {_without_secrets(str(error), target)}") from None
        except USER_FAILURES as error:
            trace = _without_secrets(user_traceback(error), target)
            raise SettingsError(f"Cannot serve {name!r}: loading it raised\n{trace}") from None
    for name, offer in offers.items():
        origin = f"{getattr(targets[name], 'source', '')} {offer.digest}"
        for dataset in offer.datasets:
            open_caches(dataset, loaded[dataset], cache_dir, origin)
    trim(cache_dir, cache_mb)  # Only now, or the first target's entry could push out the second's.
    for pipeline in loaded.values():  # A dataset may hold the loader's generator too, and workers seed those anew.
        pipeline.defaults = replace(pipeline.defaults, seed=pipeline.defaults.default_seed())
    if params is None:
        _check_taken(targets, offers)
    result = Loaded((name, loaded[name]) for target in targets for name in offers[target].datasets)
    result.offers = {name: offers[name] for name in targets}
    return result


def as_called(dataset: Description, offer: Offer) -> Description:
    """With the arguments in its fingerprint, since a few samples need not show what they change."""
    if not offer.digest:
        return dataset
    digest = hashlib.sha256(f"{dataset.fingerprint}\0{offer.digest}".encode(errors="replace")).hexdigest()
    return replace(dataset, fingerprint=f"{dataset.defaults.size}-{digest[:16]}", aliases=())


def _check_called(target: MixConfig, offers: Mapping[str, Offer]) -> None:
    for part in target.mix:
        if part in offers and (missing := offers[part].missing(())):
            raise SettingsError(
                f"it mixes {part!r}, which needs the argument {', '.join(missing)}. A mix takes no parameters: fix "
                "that with args, or serve a function that returns mix(...)."
            )


def _digest_of_parts(target: MixConfig, offers: Mapping[str, Offer]) -> str:
    """A mix rests on the arguments of the functions that gave its parts."""
    return "".join(offer.digest for part in target.mix for offer in offers.values() if part in offer.datasets)


def _check_taken(targets: Mapping[str, Target], offers: Mapping[str, Offer]) -> None:
    """Flags go to every function on the command line, so one that takes the argument is enough."""
    asked = {
        name: [*options.args, *options.params] for name, one in targets.items() if (options := python_options(one))
    }
    for name, arguments in asked.items():
        for argument in arguments:
            if not any(argument in asked[other] and offers[other].has(argument) for other in asked):
                takes = f"It takes {', '.join(offers[name].takes) or 'none'}."
                raise SettingsError(f"Cannot serve {name!r}: it has no argument {argument!r} to fix or open. {takes}")


def _without_secrets(text: str, target: Target) -> str:
    for source in filter(None, (getattr(target, key, None) for key in ("source", "labels_from", "images"))):
        text = text.replace(source, shown(source))
    return without_url_secrets(text)


def _load(
    name: str,
    target: Target,
    loaded: dict[str, Pipeline],
    cache_dir: Path,
    params: Params | None,
    orders: FeatureOrders,
) -> tuple[dict[str, Pipeline], Offer]:
    seed_globals()
    if (options := python_options(target)) and options.holdout:
        raise SettingsError(
            "holdout is for data files, since it cannot turn off what Python code augments. Leave it out, and split "
            "there: train, val = torch.utils.data.random_split(dataset, [0.98, 0.02], torch.Generator().manual_seed(0))"
        )
    if isinstance(target, Pickled):
        sys.path[:0] = [entry for entry in target.sys_path if entry not in sys.path]
        return python.load(name, pickle.loads(Path(target.path).read_bytes()), target.options, params)
    if options:
        return python.load(name, python.find(options), options, params)
    if isinstance(target, MixConfig):
        if unknown := [part for part in target.mix if part not in loaded]:
            raise SettingsError(f"it mixes {unknown[0]!r}, which is not one of {', '.join(loaded) or 'the datasets'}.")
        parts = {part: loaded[part] for part in target.mix}
        pipelines = {name: mix(parts, target.mix, epoch_size=target.epoch_size, schedule=target.schedule)}
    else:
        samples, finish, _ = open_source(target, cache_dir, orders)
        sides = {name: samples} if target.holdout is None else split(name, samples, target.holdout)
        pipelines = {side: finish(pipeline) for side, pipeline in sides.items()}
    return pipelines, Offer(datasets=tuple(pipelines), shape={"loader": name})
