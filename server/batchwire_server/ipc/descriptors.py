"""The limit on open files, which every stream, worker and slot counts against.

The system hands out the lowest free number, so the number that it would give next shows how full the process is.
"""

import errno
import logging
import os
import resource
import sys
from contextlib import suppress
from functools import cache

from batchwire.errors import UnavailableError

_WANTED = 65_536
_RESERVE = 16  # Kept from streams, so that a worker can be replaced and a refusal can be sent.


def raise_file_limit() -> None:
    """Each stream holds a socket and a few slots, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        wanted = _WANTED if hard == resource.RLIM_INFINITY else min(hard, _WANTED)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def open_file_limit() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


def is_plentiful() -> bool:
    """Whether there are enough for what only adds speed, such as slots."""
    return _next_number() < open_file_limit() // 2


def check_room() -> None:
    """Raises `UnavailableError` where one more stream would eat into the reserve."""
    if _next_number() >= open_file_limit() - _RESERVE:
        raise out_of_files()


def is_shortage(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno == errno.EMFILE


def out_of_files() -> UnavailableError:
    return UnavailableError(_warned_of(open_file_limit()))


@cache
def _warned_of(limit: int) -> str:
    """The message, which the log gets once."""
    message = (
        f"The server is at its limit of {limit:,} open files, of which each stream takes one and each worker two. "
        "Raise the hard limit where it starts: `ulimit -n`, LimitNOFILE= under systemd, or --ulimit nofile= in Docker."
    )
    logging.getLogger("batchwire").warning("%s", message)
    return message


def _next_number() -> int:
    try:
        os.close(number := os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return sys.maxsize if is_shortage(error) else 0
    return number
