"""What a loop writes into its loader's account, for the server's list of jobs."""

import os
from typing import TYPE_CHECKING

from batchwire.reporting import reporter
from batchwire.reporting.account import Account, describe_failure
from batchwire.streams.session import Session
from batchwire.wire.messages import EpochLayout
from batchwire.wire.settings import Sampling

if TYPE_CHECKING:
    from batchwire.loader import RemoteLoader


def begin(loader: "RemoteLoader", remote: Session, sampling: Sampling, layout: EpochLayout) -> Account:
    """The account stays at the last batch taken until the next is, so that a link to it holds."""
    account = loader._account
    if account is None or account.pid != os.getpid():
        account = loader._account = Account(loader, loader._meter)
    account.place = account.place or (layout, layout.cursor.step)
    if layout.reports or account.facts:
        own = {"session": remote.id, "dataset": remote.dataset, "rank": sampling.rank}
        reporter.begin(account, remote.connections, loader._job_name, own | {"world_size": sampling.world_size})
    return account


def note_failure(loader: "RemoteLoader", error: Exception) -> None:
    """The job has failed only if no further loop begins."""
    if loader._account is not None:
        loader._account.loop_error = describe_failure(error)
