"""The watch on a namespace that an offloaded dataset keeps. A local one would see a change to it, and this cannot."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from batchwire.loops.cautions import warn_once
from batchwire.wire.params import Params, pack_params, same

if TYPE_CHECKING:
    from batchwire.loader import RemoteLoader

_watched = WeakKeyDictionary["RemoteLoader", "KeptArguments"]()


class KeptArguments:
    """A call's arguments, and the values that it has left in these of their attributes."""

    def __init__(self, values: Mapping[str, Any], names: Collection[str]) -> None:
        roots = {name.partition(".")[0] for name in names}
        self._values, self._names = {root: one for root, one in values.items() if root in roots}, names
        self._before = self._now()

    def watch(self, loader: "RemoteLoader") -> None:
        _watched[loader] = self

    def _now(self) -> Params:
        return {name: one for name, one in pack_params(self._values).items() if name in self._names}

    def unsent(self, changed: Params) -> list[str]:
        """Those that the script has changed, unless `set_params` has changed them alike."""
        assigned = {name: one for name, one in self._now().items() if not same(one, self._before.get(name))}
        return [name for name, one in assigned.items() if name not in changed or not same(one, changed[name])]


def check_kept(loader: "RemoteLoader") -> None:
    for name in _watched[loader].unsent(loader._params.changed) if loader in _watched else ():
        attribute = name.partition(".")[2]
        warn_once(
            loader,
            f"{name} has changed since the loader of {loader._remote.dataset!r} was built, and its code on the server "
            f"keeps the earlier value. To send the change, call loader.set_params({attribute}={name}).",
            name,
        )
