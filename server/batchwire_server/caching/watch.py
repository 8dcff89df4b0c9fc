"""The watch over one load of a sample: the files that it opens or finds missing, its draws, and its doubts.

A doubt is a call whose result differs from time to time, such as a look at the clock. It proves nothing, since the
result may only be logged, so the sample is then loaded again and compared.
"""

import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import cache, partial
from types import FrameType
from typing import Any, Self

from batchwire_server.caching.store import file_stamp
from batchwire_server.pipeline.generators import GLOBAL_NAMES, quick_states, seeded_last
from batchwire_server.pipeline.reach import is_users_frame

_MOST_EVENTS = 4000  # Calls and returns that are looked at in one load, which takes about a millisecond.
_CLOCKS = ("time", "perf_counter", "monotonic", "process_time", "clock_gettime")
_DOUBTFUL = {
    *_CLOCKS,
    *(f"{clock}_ns" for clock in _CLOCKS),
    *("now", "utcnow", "today", "localtime", "gmtime", "strftime"),
    *("urandom", "getrandom", "initial_seed", "getstate", "get_state", "seed"),
}
_SYSTEM = ("/proc/", "/sys/", "/dev/null", "/dev/random", "/dev/urandom")
_CODE = (".py", ".pyc", ".so")
_HANDS_ON = {*sys.stdlib_module_names, "numpy", "torch"} - {"logging", "threading", "subprocess"}

_watches: list["Watch"] = []


class Watch:
    """A context in which one sample is loaded."""

    def __init__(self) -> None:
        self.read: dict[str | bytes, bytes] = {}  # Each file's stamp from before it was read.
        self.written: set[str | bytes] = set()
        self.drawn: list[str] = []  # The generators that moved.
        self.doubt = ""  # A call in the user's own code.
        self.library_doubt = ""  # Libraries make such calls for their time-outs and their logs.
        self._events = 0

    def __enter__(self) -> Self:
        _hear_opens()
        self._owned = dict(seeded_last)
        self._states = quick_states(self._owned.values())
        _watches.append(self)
        self._stat = os.stat
        os.stat = partial(self._look_for, os.stat)  # It has no audit event, and `exists` and `is_file` call it.
        self._is_profiling = sys.getprofile() is None
        if self._is_profiling:
            sys.setprofile(self._on_event)
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_profiling:
            sys.setprofile(None)
        os.stat = self._stat
        _watches.remove(self)
        self.written.update(path for path, stamp in self.read.items() if stamp and _was_temporary(path))
        states = zip((*GLOBAL_NAMES, *self._owned), self._states, quick_states(self._owned.values()), strict=True)
        self.drawn = [name for name, before, after in states if before != after]

    @property
    def files(self) -> Sequence[tuple[str | bytes, bytes]]:
        return [(path, stamp) for path, stamp in self.read.items() if path not in self.written]

    def _look_for(self, stat: Callable[..., os.stat_result], path: Any, **options: Any) -> os.stat_result:
        """A sample may be what it is for lack of a file, such as its labels."""
        try:
            return stat(path, **options)
        except FileNotFoundError:
            if self in _watches and options.get("dir_fd") is None and not _is_importing(sys._getframe()):
                self.read.setdefault(os.fspath(path), b"")
            raise

    def _on_event(self, frame: FrameType, event: str, called: Any) -> None:
        if event == "c_call":
            # `random.Random(index)` is repeatable, and `random.Random()` is not.
            if (name := called.__name__) in _DOUBTFUL and not (name == "seed" and frame.f_locals.get("a") is not None):
                self._doubt(frame, name)
        elif event == "call" and frame.f_code.co_name == "get_worker_info":
            self._doubt(frame, "get_worker_info")
        self._events += 1
        if self._events > _MOST_EVENTS:
            sys.setprofile(None)

    def _doubt(self, frame: FrameType, name: str) -> None:
        while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _HANDS_ON:
            frame = frame.f_back
        if is_users_frame(frame):
            self.doubt = name
        else:
            self.library_doubt = name

    def note_file(self, path: Any, flags: int) -> None:
        if not isinstance(path, str | bytes | os.PathLike):
            return
        text = os.fsdecode(path := os.fspath(path))
        if text.startswith(_SYSTEM):
            self.library_doubt = text
        elif flags & os.O_ACCMODE == os.O_WRONLY or flags & (os.O_APPEND | os.O_TRUNC | os.O_EXCL):
            self.written.add(path)
        elif path not in self.read and not text.endswith(_CODE):
            self.read[path] = file_stamp(path)


def _was_temporary(path: str | bytes) -> bool:
    """Such as a frame that a command has written, and the load has read and removed."""
    return os.fsdecode(path).startswith(os.path.join(tempfile.gettempdir(), "")) and not os.path.lexists(path)


@cache
def _hear_opens() -> None:
    """Once, and only where it is needed: a hook cannot be removed."""
    sys.addaudithook(_on_audit)


def _on_audit(event: str, arguments: tuple[Any, ...]) -> None:
    if _watches and event in ("open", "os.listdir", "os.scandir") and not _is_importing(sys._getframe().f_back):
        _watches[-1].note_file(arguments[0], arguments[2] if event == "open" else os.O_RDONLY)


def _is_importing(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_globals.get("__name__") != "batchwire_server.caching.samples":
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return True
        frame = frame.f_back
    return False
