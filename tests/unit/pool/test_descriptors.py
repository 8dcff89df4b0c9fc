"""The limit on open files, in this very process."""

import os
import resource
from contextlib import ExitStack, closing, contextmanager, suppress

import pytest

from batchwire import UnavailableError
from batchwire_server.ipc import descriptors
from batchwire_server.ipc.slots import Slot, Slots


@contextmanager
def soft_limit(limit):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    try:
        yield before
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_a_low_soft_limit_is_raised():
    with soft_limit(96) as (usual, _):
        descriptors.raise_file_limit()
        assert descriptors.open_file_limit() >= min(usual, 65_536)


def test_with_none_left_a_result_is_still_read_and_a_stream_is_refused_by_name():
    with closing(Slot()) as slot, soft_limit(96), ExitStack() as opened:
        os.write(slot.fd, b"a whole batch")
        with suppress(OSError):
            while True:
                opened.callback(os.close, os.dup(slot.fd))
        read, spare = bytes(slot.view(2, 7)), Slots(4).take(2**20)
        with pytest.raises(UnavailableError) as caught:
            descriptors.check_room()
    assert (read, spare) == (b"whole", None)
    assert "limit of 96 open files" in str(caught.value)
