"""Importing large libraries with the garbage collector out of the way."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_imports() -> Iterator[None]:
    """A block whose imports live as long as the process, so the collector passes over them now, later and at exit.

    It would take a quarter of their time. Keep user code out of the block, since its garbage may be large.
    """
    was_enabled, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
        if was_enabled:
            gc.enable()
