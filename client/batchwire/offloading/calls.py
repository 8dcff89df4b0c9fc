"""The call of an offloaded function on the trainer."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

from batchwire.errors import SettingsError
from batchwire.loader import RemoteLoader
from batchwire.loops.cautions import warn
from batchwire.loops.kept import KeptArguments
from batchwire.loops.seeds import torch_seed
from batchwire.offloading.absent import Absent
from batchwire.offloading.ambient import read_globals
from batchwire.offloading.decorator import Offloaded
from batchwire.offloading.shapes import rebuild
from batchwire.offloading.worlds import Answer, Worlds, check_agreement
from batchwire.progress import Parameters
from batchwire.wire.params import Params, Variant, pack_params, to_text


def call_remotely(
    urls: list[str], offloaded: Offloaded, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    values = bind(function, args, kwargs)
    call = Call(urls, offloaded, function, pack_params(values))
    call.change_arguments(values)
    return call.result()


def bind(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Only what the caller gave. For the rest the server has its own defaults."""
    signature, named = inspect.signature(function), dict[str, Any]()
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        kind = signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            raise SettingsError(f"Arguments go to the server by name, and those in *{name} have none.")
        named |= value if kind is inspect.Parameter.VAR_KEYWORD else {name: value}
    return named


class AdaptingLoader(RemoteLoader):
    """A loader whose default is `strict=False`, for frameworks that load its state themselves."""

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = False) -> None:
        super().load_state_dict(state, strict)


class Call:
    """One call that the server has made for this process. `ranks` are those of a framework that shards loaders."""

    def __init__(
        self, urls: list[str], offloaded: Offloaded, target: Any, params: Params, ranks: tuple[int, int] | None = None
    ) -> None:
        self._urls, self._name, self._options = urls, offloaded.name, dict(offloaded.options)
        params = pack_params(self._options.pop("params", None) or {}) | params
        if "job" in self._options:  # The decorator's own `name` is the served one.
            self._options["name"] = self._options.pop("job")
        self._kind = RemoteLoader if self._options.pop("strict", True) else AdaptingLoader
        self._scope = getattr(inspect.unwrap(target), "__globals__", {})
        self._remote = RemoteLoader(urls, self._name, **self._options)._remote
        self._worlds = worlds = Worlds(self._name, params, self._options, ranks)
        built = self._remote.build(Variant(to_text(worlds.of_one)), skip_fixed=True)
        self._params = {name: value for name, value in worlds.of_one.items() if name not in built.fixed}
        self._served = served = Answer.of(built.shape)
        if differing := [name for name, differs in built.fixed.items() if differs]:
            warn(f"The server fixes {', '.join(differing)} of {self._name} with --arg, and ignores the value here.")
        here = read_globals(target)
        if differing := [name for name, digest in served.globals.items() if here.get(name, digest) != digest]:
            warn(
                f"{self._name} reads the global {', '.join(differing)}, which has another value on the server, and "
                "that one counts. Only arguments are sent, so pass it as one."
            )
        self.answer = worlds.settle(served, self._rehearse)
        if served.sharing:
            warn(
                f"{' and '.join(served.sharing)} share a DistributedSampler, and its set_epoch reaches only one of "
                "them here, so they may fall out of step. Give each its own, and call set_epoch on each."
            )
        if served.has_drawn and worlds.is_first and (seed := torch_seed()):  # Other ranks may have seed + rank.
            warn(
                f"{self._name} splits or shuffles its data with a global generator, which the script's seed, {seed}, "
                "does not reach: the server's is 0 in every run, so the split is not the one that a local run gets. "
                "Pass the seed as an argument, and use it there, as in "
                "random_split(..., generator=torch.Generator().manual_seed(seed))."
            )
        if ranks is None and not worlds.is_alone:
            check_agreement(self._name, built.params, _site())
        self._loaders: dict[str, RemoteLoader] = {}
        self._kept: KeptArguments | None = None

    def _rehearse(self, params: Params) -> Answer:
        return Answer.of(self._remote.build(Variant(to_text(params)), skip_fixed=True).shape)

    def _loader(self, name: str) -> RemoteLoader:
        if name not in self._loaders:
            self._loaders[name] = self._new_loader(name)
        return self._loaders[name]

    def renew(self, key: str) -> None:
        """Makes the loaders under this key of the result anew, when they are next asked for."""
        prefix = f"{self._name}.{key}."
        self._loaders = {name: one for name, one in self._loaders.items() if not f"{name}.".startswith(prefix)}

    def _new_loader(self, name: str) -> RemoteLoader:
        options = self._worlds.options_for(name)
        loader = self._kind(self._urls, name, **(options | self._options))
        if "batch_size" in options.keys() - self._options.keys():
            loader._divided_from = self._served.loaders[name]["batch_size"]
        if self._kept is not None:
            self._kept.watch(loader)
        loader._is_seed_open = self._worlds.has_spurious_sampler(name, self._served)
        loader._generator = self._served.generators.get(name)
        loader._params, loader._is_offloaded = Parameters(self._params), True
        loader._remote = loader._remote.successor(Variant(to_text(self._params)))
        return loader

    def result(self) -> Any:
        return self.value(self.answer.shape, "The result")

    def value(self, shape: Mapping[str, Any], path: str) -> Any:
        if "absent" not in shape:
            return rebuild(shape, self._loader, self._scope)
        return Absent(
            f"{path} is a {shape['absent']} that {self._name} has made on the server, and it cannot be sent. Keep what "
            "the trainer needs of it as plain data, such as a count, or make it in code that runs on the trainer too."
        )

    def change_arguments(self, values: Mapping[str, Any]) -> None:
        """As the function has changed them. Any later change is the script's."""
        for path, shape in self.answer.arguments.items():
            root, dot, attribute = path.partition(".")
            if root not in values:
                continue
            if dot:
                setattr(values[root], attribute, self.value(shape, path))
            elif "absent" in shape or type(values[root]) not in (list, dict):
                warn(f"{self._name} changes its argument {path} on the server, and the caller's stays as it was.")
            else:
                values[root].clear()
                (values[root].update if type(values[root]) is dict else values[root].extend)(self.value(shape, path))
        self._kept = KeptArguments(values, self._served.kept)


def _site() -> str:
    """The line of the script that has made this call."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("batchwire."):
        frame = frame.f_back
    return f"{frame.f_code.co_name}:{frame.f_lineno}"
