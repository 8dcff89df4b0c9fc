"""The search of the call stack for a framework, which tells a loader little by any other way."""

import sys
from collections.abc import Iterator
from types import FrameType


def frames(start: FrameType | None = None) -> Iterator[FrameType]:
    """From the innermost outwards."""
    frame: FrameType | None = start or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def called_from(*modules: str, start: FrameType | None = None) -> FrameType | None:
    """The innermost frame of a module whose name ends in one of these."""
    return next((frame for frame in frames(start) if module_of(frame).endswith(modules)), None)
