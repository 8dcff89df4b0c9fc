"""A stand-in for a value that is on the other machine."""

from typing import Any, NoReturn

from batchwire.errors import SettingsError


class Absent:
    """Any use of it raises. `None`, or no attribute at all, would send code down another branch in silence."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise SettingsError(self._reason)

    __bool__ = __len__ = __iter__ = __getitem__ = __contains__ = __call__ = __index__ = __float__ = __fspath__ = refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # pickle, copy and frameworks probe for these.
            raise AttributeError(name)
        self.refuse()

    def __repr__(self) -> str:
        return "<on the other machine>"
