"""The refusal of assignments that change a local `DataLoader`'s batches, and would do nothing to a served one's."""

import sys
from typing import Any, NoReturn

from batchwire.errors import SettingsError

_ARGUMENTS = ("batch_size", "drop_last", "sampler")  # Which `RemoteLoader` takes too.
_SERVED = ("dataset", "batch_sampler", "collate_fn", "generator", "num_workers", "worker_init_fn", "mixup_enabled")
_PARAMS = "Make it an argument of the served function, and open that with --param NAME."


class _ReadOnly(SettingsError, AttributeError):
    """Also an `AttributeError`, which is what code that tries an assignment is ready for."""


def refuse_change(path: str, advice: str = _PARAMS) -> NoReturn:
    raise _ReadOnly(
        f"{path} cannot be set: the server makes the batches, and would never see the change. "
        f"A trainer changes a served pipeline with loader.set_params. {advice}"
    )


class GuardedLoader:
    """A base class that refuses a `DataLoader`'s settings. Any other attribute is the user's or a framework's own."""

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass may keep such a setting for its own use.
        if (name in _ARGUMENTS or name in _SERVED) and sys._getframe(1).f_locals.get("self") is not self:
            self._check_change(name, value)
        super().__setattr__(name, value)

    def _check_change(self, name: str, value: Any) -> None:
        added = [vars(kind) for kind in type(self).__mro__ if not kind.__module__.startswith("batchwire.")]
        if any(name in names for names in (vars(self), *added)):
            return
        if name in _ARGUMENTS:
            refuse_change(f"loader.{name}", f"Make another loader, with RemoteLoader(..., {name}=...).")
        if name == "num_workers" and value != 0:
            refuse_change("loader.num_workers", "Start the server with --workers.")
        if name != "num_workers":
            refuse_change(f"loader.{name}")
