"""An offloaded `LightningDataModule` on the trainer.

Its constructor runs on both machines, since Lightning and the batch hooks need what that makes. `prepare_data`, `setup`
and the `*_dataloader` methods are replaced on the instance, which covers those of a subclass too.
"""

import inspect
import sys
from contextlib import suppress
from functools import partial
from typing import Any

from batchwire.errors import SettingsError
from batchwire.loops.cautions import warn
from batchwire.offloading.ambient import codes_in, functions_of
from batchwire.offloading.calls import Call, bind
from batchwire.offloading.decorator import REMOTE, Offloaded
from batchwire.offloading.stages import LOADERS, STAGES, has_hook
from batchwire.wire.params import Params, pack, pack_params, same, to_text

_STAGE_OF = {"train": "fit", "val": "validate", "test": "test", "predict": "predict"}
_ON_SERVER = ("prepare_data", "setup", *(f"{name}_dataloader" for name in _STAGE_OF))
_VIEWS = {"loader", "sampler", "batch_sampler", "dataset"}
_UNSET: Any = object()


class RemoteModule:
    """The part of one data module that talks to the server."""

    def __init__(self, module: Any, urls: list[str], offloaded: Offloaded, args: Any, kwargs: Any) -> None:
        self._module, self._urls, self._offloaded = module, urls, offloaded
        self._values = bind(partial(type(module).__init__, module), args, kwargs)
        self._params = pack_params(self._values)  # Before the constructor, which may change its arguments.
        self._assigned: dict[str, Any] = {}  # By the script, since the constructor ended: the value before.
        self._served: dict[str, Any] = {}  # Attributes that the server's hooks have set.
        self._changed: set[str] = set()  # Parameters that the constructor or the hooks change.
        self._stages: list[str | None] = []
        self._call: tuple[str, Call] | None = None
        hooks: dict[str, Any] = {"prepare_data": self.skip, "teardown": self.skip, "setup": self.setup}
        for name in _STAGE_OF:
            if has_hook(module, f"{name}_dataloader"):
                hooks[f"{name}_dataloader"] = partial(self.loaders, name)
        vars(module).update(hooks, **{REMOTE: self})

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_call": None}

    def skip(self, *_: Any, **__: Any) -> None:
        pass

    def setup(self, stage: Any = _UNSET) -> None:
        if stage is _UNSET:
            default = getattr(inspect.signature(type(self._module).setup).parameters.get("stage"), "default", None)
            stage = None if default is inspect.Parameter.empty else default
        stage = getattr(stage, "value", stage)
        # What came before training must not decide its variant, or a resumed run could ask for another.
        self._stages = [stage] if stage == "fit" else [*(one for one in self._stages if one != stage), stage]
        self._ask()

    def loaders(self, name: str) -> Any:
        if not self._stages or name not in LOADERS[self._stages[-1]]:
            self.setup(_STAGE_OF[name])
        if name == "train" and getattr(self._module.trainer, "reload_dataloaders_every_n_epochs", None):
            warn(
                f"The server calls {self._offloaded.name}.train_dataloader once for each set of the constructor's "
                "arguments, whatever reload_dataloaders_every_n_epochs is. Only a change to one of those gives other "
                "data."
            )
        call = self._ask()
        call.renew(name)  # A callback that asks for a loader must not get the one that is in mid-epoch.
        for key, shape in self._served.items():
            if shape.keys() & _VIEWS and key in call.answer.attributes and key not in self._assigned:
                self._set(key, call.value(shape, f"self.{key}"))
        return call.result()[name]

    def note_assignment(self, name: str) -> None:
        frame = sys._getframe(2)
        while frame.f_back and not (frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is self._module):
            frame = frame.f_back
        if frame.f_back is None:
            self._assigned.setdefault(name, getattr(self._module, name, None))

    def _ask(self) -> Call:
        trainer = getattr(self._module, "trainer", None)
        ranks = (0, 1) if trainer is None else (trainer.global_rank, trainer.world_size)
        if self._call is None and not self._served and pack_params(self._values) != self._params:
            self._request(self._params, ranks)  # To learn which of the changes are the module's own.
        call = self._request(self._current_params(), ranks)
        for name, shape in call.answer.attributes.items():
            if "stale" in shape:
                warn(
                    f"The server's {self._offloaded.name} changes its {name} in place, and the {shape['stale']} here "
                    "stays as the constructor left it. If the trainer needs the change, keep it as plain data too."
                )
            elif self._served.get(name) != shape:
                self._served[name] = shape
                self._set(name, call.value(shape, f"self.{name}"))
        return call

    def _set(self, name: str, value: Any) -> None:
        key = name.removeprefix("hparams.")
        (vars(self._module) if key == name else self._module.hparams)[key] = value
        self._assigned.pop(name, None)

    def _request(self, params: Params, ranks: tuple[int, int]) -> Call:
        params = params | {STAGES: self._stages}
        key = f"{ranks}{to_text(params)}"
        if self._call is None or self._call[0] != key:
            call = Call(self._urls, self._offloaded, type(self._module), params, ranks)
            self._call = key, call
            self._changed.update(call.answer.arguments)
            call.change_arguments(self._values)
        return self._call[1]

    def _current_params(self) -> Params:
        """With what the script, a tuner or a checkpoint has changed since, where that is one of the arguments."""
        module, name = self._module, self._offloaded.name
        params = self._params | {key: one for key, one in pack_params(self._values).items() if key not in self._changed}
        changes = {key: (before, getattr(module, key, None)) for key, before in self._assigned.items()}
        if isinstance(hparams := vars(module).get("_hparams"), dict):
            initial = vars(module).get("_hparams_initial", {})
            served = {key.removeprefix("hparams.") for key in self._served if key.startswith("hparams.")}
            changes |= {
                key: (initial.get(key), one)
                for key, one in hparams.items()
                if key not in served and key not in self._changed and not _is_same(initial.get(key), one, True)
            }
        taken = inspect.signature(type(module).__init__).parameters
        for key, (before, now) in changes.items():
            if _is_same(before, now) or key not in self._words():
                continue
            argument = self._values.get(key, taken[key].default if key in taken else _UNSET)
            if not _is_same(before, argument):
                raise SettingsError(
                    f"{name}.{key} has been changed here, and the server, which builds the loaders, would not see "
                    f"that. Make it an argument of {name}'s constructor that is kept as it is, under the same name."
                )
            params[key] = pack(key, now)
        return params

    def _words(self) -> set[str]:
        """The names that the hooks on the server mention, and the methods that those name."""
        functions = list(functions_of(type(self._module)))
        words, known = set(_ON_SERVER), -1
        while len(words) > known:
            known = len(words)
            for function in (one for one in functions if one.__name__ in words):
                for code in codes_in(function.__code__):
                    words.update(code.co_names, (one for one in code.co_consts if isinstance(one, str)))
        return words - {"trainer"}


def _is_same(one: Any, other: Any, unless_plain: bool = False) -> bool:
    """`unless_plain` is the answer for values that are not plain data."""
    with suppress(SettingsError):
        return same(pack("", one), pack("", other))
    return one is other or (unless_plain and type(one) is type(other))
