"""The running of a `LightningDataModule`'s hooks on the server. Lightning is never imported."""

import copy
import hashlib
import logging
import pickle
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch

from batchwire.errors import SettingsError
from batchwire.offloading.stages import LOADERS, has_hook
from batchwire_server.pipeline.fetcher import USER_FAILURES, user_traceback
from batchwire_server.sources.python.namespaces import Watched
from batchwire_server.sources.python.results import Parts
from batchwire_server.sources.python.world import World

logger = logging.getLogger("batchwire")

_ROLES = {
    **dict.fromkeys(("global_rank", "local_rank"), "rank"),
    **dict.fromkeys(("world_size", "num_devices"), "size"),
}


class _Trainer:
    """A data module's `self.trainer` on the server, which knows the ranks and nothing else."""

    num_nodes, node_rank = 1, 0

    def __init__(self, world: World) -> None:
        self._world = world

    @property
    def is_global_zero(self) -> bool:
        return not self._world.note("rank", "", None)

    def __getattr__(self, name: str) -> int:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _ROLES:
            return self._world.note(_ROLES[name], name, sys._getframe(1).f_code)
        raise SettingsError(
            f"its data module reads self.trainer.{name}, and the server has no Trainer: only its ranks and its world "
            "size are known there. Make that an argument of the constructor. To change one between epochs, call "
            "trainer.train_dataloader.set_params(...)."
        )


class Run:
    """A data module that has been set up for some stages, in turn, and the loaders of the last."""

    def __init__(self, module: Any, stages: Sequence[str | None], world: World, seed: Callable[[], None]) -> None:
        self._module = module
        self._before = {name: (value, _digest(value)) for name, value in _attributes(module).items()}
        module.trainer = _Trainer(world)
        module.prepare_data()
        for stage in stages:
            seed()  # So that a random split is the same in every stage.
            module.setup(stage=stage)
        names = [name for name in LOADERS[stages[-1]] if has_hook(module, f"{name}_dataloader")]
        self.loaders = {name: getattr(module, f"{name}_dataloader")() for name in names}
        if not self.loaders:
            raise SettingsError(f"its data module has no {LOADERS[stages[-1]][0]}_dataloader.")

    def changes(self, parts: Parts) -> dict[str, Any]:
        """The shape of each attribute that the hooks have set or changed."""
        changes = {}
        for name, value in _attributes(self._module).items():
            was, digest = self._before.get(name, (self, None))
            if value is not was or _digest(value) != digest:
                try:
                    changes[name] = parts.shape_of(value, name)
                except SettingsError:
                    changes[name] = {"stale" if value is was else "absent": type(value).__name__}
        return changes


def every_loader(name: str, module: Any, world: World, seed: Callable[[], None]) -> dict[str, Any]:
    """For trainers that ask by name. Each stage has a copy, since its `setup` may change another's loaders."""
    loaders: dict[str, Any] = {}
    for stage, hook in (("fit", "train"), ("validate", "val"), ("test", "test"), ("predict", "predict")):
        if hook not in loaders and has_hook(module, f"{hook}_dataloader"):
            stages = [*["fit"] * ("train" in loaders), stage]
            try:
                loaders |= Run(_copy(module), stages, world, seed).loaders
            except USER_FAILURES as error:
                if not loaders:
                    raise
                logger.warning("%s.%s is not served, since building it raised\n%s", name, hook, user_traceback(error))
    if not loaders:
        raise SettingsError("its data module has no method such as train_dataloader.")
    return loaders


def _copy(module: Any) -> Any:
    try:
        return copy.deepcopy(module)
    except (TypeError, RuntimeError) as error:
        raise SettingsError(
            f"its data module cannot be copied for each stage: {error}. Open files and connections in setup(), or "
            "decorate the class with @batchwire.offload."
        ) from None


def _attributes(module: Any) -> dict[str, Any]:
    own = {name: value for name, value in vars(module).items() if name not in ("trainer", "_hparams")}
    hparams = vars(module).get("_hparams")
    return own | {f"hparams.{name}": one for name, one in (hparams.items() if isinstance(hparams, dict) else ())}


def _digest(value: Any) -> bytes | None:
    """Of all that it holds, to tell whether it has been changed in place."""

    class Pickler(pickle.Pickler):
        """A pickler that leaves out code, and the namespaces whose reads are noted."""

        def persistent_id(self, one: Any) -> int | None:
            return id(one) if issubclass(type(one), type | FunctionType | ModuleType | Watched) else None

        def reducer_override(self, one: Any) -> Any:
            # A tensor's own reduction names its storage by an address.
            is_tensor = issubclass(type(one), torch.Tensor)
            return (tuple, ((one.data_ptr(), one._version),)) if is_tensor else NotImplemented

    digest = hashlib.sha256()
    with suppress(Exception):  # An object refuses with whatever its author chose.
        Pickler(SimpleNamespace(write=digest.update)).dump(value)
        return digest.digest()
    return None
