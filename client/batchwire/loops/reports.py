"""What a loop writes into its loader's account, for the server's list of jobs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from batchwire.reporting import reporter
from batchwire.reporting.account import Account, describe_failure
from batchwire.streams.session import Session
from batchwire.wire.messages import EpochLayout
from batchwire.wire.settings import Sampling

if TYPE_CHECKING:
    from batchwire.loader import RemoteLoader


def begin(loader: "RemoteLoader", remote: Session, sampling: Sampling, layout: EpochLayout) -> Account:
    """As a loop begins an epoch. A forked child gets an account of its own."""
    account = loader._account
    if account is None or account.pid != os.getpid():
        account = loader._account = Account(loader, loader._meter, layout)
    account.begin_loop()
    if layout.reports or account.facts:
        own = {"session": remote.id, "dataset": remote.dataset, "rank": sampling.rank}
        reporter.begin(account, remote.connections, loader._job_name, own | {"world_size": sampling.world_size})
    return account


@contextmanager
def watch(loader: "RemoteLoader") -> Iterator[None]:
    """Notes how a loop ends. After an error, the job has failed only if no further loop begins."""
    is_whole, reason = False, ""
    try:
        yield
        is_whole = True
    except Exception as error:
        reason = describe_failure(error)
        raise
    finally:
        if loader._account is not None:
            loader._account.leave_loop(is_whole, reason)
