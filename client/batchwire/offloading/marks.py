"""The signs by which the decorator and a server know each other, when both are in one process."""

from collections.abc import Callable
from contextvars import ContextVar

WORKER_VARIABLE = "_BATCHWIRE_WORKER"  # Set in every process in which a server runs user code.
MARK = "_batchwire_offload"  # The attribute of what has been decorated.
# A server listens while it imports a script, which must not run there.
ON_CALL = ContextVar[Callable[[object], None]]("ON_CALL", default=lambda _: None)


def announce(target: object) -> None:
    """A function of its own, since cloudpickle copies a script's wrappers with their globals, and no `ContextVar`."""
    ON_CALL.get()(target)
