"""The loader of targets, which turns each into a pipeline."""

import pickle
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from batchwire.errors import BatchwireError, SettingsError
from batchwire_server.config.targets import MixConfig, Pickled, Target
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.pipeline.fetcher import USER_FAILURES, user_traceback
from batchwire_server.sources.python.source import as_pipeline, seed_globals
from batchwire_server.sources.registry import load_source
from batchwire_server.sources.storage.cache_folder import trim
from batchwire_server.sources.storage.urls import shown, without_url_secrets
from batchwire_server.transforms.mix import mix


def load_targets(targets: Mapping[str, Target], cache_dir: Path, cache_mb: float | None = None) -> dict[str, Pipeline]:
    loaded: dict[str, Pipeline] = {}
    for name, target in sorted(targets.items(), key=lambda item: isinstance(item[1], MixConfig)):
        try:
            loaded[name] = _load(target, loaded, cache_dir)
        except BatchwireError as error:
            raise SettingsError(f"Cannot serve {name!r}: {_without_secrets(str(error), target)}") from None
        except USER_FAILURES as error:
            trace = _without_secrets(user_traceback(error), target)
            raise SettingsError(f"Cannot serve {name!r}: loading it raised\n{trace}") from None
    trim(cache_dir, cache_mb)  # Only now, or the first target's entry could push out the second's.
    for pipeline in loaded.values():  # A dataset may hold the loader's generator too, and workers seed those anew.
        pipeline.defaults = replace(pipeline.defaults, seed=pipeline.defaults.default_seed())
    return {name: loaded[name] for name in targets}


def _without_secrets(text: str, target: Target) -> str:
    for source in filter(None, (getattr(target, key, None) for key in ("source", "labels_from"))):
        text = text.replace(source, shown(source))
    return without_url_secrets(text)


def _load(target: Target, loaded: dict[str, Pipeline], cache_dir: Path) -> Pipeline:
    seed_globals()
    if isinstance(target, MixConfig):
        if unknown := [part for part in target.mix if part not in loaded]:
            raise SettingsError(f"it mixes {unknown[0]!r}, which is not one of {', '.join(loaded) or 'the datasets'}.")
        parts = {part: loaded[part] for part in target.mix}
        return mix(parts, target.mix, epoch_size=target.epoch_size, schedule=target.schedule)
    if isinstance(target, Pickled):
        sys.path[:0] = [entry for entry in target.sys_path if entry not in sys.path]
        return as_pipeline(pickle.loads(Path(target.path).read_bytes()))
    return load_source(target, cache_dir)
